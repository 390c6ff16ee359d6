"""The receiving half of a dispatch. The host has every rank's ids, so it works out each row's place."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ubep.backends._call import Call
from ubep.backends._layouts import PADDED, TOKENS
from ubep.backends.collective._handle import Origins
from ubep.backends.networked.memory import Fields, Host
from ubep.scheduler._fast import Ints


class Arrivals(NamedTuple):
    """The tokens that have an expert on this rank, by rank and token."""

    rows: Tensor  # uint8
    fields: Fields
    local_ids: Ints  # [tokens, top_k]: each slot's local expert, or -1
    ranks: Ints
    sources: Ints  # in whose order the rows lie; among relays, each rank is several


class Placed(NamedTuple):
    starts: Ints
    valid_rows: int
    origins: Origins


def place(call: Call, arrivals: Arrivals, num_sources: int, host: Host) -> Placed:
    """Write the dispatch's outputs, but for its handle."""
    layout, options, experts = call.layout, call.options, len(call.counts)
    token, slot = (arrivals.local_ids >= 0).nonzero()
    expert = arrivals.local_ids[token, slot]
    by_source = expert * num_sources + arrivals.sources[token]
    counts = np.bincount(expert, minlength=experts)
    ends = counts.cumsum()
    call.counts.copy_(host.upload(ends if layout.cumulative else counts))
    for wanted, keys, size in (
        (call.extras.source_counts, by_source, experts * num_sources),
        (call.extras.source_rows, arrivals.sources, num_sources),
    ):
        if wanted is not None:
            wanted[:size] = host.upload(np.bincount(keys, minlength=size).cumsum())
    if options.zeroes:
        for tensor in (call.out, call.scales, options.out_weights):
            if tensor is not None:
                tensor.unsqueeze(-1).view(torch.uint8).zero_()

    room = (
        np.full(experts, layout.shape[1])
        if layout.kind == PADDED
        else -(-counts // layout.align) * layout.align
    )
    starts = room.cumsum() - room
    if layout.kind == TOKENS:
        order = arrivals.sources.argsort(kind="stable")
        rows, valid_rows = order.argsort()[token], len(order)
        _write_rows(call, arrivals, host.upload(order), None, valid_rows)
        _describe_tokens(call, arrivals, host.upload(order), host.upload(arrivals.local_ids[order]))
    else:
        order = by_source.argsort(kind="stable")
        rows = order.argsort() + (starts - ends + counts)[expert]
        valid_rows = len(rows) if layout.kind == PADDED else int(room.sum())
        targets = host.upload(rows[order]) if layout.kind == PADDED or valid_rows > len(rows) else None
        _write_rows(call, arrivals, host.upload(token[order]), targets, valid_rows)
        if options.out_weights is not None and options.weighted:
            weights = options.out_weights.view(-1).view(torch.int32)
            weights[:valid_rows] = 0
            weights[host.upload(rows)] = _weights(arrivals)[host.upload(token), host.upload(slot)]
    if options.backward:
        _weigh_gradients(call, host.upload(rows))
    return Placed(starts, valid_rows, Origins(arrivals.ranks[token], token, rows))


def _weights(arrivals: Arrivals) -> Tensor:
    return arrivals.rows[:, arrivals.fields.weights].view(torch.int32)


def _write_rows(call: Call, arrivals: Arrivals, tokens: Tensor, rows: Tensor | None, valid_rows: int) -> None:
    """Into these rows, or else into the first. Any other valid row gets zeros."""
    row, shape, fields = call.format, call.layout.shape, arrivals.fields
    parts = [(call.out, fields.values)]
    if call.scales is not None and row.scale_bytes:
        parts.append((call.scales if row.scale_shape else call.scales[..., None], fields.scales))
    for tensor, field in parts:
        source = arrivals.rows[:, field]
        if rows is None and tensor is call.out:
            torch.index_select(source, 0, tokens, out=tensor.view(torch.uint8)[: len(tokens)])
            continue
        # An axis of its own for an item's bytes, so that any strides will do.
        target = tensor.unsqueeze(-1).view(torch.uint8)
        source = source.index_select(0, tokens).unflatten(1, target.shape[-2:])
        if rows is None:
            target[: len(tokens)] = source
        elif len(shape) == 2:
            target[rows // max(shape[1], 1), rows % max(shape[1], 1)] = source
        else:
            target[:valid_rows] = 0
            target[rows] = source


def _weigh_gradients(call: Call, rows: Tensor) -> None:
    """The rows hold their tokens' gradients, and unless they are presum's, `out_weights` their weights."""
    options, out = call.options, call.out.flatten(0, -2)
    weights = call.weights if options.presum else options.out_weights
    assert weights is not None and options.out_weights is not None and options.expert_rows is not None  # noqa: PT018
    gradients = out[rows].float()
    out[rows] = (gradients * weights.flatten()[rows, None]).add_(0.0).to(out.dtype)
    options.out_weights.view(-1)[rows] = gradients.mul_(options.expert_rows.flatten(0, -2)[rows]).sum(1)


def _describe_tokens(call: Call, arrivals: Arrivals, order: Tensor, local_ids: Tensor) -> None:
    if (out_ids := call.options.out_ids) is not None:
        out_ids[: len(order)], out_ids[len(order) :] = local_ids, -1
    if (out_weights := call.options.out_weights) is not None:
        out_weights.zero_().view(torch.int32)[: len(order)] = _weights(arrivals)[order].where(
            local_ids >= 0, 0
        )
