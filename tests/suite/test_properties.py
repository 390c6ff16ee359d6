"""Random shapes, routing and sequences of calls."""

import dataclasses

import torch
from harness import forms
from harness.forms import Form, Supplied
from harness.rounds import DTYPES, Setup, combine, dispatch, is_fixed, quants
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

# No shrinking: after each failure the ranks have to start again.
SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@st.composite
def scenarios(draw, backend, most_ranks):
    size = draw(st.integers(1, most_ranks))
    top_k, max_tokens = draw(st.integers(1, 9)), draw(st.integers(1, 40))
    setup = Setup(
        num_experts=size * draw(st.integers(1, 7) | st.just(33)),
        hidden=draw(st.integers(1, 700)),
        top_k=top_k,
        max_tokens=max_tokens,
        dtype=draw(st.sampled_from(DTYPES)),
        workers=draw(st.integers(1, 5)),
        mapper=draw(st.sampled_from(["by_token", "segments", "transposed", "natural"])),
        capacity=size * max_tokens * top_k,
    )
    tokens = st.lists(st.integers(0, max_tokens), min_size=size, max_size=size)
    batch = st.tuples(tokens, st.sampled_from(quants(backend)), st.integers(0, 2**32))
    batches = draw(st.lists(batch, min_size=1, max_size=3))
    return size, setup, batches, draw(st.permutations(range(len(batches))))


def random_inputs(setup, tokens, seed):
    """Ids repeat, skip and favour some experts; each rank has its own kind of mask and of id."""
    inputs = setup.inputs(tokens, seed)
    random = torch.Generator().manual_seed(seed)
    popularity = torch.rand(setup.num_experts + 1, generator=random) ** 4 + 1e-3
    for rank, count in enumerate(tokens):
        slots = (count, setup.top_k)
        ids = popularity.multinomial(count * setup.top_k + 1, replacement=True, generator=random)[1:] - 1
        inputs.ids[rank] = ids.view(slots).to([torch.int32, torch.int64][(seed + rank) % 2])
        if mask_dims := (seed + rank) % 3:
            inputs.masks[rank] = torch.rand(slots[:mask_dims], generator=random) < 0.7
    return inputs


def play(group, backend, protocol, setup, batches, order):
    with setup.buffer(group, backend, protocol) as ep:
        calls = [(random_inputs(setup, tokens, seed), quant) for tokens, quant, seed in batches]
        gots = [dispatch(ep, group, inputs, quant) for inputs, quant in calls]
        for index in order:
            inputs, quant = calls[index]
            combine(ep, group, inputs, gots[index], quant)


@settings(SEEDED, max_examples=25)
@given(data=st.data())
def test_random_scenarios_match_the_reference(ranks, backend, protocol, data):
    size, setup, batches, order = data.draw(scenarios(backend, ranks.size))
    ranks.run(size, play, backend=backend, protocol=protocol, setup=setup, batches=batches, order=order)


@st.composite
def supplied_formats(draw, setup):
    width = draw(st.integers(1, setup.hidden))
    scale_dtype = draw(st.sampled_from([torch.float32, torch.uint8, torch.bfloat16, torch.int64]))
    room = max(setup.hidden * setup.dtype.itemsize, 256) - (width + -width % 32)
    scale_shape = draw(st.just(()) | st.tuples(st.integers(1, min(room // scale_dtype.itemsize, 40))))
    return Supplied(draw(st.sampled_from([torch.int8, torch.float8_e4m3fn])), width, scale_dtype, scale_shape)


@st.composite
def forms_of_all_ranks(draw, backend, setup, tokens):
    """They share what they must, and each chooses the rest."""
    payload = {"supplied": supplied_formats(setup), "quant": st.sampled_from(quants(backend))}
    kind, by_token = draw(st.sampled_from(list(payload))), draw(st.integers(0, 3)) == 0
    sums = draw(st.sampled_from(["slots", "presum", "plain", "plain presum"]))
    shared = Form(weighted=draw(st.booleans()), sums=sums, **{kind: draw(payload[kind])})
    # Ids repeat, so the padded layout needs room for every slot.
    fullest = -(-sum(tokens) * setup.top_k // len(tokens))
    layouts = ["tokens"] if by_token else ["packed", "padded"][: 1 + (fullest <= setup.max_tokens)]

    def own():
        layout = draw(st.sampled_from(layouts))
        least = max(*tokens, fullest * (layout == "padded"))
        choices = {name: draw(st.booleans()) for name in ("column_major", "split", "lends")}
        align = draw(st.sampled_from([1, 2, 7, 16])) if layout == "packed" else 1
        bound = None if is_fixed() else draw(st.none() | st.integers(least, setup.max_tokens))
        return dataclasses.replace(shared, layout=layout, align=align, max_tokens=bound, **choices)

    return [own() for _ in tokens]


def play_forms(group, backend, protocol, setup, calls, order):
    with setup.buffer(group, backend, protocol) as ep:
        forms.spoil_outputs(ep)
        calls = [(random_inputs(setup, tokens, seed), every[group.rank]) for tokens, seed, every in calls]
        gots = [forms.dispatch(ep, group, inputs, form) for inputs, form in calls]
        for index in order:
            forms.combine(ep, group, *calls[index], gots[index])
        forms.redispatch(ep, group, *calls[0], gots[0].handle)


@settings(SEEDED, max_examples=20)
@given(data=st.data())
def test_random_options_match_the_reference(ranks, backend, protocol, data):
    size, setup, batches, order = data.draw(scenarios(backend, ranks.size))
    calls = []
    for tokens, _, seed in batches:
        tokens = [count // data.draw(st.sampled_from([1, setup.top_k])) for count in tokens]
        calls.append((tokens, seed, data.draw(forms_of_all_ranks(backend, setup, tokens))))
    ranks.run(size, play_forms, backend=backend, protocol=protocol, setup=setup, calls=calls, order=order)
