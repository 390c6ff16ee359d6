"""A round trip with any of the options of dispatch and combine, checked against the reference."""

import dataclasses

import torch
from harness.rounds import assert_same_bits, assert_same_numbers, on_device, topology_of

from ubep import reference

SENTINEL = 0xFFE5FFC3FFA1FF80 - 2**64


@dataclasses.dataclass(frozen=True)
class Supplied:
    dtype: torch.dtype
    width: int
    scale_dtype: torch.dtype = torch.float32
    scale_shape: tuple = ()


@dataclasses.dataclass(frozen=True)
class Form:
    """One rank's options. `sums` is "slots", "presum" or, without weights, "plain" or "plain presum"."""

    layout: str = "packed"
    align: int = 1
    max_tokens: int | None = None
    quant: str | None = None
    supplied: Supplied | None = None
    column_major: bool = False
    weighted: bool = False
    sums: str = "slots"
    split: bool = False
    lends: bool = False

    @property
    def presum(self):
        return "presum" in self.sums


def random_bits(shape, dtype, random):
    """Every byte value, among runs of what the protocols take for an empty cell."""
    size = torch.Size(shape).numel() * dtype.itemsize
    bits = torch.randint(
        256, (shape[0], -(-size // max(shape[0], 1) // 8) * 8), generator=random, dtype=torch.uint8
    )
    if bits.numel():
        words = bits.view(torch.int64)
        for value in (SENTINEL, SENTINEL + 1, 0):
            words[torch.rand(words.shape, generator=random) < 0.25] = value
    return (
        bits[:, : size // max(shape[0], 1)].flatten().clone().view(dtype).view(shape)
        if size
        else torch.empty(shape, dtype=dtype)
    )


def payloads(inputs, form, seed=0):
    """Every rank's rows and scales."""
    if (kind := form.supplied) is None:
        return inputs.xs, None
    random = torch.Generator().manual_seed(seed)
    return (
        [random_bits((len(x), kind.width), kind.dtype, random) for x in inputs.xs],
        [random_bits((len(x), *kind.scale_shape), kind.scale_dtype, random) for x in inputs.xs],
    )


def expect(ep, group, inputs, form, xs, scales=None, quant=None):
    bound = ep._shapes.max_tokens if form.max_tokens is None else form.max_tokens
    routing = inputs.ids, inputs.num_experts, group.rank, inputs.masks
    options = {"layout": form.layout, "align": form.align, "max_tokens": bound}
    return reference.dispatch(xs, *routing, quant, weights=inputs.weights, scales=scales, **options)


def _valid(tensor, want):
    """Its valid rows, as bytes where torch cannot index their dtype."""
    tensor = tensor.cpu().view(torch.uint8) if tensor.itemsize == 1 else tensor.cpu()
    if want.x.dim() == 2:
        return tensor[: len(want.x)]
    return tensor[torch.arange(want.x.shape[1]) < want.counts[:, None]]


def check(got, want, form):
    assert_same_bits(got.counts, want.counts)
    assert_same_bits(got.num_rows, want.num_rows)
    assert got.x.dtype == want.x.dtype
    assert_same_bits(_valid(got.x, want), _valid(want.x, want))
    assert (got.scales is None) == (want.scales is None)
    if want.scales is not None:
        assert (got.scales.dtype, got.scales.shape[: got.x.dim() - 1]) == (
            want.scales.dtype,
            got.x.shape[:-1],
        )
        same = assert_same_numbers if form.quant and want.scales.is_floating_point() else assert_same_bits
        same(_valid(got.scales, want), _valid(want.scales, want))
        if got.scales.dim() == got.x.dim() and got.scales.numel():
            assert got.scales.stride(-2 if form.column_major else -1) == 1
    assert (got.weights is not None) == form.weighted
    if form.weighted:
        assert_same_bits(_valid(got.weights, want), _valid(want.weights, want))
    if form.layout == "tokens":
        assert got.offsets is None
        assert_same_bits(_valid(got.expert_ids, want), want.expert_ids)
        assert (got.expert_ids[len(want.x) :] == -1).all()
        assert not form.weighted or not got.weights[len(want.x) :].any()
    else:
        assert got.expert_ids is None
        assert_same_bits(got.offsets, want.offsets)


def scribble(*tensors):
    for tensor in tensors:
        if tensor is not None and tensor.numel():
            tensor.view(-1).view(torch.uint8).fill_(1)


def _own_copies(ep, *tensors):
    copy = lambda each: each.flatten().view(torch.uint8).clone().view(each.dtype).view(each.shape)  # noqa: E731
    return on_device(
        ep, *(each if each is None or not each.numel() else copy(each.contiguous()) for each in tensors)
    )


def begin_dispatch(ep, group, inputs, form, out=None):
    """Returns what ends the call and checks it. A split call's inputs are overwritten once it has started."""
    rank, (xs, scales) = group.rank, payloads(inputs, form)
    own = xs[rank], inputs.ids[rank], inputs.masks[rank], inputs.weights[rank], scales and scales[rank]
    x, ids, mask, weights, own_scales = own = _own_copies(ep, *own)
    result = (ep.start_dispatch if form.split else ep.dispatch)(
        x, ids, mask, form.quant, weights=weights if form.weighted else None, scales=own_scales,
        layout=form.layout, align=form.align, max_tokens=form.max_tokens, out=out,
        column_major_scales=form.column_major and bool(form.quant or form.supplied),
    )  # fmt: skip
    scribble(*own)

    def end():
        got = result.finish() if form.split else result
        ep.synchronize()
        check(got, expect(ep, group, inputs, form, xs, scales, form.quant), form)
        return got

    return end


def dispatch(ep, group, inputs, form, out=None):
    return begin_dispatch(ep, group, inputs, form, out)()


def redispatch(ep, group, inputs, form, handle, out=None, seed=1):
    """Of `inputs`' rows, or of new supplied ones. Their routing must be the handle's."""
    form = dataclasses.replace(form, quant=None)
    xs, scales = payloads(inputs, form, seed)
    x, own_scales = on_device(ep, xs[group.rank], scales and scales[group.rank])
    column_major = form.column_major and scales is not None
    got = ep.redispatch(x, handle, scales=own_scales, column_major_scales=column_major, out=out)
    ep.synchronize()
    check(got, expect(ep, group, inputs, form, xs, scales), form)
    return got


def _experts(ep, group, inputs, form, got):
    """Expert e returns its token's plain row times e + 1. In the tokens layout the rank stands for e."""
    want, local = expect(ep, group, inputs, form, inputs.xs), len(got.counts)
    y = torch.full((got.x.shape[:-1].numel(), want.x.shape[-1]), torch.nan, dtype=want.x.dtype)
    weights, rows = torch.full((len(y),), torch.nan), want.x.flatten(0, -2).float()
    if form.layout == "tokens":
        y[: len(rows)] = rows * (group.rank + 1)
    else:
        for expert, (start, count) in enumerate(
            zip(want.offsets.tolist(), want.counts.tolist(), strict=True)
        ):
            own = slice(start, start + count)
            y[own], weights[own] = rows[own] * (group.rank * local + expert + 1), want.weights.flatten()[own]
    return y.view(*got.x.shape[:-1], y.shape[1]), weights.view(got.x.shape[:-1])


def _sums(ep, group, inputs, form):
    x, ids, mask = inputs.xs[group.rank], inputs.ids[group.rank].long(), inputs.masks[group.rank]
    live = ids >= 0 if mask is None else (ids >= 0) & (mask if mask.dim() == 2 else mask[:, None])
    ranks = ids // (inputs.num_experts // group.size)
    times = lambda factors: (x.float()[:, None] * (factors[..., None] + 1)).to(x.dtype)  # noqa: E731
    if form.layout == "tokens":
        every = torch.arange(group.size)
        live = ((ranks[..., None] == every) & live[..., None]).any(1)
        return reference.combine(
            times(every[None]), live, ranks=every.expand_as(live), topology=topology_of(ep)
        )
    weights = None if "plain" in form.sums else inputs.weights[group.rank]
    return reference.combine(
        times(ids), live, weights, ranks=ranks if form.presum else None, topology=topology_of(ep)
    )


def begin_combine(ep, group, inputs, form, got, out=None):
    y, row_weights = _experts(ep, group, inputs, form, got)
    weights = row_weights if form.presum else inputs.weights[group.rank]
    y, weights = _own_copies(ep, y, None if "plain" in form.sums or form.layout == "tokens" else weights)
    if form.lends:
        y = ep.expert_output(got.handle).copy_(y)
    result = (ep.start_combine if form.split else ep.combine)(
        y, got.handle, weights, presum=form.presum, out=out
    )
    scribble(weights, y if form.split or not form.lends else None)

    def end():
        sums = result.finish() if form.split else result
        ep.synchronize()
        assert_same_numbers(sums, _sums(ep, group, inputs, form))
        return sums

    return end


def combine(ep, group, inputs, form, got, out=None):
    return begin_combine(ep, group, inputs, form, got, out)()


def round_trip(ep, group, inputs, form):
    return combine(ep, group, inputs, form, dispatch(ep, group, inputs, form))


def spoil_outputs(ep):
    """From now on, every tensor that the buffer allocates starts as all ones."""
    outputs = ep._engine.outputs
    allocate = outputs.allocate

    def tensors(call):
        return call.out, call.counts, call.scales, call.handle, call.options.out_weights, call.options.out_ids

    def spoiled(call):
        before = tensors(call)
        allocate(call)
        for old, new in zip(before, tensors(call), strict=True):
            if old is None and new is not None and new.numel():
                new.unsqueeze(-1).view(torch.uint8).fill_(255)

    outputs.allocate = spoiled
