"""Combine's sums in torch. They read nothing on the host, and use no atomic add and no fused multiply-add."""

from typing import NamedTuple

import torch
from torch import Tensor

from ubep._alltoall.communicator import stream_module
from ubep.backends._call import NO_EXTRAS, SUPPLIED, Call, Extras
from ubep.backends.networked.memory import as_bytes

# The terms that are summed at once: what a core's cache holds, and on a device what bounds the memory.
_HOST_ELEMENTS, _DEVICE_ELEMENTS = 1 << 19, 1 << 26


class Terms(NamedTuple):
    """Of each token's sum, in order. The tensors are `[tokens, terms]`."""

    ids: Tensor  # int32; only one from 0 to below the number of experts has a row
    places: Tensor  # of those rows, and 0 for the other terms
    are_all_rows: bool = False  # as far as the host knows


def reduce(call: Call, rows: Tensor, terms: Terms, num_experts: int) -> None:
    """Write a combine's output, from the uint8 rows that have come home."""
    rows = rows if len(rows) else rows.new_zeros(1, rows.shape[1])
    if call.format.kind == SUPPLIED:
        taken = rows.index_select(0, terms.places.flatten())
        as_bytes(call.out)[:] = taken.masked_fill_(_lack_rows(terms.ids, num_experts).view(-1, 1), 0)
        return
    by_rank = call.returns_by_rank
    rows = rows.view(-1).view(call.format.dtype).view(len(rows), -1)
    add_up(call.out, rows, terms, None if by_rank else call.weights, num_experts, call.extras, by_rank)


def add_up(
    out: Tensor,
    rows: Tensor,
    terms: Terms,
    weights: Tensor | None,
    num_experts: int,
    extras: Extras = NO_EXTRAS,
    addends_first: bool = False,
) -> None:
    """A sum is never a negative zero, so a term of zero changes no bit of it."""
    (tokens, count), hidden = terms.ids.shape, rows.shape[1]
    on_host = stream_module(out.device) is None
    step = max(1, min(tokens, (_HOST_ELEMENTS if on_host else _DEVICE_ELEMENTS) // (hidden * max(count, 1))))
    addends = [each.view(out.shape) for each in (extras.addend, extras.second_addend) if each is not None]
    taken, widened = (
        rows.new_empty(step * count, hidden),
        rows.new_empty(step, count, hidden, dtype=torch.float32),
    )
    for first in range(0, tokens, step):
        some = slice(first, first + step)
        ids = terms.ids[some]
        some_taken = torch.index_select(rows, 0, terms.places[some].view(-1), out=taken[: ids.numel()])
        products = widened[: len(ids)].copy_(some_taken.view(*ids.shape, hidden))
        is_zero = None if terms.are_all_rows else _add_own_terms(products, ids, some, num_experts, extras)
        if weights is not None:
            products.mul_(weights[some, :, None])
        if is_zero is not None:
            products.masked_fill_(is_zero[..., None], 0)
        if addends and addends_first:
            products = torch.cat([*(each[some, None] for each in addends), products], 1)
        total = _sum_in_order(products, on_host)
        for each in () if addends_first else addends:
            total.add_(each[some].where((ids >= 0).any(1, keepdim=True), 0))
        out[some] = total


def _sum_in_order(terms: Tensor, on_host: bool) -> Tensor:
    tokens, count, hidden = terms.shape
    if on_host:  # where this adds a bag's rows one by one, in a single pass
        rows = torch.arange(tokens * count, device=terms.device)
        return torch.embedding_bag(terms.view(-1, hidden), rows, rows[::count].contiguous())[0]
    total = terms.new_zeros(tokens, hidden)
    for term in terms.unbind(1):
        total.add_(term)
    return total


def _lack_rows(ids: Tensor, num_experts: int) -> Tensor:
    return (ids < 0) | (ids >= num_experts)


def _add_own_terms(terms: Tensor, ids: Tensor, tokens: slice, num_experts: int, extras: Extras) -> Tensor:
    """Put in the rows of copy and const experts, and return which terms still have none."""
    is_zero, first_copy = _lack_rows(ids, num_experts), num_experts + extras.zero_experts
    first_const = first_copy + extras.copy_experts
    if extras.own_x is not None:
        terms[:] = terms.where((ids < first_copy)[..., None], extras.own_x[tokens, None])
    if extras.const_rows is not None:
        const = (ids - first_const).clamp(0, extras.const_experts - 1)
        own = extras.const_rows[:, tokens][const, torch.arange(len(ids), device=ids.device)[:, None]]
        terms[:] = terms.where((ids < first_const)[..., None], own)
    return is_zero & (ids < first_copy)


def spoil(out: Tensor, is_spoilt: Tensor) -> None:
    """All ones are a NaN in every dtype."""
    as_bytes(out).masked_fill_(is_spoilt, 0xFF)
