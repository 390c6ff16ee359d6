"""Layouts, row formats, redispatch, presum, `expert_output` and `out=`."""

import dataclasses
import gc
import time

import pytest
import torch
from harness import forms
from harness.forms import Form, Supplied
from harness.rounds import Setup, assert_same_bits, is_fixed, on_device, quants, ranks_per_fabric, together

import ubep
from ubep.backends._call import Extras

LAYOUTS = [Form(align=3), Form("padded"), Form("tokens")]


def test_the_layouts_of_a_worked_example(group, backend):
    """Tokens 1 to 6 weigh their slots 0.75 and 0.25. The results do not come from the reference."""
    rank = group.rank
    ids = torch.tensor([[[0, 1], [3, 0], [2, -1]], [[1, 2], [-1, -1], [0, 3]]])[rank]
    x = (torch.arange(3) + 3 * rank + 1).bfloat16()[:, None].repeat(1, 8)
    with Setup(num_experts=4).buffer(group, backend, "sp") as ep:
        forms.spoil_outputs(ep)
        x, ids, weights = on_device(ep, x, ids, torch.tensor([[0.75, 0.25]] * 3))
        got = ep.dispatch(x, ids, weights=weights, align=2)
        rows = [[1, 2, 6, 0, 1, 4], [3, 4, 2, 6]][rank]
        assert (got.x.shape, got.x[: got.num_rows, 0].tolist()) == ((18, 8), rows)
        assert (
            got.weights[: len(rows)].tolist()
            == [[0.75, 0.25, 0.75, 0, 0.25, 0.75], [0.75, 0.25, 0.75, 0.25]][rank]
        )
        assert (got.counts.tolist(), got.offsets.tolist()) == [([3, 2], [0, 4]), ([2, 2], [0, 2])][rank]
        sums = ep.combine(got.x, got.handle, got.weights, presum=True)
        assert sums[:, 0].tolist() == [[1, 2, 2.25], [4, 0, 6]][rank]

        rows, counts, scales, _ = got = ep.dispatch(x, ids, layout="padded", max_tokens=3)
        assert (rows.shape, scales, got.offsets.tolist(), got.num_rows) == ((2, 6, 8), None, [0, 6], 5 - rank)
        assert [rows[expert, : counts[expert], 0].tolist() for expert in range(2)] == [
            [[1, 2, 6], [1, 4]],
            [[3, 4], [2, 6]],
        ][rank]

        got = ep.dispatch(x, ids, weights=weights, layout="tokens")
        assert (got.x.shape, got.x[: got.num_rows, 0].tolist()) == (
            (8, 8),
            [[1, 2, 4, 6], [2, 3, 4, 6]][rank],
        )
        local = [[[0, 1], [-1, 0], [1, -1], [0, -1]], [[1, -1], [0, -1], [-1, 0], [-1, 1]]][rank]
        assert got.expert_ids.tolist() == local + [[-1, -1]] * 4
        assert got.weights[:4].tolist() == [
            [0.75 * (first >= 0), 0.25 * (second >= 0)] for first, second in local
        ]
        assert ep.combine(got.x, got.handle)[:, 0].tolist() == [[1, 4, 3], [8, 0, 12]][rank]
        ep.synchronize()


@pytest.mark.ranks(3)
def test_each_rank_chooses_its_own_layout_and_way_of_calling(group, backend, protocol):
    setup = Setup(num_experts=9, hidden=300, top_k=4, max_tokens=6)
    own = [
        Form(align=4, lends=True),
        Form("padded", max_tokens=5 + is_fixed(), split=True),
        Form(column_major=True),
    ]
    with setup.buffer(group, backend, protocol) as ep:
        forms.spoil_outputs(ep)
        for turn, sums in enumerate(["slots", "presum", "plain", "plain presum"]):
            form = dataclasses.replace(own[(group.rank + turn) % 3], sums=sums, weighted=turn < 2)
            form = dataclasses.replace(
                form, supplied=Supplied(torch.int8, 299, torch.float16, (5,)) if turn % 2 else None
            )
            forms.round_trip(ep, group, setup.inputs([5, turn, 4], turn), form)


def test_the_tokens_layout_meets_presum_on_another_rank(group, backend):
    setup = Setup(num_experts=4, top_k=3)
    inputs, rank = setup.inputs([4, 4]), group.rank
    with setup.buffer(group, backend, "sp") as ep:
        x, ids = on_device(ep, torch.ones(4, 8, dtype=setup.dtype), inputs.ids[rank])
        got = ep.dispatch(x, ids, layout=["tokens", "packed"][rank])
        sums = ep.combine(got.x, got.handle, presum=rank == 1)
        assert sums[:, 0].tolist() == ((ids < 2).any(1) + (ids >= 2).sum(1)).tolist()


@pytest.mark.parametrize(
    "supplied",
    [
        Supplied(torch.int8, 1100),
        Supplied(torch.float8_e4m3fn, 1024, torch.float32, (8,)),
        Supplied(torch.float4_e2m1fn_x2, 550, torch.float8_e8m0fnu, (35,)),
        Supplied(torch.uint8, 1, torch.int64, (271,)),
        Supplied(torch.float8_e5m2, 513, torch.bfloat16, (0,)),
    ],
    ids=["int8", "fp8", "fp4", "the most scales", "no scales"],
)
def test_supplied_rows_and_scales_arrive_bit_for_bit(group, backend, protocol, supplied):
    setup = Setup(num_experts=4, hidden=1100, max_tokens=3)
    with setup.buffer(group, backend, protocol) as ep:
        forms.spoil_outputs(ep)
        for seed, form in enumerate(LAYOUTS):
            form = dataclasses.replace(form, supplied=supplied, column_major=seed < 2)
            forms.dispatch(ep, group, setup.inputs([3, 2], seed), form)
        forms.round_trip(ep, group, setup.inputs([3, 3]), Form())


def test_scales_may_have_any_strides(group, backend):
    setup, rank = Setup(num_experts=4, hidden=64), group.rank
    inputs, form = (
        setup.inputs([4, 4]),
        Form(supplied=Supplied(torch.float4_e2m1fn_x2, 32, torch.int32, (3,))),
    )
    xs, scales = forms.payloads(inputs, form)
    with setup.buffer(group, backend, "sp") as ep:
        x, ids, own = on_device(
            ep, xs[rank].view(torch.uint8).T.contiguous(), inputs.ids[rank], scales[rank].T.contiguous()
        )
        got = ep.dispatch(x.view(xs[0].dtype).T, ids, scales=own.T)
        forms.check(got, forms.expect(ep, group, inputs, form, xs, scales), form)


@pytest.mark.parametrize("protocol", ["sp", "tff"])
def test_every_quantiser_in_every_layout_with_column_major_scales(group, backend, protocol):
    setup = Setup(num_experts=4, hidden=650, max_tokens=3)
    with setup.buffer(group, backend, protocol) as ep:
        forms.spoil_outputs(ep)
        for seed, quant in enumerate(quants(backend)[1:]):
            for form in LAYOUTS:
                form = dataclasses.replace(form, quant=quant, column_major=True)
                got = forms.dispatch(ep, group, setup.inputs([3, 2], seed), form)
                if quant != "int8":
                    rows = {"packed": 20, "padded": 6, "tokens": 8}[form.layout]
                    assert got.scales.stride()[-2:] == (1, rows)


@pytest.mark.parametrize("form", LAYOUTS, ids=lambda form: form.layout)
def test_redispatch_follows_the_handle_and_leaves_it_alone(group, backend, protocol, form):
    setup = Setup(num_experts=6, hidden=40, top_k=3)
    first, form = setup.inputs([4, 3]), dataclasses.replace(form, weighted=True)
    first.masks[1] = torch.tensor([True, False, True])
    second = dataclasses.replace(first, xs=setup.inputs([4, 3], 1).xs)
    with setup.buffer(group, backend, protocol) as ep:
        got = forms.dispatch(ep, group, first, dataclasses.replace(form, quant="int8"))
        forms.round_trip(ep, group, setup.inputs([2, 4], 2), Form())
        forms.combine(ep, group, first, form, forms.redispatch(ep, group, second, form, got.handle))
        forms.redispatch(
            ep, group, second, dataclasses.replace(form, supplied=Supplied(torch.int8, 7)), got.handle
        )
        forms.combine(ep, group, first, form, got)


@pytest.mark.parametrize("form", LAYOUTS, ids=lambda form: form.layout)
def test_out_is_overwritten_in_place_and_returned(group, backend, form):
    setup = Setup(num_experts=4)
    form = dataclasses.replace(
        form, weighted=True, supplied=Supplied(torch.int8, 5, scale_shape=(2,)), column_major=True
    )
    addresses = lambda got: [each.data_ptr() for each in (*got[:3], got.weights, got.num_rows)]  # noqa: E731
    with setup.buffer(group, backend, "sp") as ep:
        got = forms.dispatch(ep, group, setup.inputs([3, 3]), form)
        before = addresses(got)
        for tokens in (2, 3, 4):
            inputs = setup.inputs([tokens] * 2, tokens)
            assert (
                forms.dispatch(ep, group, inputs, dataclasses.replace(form, split=tokens == 3), out=got)
                is got
            )
            assert addresses(got) == before
            (out,) = on_device(ep, torch.empty(tokens, 8, dtype=setup.dtype))
            assert forms.combine(ep, group, inputs, form, got, out=out) is out

        # Overwriting a redispatch's result leaves the dispatch whose routing it took alone.
        other = setup.inputs([2, 1], 9)
        handle = forms.dispatch(ep, group, other, form).handle
        spare = forms.redispatch(ep, group, inputs, form, got.handle)
        assert forms.redispatch(ep, group, other, form, handle, out=spare) is spare
        forms.combine(ep, group, other, form, spare)
        forms.redispatch(ep, group, inputs, form, got.handle, out=spare)
        forms.dispatch(ep, group, other, form, out=spare)
        forms.combine(ep, group, inputs, form, got)


def test_a_bound_on_the_tokens_sizes_the_outputs(group, backend):
    setup = Setup(num_experts=8, top_k=2, max_tokens=64)
    shapes = {"packed": (4,), "padded": (4, 2), "tokens": (2,)}
    with setup.buffer(group, backend, "sp") as ep:
        for layout, shape in shapes.items():
            form, inputs = Form(layout, max_tokens=1), setup.inputs([1, 1])
            got = forms.dispatch(ep, group, inputs, form)
            assert got.x.shape == ep.expert_output(got.handle).shape == (*shape, 8)
            forms.combine(ep, group, inputs, form, got)
            forms.round_trip(ep, group, setup.inputs([0, 0]), Form(layout, max_tokens=0, weighted=True))
        forms.round_trip(ep, group, setup.inputs([64, 9]), Form())


def test_expert_output_is_not_handed_out_while_a_slow_peer_reads_it(group, backend, protocol):
    setup = Setup(num_experts=4, hidden=1024, max_tokens=256 if Setup.is_quick(backend) else 4, workers=1)
    inputs, rank = setup.inputs([setup.max_tokens, 0]), group.rank
    inputs.ids[0] = torch.tensor([[2, 3]] * setup.max_tokens)
    with setup.buffer(group, backend, protocol) as ep:
        handle = forms.dispatch(ep, group, inputs, Form()).handle
        for turn in range(1, 6):
            y = ep.expert_output(handle).fill_(turn)
            if rank == 0:
                started = ep.start_combine(y, handle)
                time.sleep(0.02)
                assert (started.finish() == 2 * turn).all()
            else:
                ep.combine(y, handle)
            del y


def test_expert_outputs_stay_apart_and_outlive_their_buffer(group, backend):
    setup = Setup(num_experts=4)
    with together(group, setup.buffer(group, backend, "tff")) as ep:
        got = forms.dispatch(ep, group, setup.inputs([4, 4]), Form())
        ys = [ep.expert_output(got.handle).fill_(turn) for turn in range(4)]
        for turn, y in enumerate(ys):
            assert (ep.combine(y, got.handle) == 2 * turn).all()
        lends = backend == "cpu" and not 0 < ranks_per_fabric() < group.size
        assert [y.untyped_storage().resizable() for y in ys] == [not lends] * 2 + [True] * 2
    del ep, got
    gc.collect()
    assert [float(y.float().mean()) for y in ys] == [0, 1, 2, 3]


def test_rows_come_home_unsummed(group, backend, protocol):
    setup, rank = Setup(num_experts=4, hidden=300), group.rank
    inputs = setup.inputs([4, 3])
    inputs.ids[rank][1, 0] = inputs.ids[1 - rank][1, 0] = -1
    with setup.buffer(group, backend, protocol) as ep:
        for form in LAYOUTS:
            form = dataclasses.replace(form, supplied=Supplied(torch.uint8, 299))
            got, x = forms.dispatch(ep, group, inputs, form), forms.payloads(inputs, form)[0][rank]
            assert_same_bits(ep.collect(got.x, got.handle), x[:, None] * (inputs.ids[rank][..., None] >= 0))


def test_rows_by_source_and_addends_that_come_first(group, backend, protocol):
    """In fp32, 2**25 + 1 - 2**25 is 0 only in that order."""
    with Setup(num_experts=4).buffer(group, backend, protocol) as ep:
        ids = torch.tensor([[0, 1], [2, -1], [-1, -1]])[: 3 - group.rank]
        x, ids, by_source = on_device(
            ep, torch.full((len(ids), 8), -(2.0**25)).bfloat16(), ids, torch.zeros(2).int()
        )
        got = ep.dispatch(x, ids, layout="tokens", extras=Extras(source_rows=by_source))
        sums = ep.combine(got.x, got.handle, extras=Extras(addend=-x, second_addend=torch.ones_like(x)))
        assert (by_source.tolist(), sums[:, 0].tolist()) == ([1, 2], [0, 0, 2**25][: len(x)])


DIFFERENCES = {
    "weights": (Form(weighted=True), Form(), "quant=None and weights="),
    "supplied": (
        Form(supplied=Supplied(torch.int8, 8)),
        Form(quant="int8"),
        "rows of 8 torch.int8 with 1 torch.float32 scales",
    ),
    "width": (
        Form(supplied=Supplied(torch.int8, 8)),
        Form(supplied=Supplied(torch.int8, 7)),
        "rows of 7 torch.int8",
    ),
    "dtype": (
        Form(supplied=Supplied(torch.int8, 8)),
        Form(supplied=Supplied(torch.uint8, 8)),
        "rows of 8 torch.uint8",
    ),
    "scales": (
        Form(supplied=Supplied(torch.int8, 8)),
        Form(supplied=Supplied(torch.int8, 8, torch.int32)),
        "1 torch.int32 scales",
    ),
    "presum": (Form(sums="presum"), Form(), "presum=True"),
    "tokens": (Form(lends=True), Form("tokens"), "the tokens layout"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_ranks_that_disagree_are_told_on_what(group, backend, protocol, difference):
    setup, (*own, words) = Setup(num_experts=4), DIFFERENCES[difference]
    with (
        together(group, setup.buffer(group, backend, protocol)) as ep,
        pytest.raises(ubep.CommError, match=words) as raised,
    ):
        forms.round_trip(ep, group, setup.inputs([4, 4]), own[group.rank])
    assert raised.value.ranks == [0, 1]


def test_ranks_that_redispatch_different_handles(group, backend):
    setup = Setup(num_experts=4)
    inputs = setup.inputs([4, 4])
    with together(group, setup.buffer(group, backend, "sp")) as ep:
        handles = [forms.dispatch(ep, group, inputs, Form()).handle for _ in range(2)]
        with pytest.raises(ubep.CommError, match=r"redispatch of dispatch \d .* redispatch of dispatch \d"):
            forms.redispatch(ep, group, inputs, Form(), handles[group.rank])


def fails_within_two_calls(ep, group, inputs, form, message):
    def calls():
        for _ in range(2):
            x, ids = on_device(ep, inputs.xs[group.rank], inputs.ids[group.rank])
            ep.dispatch(x, ids, layout=form.layout, max_tokens=form.max_tokens)
            ep.synchronize()

    with together(group, ep), pytest.raises(ubep.CommError, match=message) as raised:
        calls()
    return raised.value.ranks


@pytest.mark.parametrize("layout", ["packed", "padded", "tokens"])
def test_a_peer_over_the_bound_is_named_even_if_its_rows_would_fit(group, backend, layout):
    setup = Setup(num_experts=4)
    inputs = setup.inputs([1, 3])
    inputs.ids[1][:] = -1
    form, message = (
        Form(layout, max_tokens=[2, None][group.rank]),
        "rank 1 has 3 tokens, over this call's max_tokens=2",
    )
    assert fails_within_two_calls(setup.buffer(group, backend, "sp"), group, inputs, form, message) == [1]


def test_repeated_ids_that_overfill_a_padded_expert(group, backend):
    setup = Setup(num_experts=4)
    inputs = setup.inputs([4, 1])
    inputs.ids = [torch.ones_like(ids) for ids in inputs.ids]
    message = "10 rows were sent to one of its experts but the padded layout holds 8"
    assert fails_within_two_calls(
        setup.buffer(group, backend, "sp"), group, inputs, Form("padded"), message
    ) == [0]


@pytest.mark.launches
def test_a_failed_dispatch_leaves_no_row_and_no_expert(group, backend, protocol):
    setup = Setup(num_experts=4)
    inputs = setup.inputs([4, 4])
    inputs.ids[1][0, 0] = 4
    with together(group, setup.buffer(group, backend, protocol)) as ep:
        forms.spoil_outputs(ep)
        launch = ep._engine._launch
        ep._engine._launch = lambda *arguments: launch(*arguments) and 0
        x, ids, weights = on_device(
            ep, *(each[group.rank] for each in (inputs.xs, inputs.ids, inputs.weights))
        )
        got = ep.start_dispatch(x, ids, weights=weights, layout="tokens").finish()
        assert (got.num_rows, got.counts.tolist()) == (0, [0, 0])
        assert (got.expert_ids == -1).all()
        assert not got.weights.any()
        assert ep.dispatch(x, ids, align=4).offsets.tolist() == [0, 0]
        assert ep.start_combine(got.x, got.handle).finish().isnan().all()
