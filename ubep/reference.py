"""What dispatch and combine compute, in plain torch. Every back end gives these bits."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ubep._checks import one_of
from ubep._torch_state import no_autocast
from ubep.scheduler._placement import choices, choose
from ubep.scheduler._topology import Topology, fabrics, part_of

__all__ = ["Rows", "combine", "dequantize", "dispatch", "quantize", "replicas"]

_QUANTS = ("int8", "fp8", "fp8_deepep", "fp8_pow2", "fp8_ue8m0")
_FP8_CHANNELS = 128
_MANTISSA_BITS = 23


class _Fields(NamedTuple):
    x: Tensor
    counts: Tensor
    scales: Tensor | None


class Rows(_Fields):
    """The valid rows of one rank's dispatch. The padded layout keeps its shape, with zeros in the others."""

    weights: Tensor | None = None
    expert_ids: Tensor | None = None
    offsets: Tensor | None = None
    num_rows: Tensor | None = None


@no_autocast()
def quantize(x: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    """Return int8 rows with one scale each, or e4m3 rows with one for every 128 channels."""
    tokens, hidden = x.shape
    channels = hidden if one_of("quant", quant, _QUANTS) == "int8" else _FP8_CHANNELS
    padding = -hidden % channels
    blocks = pad(x.float(), (0, padding)).unflatten(1, (-1, channels))
    largest = blocks.abs().amax(dim=2)
    factor, scales = _factors_and_scales(largest, quant)
    is_zeros = (scales == 0) | ~largest.isfinite()
    scaled = (blocks * factor[..., None]).masked_fill(is_zeros[..., None], 0)
    scaled = scaled.reshape(tokens, hidden + padding)[:, :hidden]
    if quant == "int8":
        return scaled.round().to(torch.int8), scales.squeeze(1)
    if quant == "fp8_ue8m0":
        exponents = pad(scales.view(torch.int32) >> _MANTISSA_BITS & 0xFF, (0, -scales.shape[1] % 4))
        scales = exponents.to(torch.uint8).view(torch.int32)
    return scaled.to(torch.float8_e4m3fn), scales


def dequantize(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo `quantize`, in fp32, and round to `dtype`."""
    if scales.dim() < x.dim():
        return (x.float() * scales[..., None]).to(dtype)
    if scales.dtype == torch.int32:
        exponents = torch.stack([scales >> shift & 0xFF for shift in (0, 8, 16, 24)], -1).flatten(-2)
        scales = (exponents << _MANTISSA_BITS).view(torch.float32)
    return (x.float() * scales.repeat_interleave(_FP8_CHANNELS, -1)[..., : x.shape[-1]]).to(dtype)


def _factors_and_scales(largest: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    # With a Python number on either side, torch may multiply by a reciprocal, which rounds twice.
    limits, ones = torch.full_like(largest, 127.0 if quant == "int8" else 448.0), torch.ones_like(largest)
    if quant in ("int8", "fp8"):
        factor = limits / largest
        return factor, (ones / factor if quant == "int8" else largest / limits).masked_fill(
            largest < 2.0**-100, 0
        )
    largest = largest.clamp(min=1e-4)
    scales = largest * (ones / limits)
    if quant == "fp8_deepep":
        return limits / largest, scales
    mantissa = (1 << _MANTISSA_BITS) - 1
    powers = (scales.view(torch.int32) + mantissa & ~mantissa).view(torch.float32)
    return ones / powers, powers.where(largest.isfinite(), largest)


@no_autocast()
def dispatch(
    xs: Sequence[Tensor],
    expert_ids: Sequence[Tensor],
    num_experts: int,
    rank: int,
    masks: Sequence[Tensor | None] | None = None,
    quant: str | None = None,
    *,
    weights: Sequence[Tensor] | None = None,
    scales: Sequence[Tensor] | None = None,
    layout: str = "packed",
    align: int = 1,
    max_tokens: int | None = None,
) -> Rows:
    """Return the rows that `rank` receives, given the arguments of every rank.

    `max_tokens` sizes the padded layout, and is by default the most tokens of any rank.
    """
    live_ids = [
        ids.long() if mask is None else ids.long().where(mask if mask.dim() == 2 else mask[:, None], -1)
        for ids, mask in zip(expert_ids, masks or [None] * len(xs), strict=True)
    ]
    num_local = num_experts // len(xs)
    local = torch.cat(live_ids) - rank * num_local
    is_here = (local >= 0) & (local < num_local)
    token, slot = is_here.nonzero(as_tuple=True)
    expert, order = local[token, slot].sort(stable=True)
    token, slot, counts = token[order], slot[order], expert.bincount(minlength=num_local)

    room = -(-counts // align) * align
    shape = [int(room.sum())]
    if one_of("layout", layout, ("packed", "padded", "tokens")) == "padded":
        shape = [num_local, len(xs) * (max(map(len, xs)) if max_tokens is None else max_tokens)]
        room = torch.full_like(counts, shape[1])
    offsets = room.cumsum(0) - room
    places = torch.arange(len(token), device=token.device) + (offsets - counts.cumsum(0) + counts)[expert]
    if layout == "tokens":
        token = token.unique()
        shape, places = [len(token)], torch.arange(len(token), device=token.device)

    rows, row_scales = _pick(xs, token), None if scales is None else _pick(scales, token)
    if quant is not None:
        rows, row_scales = quantize(rows, quant)
    result = Rows(
        _spread(rows, places, shape),
        counts,
        None if row_scales is None else _spread(row_scales, places, shape),
    )
    result.num_rows = counts.new_tensor(len(token) if layout == "padded" else shape[0])
    if layout == "tokens":
        result.expert_ids = local.where(is_here, -1)[token]
    else:
        result.offsets = offsets
    if weights is not None:
        every = torch.cat([each.float() for each in weights]).where(is_here, 0)
        result.weights = _spread(every[token] if layout == "tokens" else every[token, slot], places, shape)
    return result


def replicas(
    expert_ids: Tensor,
    num_experts: int,
    placement: Tensor | Sequence[Sequence[int]],
    rank: int,
    call: int,
    *,
    excluded: Collection[int] = (),
    topology: Topology | None = None,
) -> Tensor:
    """Return the place in the flat table that serves each of `rank`'s ids in that call, or -1.

    These are the ids for `dispatch`, with as many experts as the table has slots.
    """
    table = torch.as_tensor(placement).cpu()
    members = [each for each in range(len(table)) if each not in excluded]
    places = torch.arange(table.numel()).view(table.shape)[members].flatten()
    holders, part = (
        torch.arange(len(members)).repeat_interleave(table.shape[1]),
        topology and part_of(topology, members),
    )
    own = choices(table.flatten()[places].numpy(), num_experts, members.index(rank), holders.numpy(), part)
    chosen = choose(torch.from_numpy(own), num_experts, expert_ids.cpu().long(), call)
    return places[chosen].where(chosen >= 0, -1).to(expert_ids.device)


def _bits(tensor: Tensor) -> Tensor:
    """In a dtype that torch can index."""
    return tensor.view(
        {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.itemsize, tensor.dtype)
    )


def _pick(tensors: Sequence[Tensor], token: Tensor) -> Tensor:
    is_plain = tensors[0].is_floating_point() and tensors[0].itemsize > 1
    return (
        torch.cat(list(tensors))[token]
        if is_plain
        else torch.cat(list(map(_bits, tensors)))[token].view(tensors[0].dtype)
    )


def _spread(rows: Tensor, places: Tensor, shape: list[int]) -> Tensor:
    """With zeros between them."""
    if shape == [len(rows)]:
        return rows
    whole = _bits(rows).new_zeros(torch.Size(shape).numel(), *rows.shape[1:])
    whole[places] = _bits(rows)
    return whole.view(rows.dtype).view(*shape, *rows.shape[1:])


@no_autocast()
def combine(
    rows: Tensor,
    live: Tensor,
    weights: Tensor | None = None,
    *,
    ranks: Tensor | None = None,
    topology: Topology | None = None,
) -> Tensor:
    """Return each token's sum, given its experts' `rows[token, slot]` and which slots are `live`.

    With the `ranks[token, slot]` of those experts it is the sum that `presum=True` gives. The tokens layout
    gives that of `rows[token, rank]`. If the `topology` has several fabrics, each rounds its own such sum.
    """
    total = torch.zeros(rows.shape[0], rows.shape[2], dtype=torch.float32, device=rows.device)
    if ranks is not None and topology is not None and len(parts := fabrics(topology)) > 1:
        for members in parts:
            total += combine(rows, live & torch.isin(ranks, ranks.new_tensor(members)), weights, ranks=ranks)
        return total.to(rows.dtype)
    if ranks is not None:
        for rank in ranks[live].unique():
            total += combine(rows, live & (ranks == rank), weights)
        return total.to(rows.dtype)
    for slot in range(rows.shape[1]):
        term = (
            rows[:, slot].float()
            if weights is None
            else weights[:, slot, None].float() * rows[:, slot].float()
        )
        total = torch.where(live[:, slot, None], total + term, total)
    return total.to(rows.dtype)
