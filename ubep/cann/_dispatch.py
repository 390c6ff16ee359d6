"""The dispatch behind both versions of the op."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ubep._buffer import Buffer, Extras
from ubep._checks import dense
from ubep._group import Group
from ubep._settings import MAX_TOKENS
from ubep._torch_state import neutral
from ubep.cann import _buffers, _in_torch
from ubep.cann._arguments import FP32, INT32, check_mask, check_quant_mode, check_waits
from ubep.cann._sizes import Sizes

Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]

_RANKS_PER_SERVER = 8


@dataclass(slots=True)
class DispatchOptions:
    """Not yet checked."""

    scales: Tensor | None = None
    x_active_mask: Tensor | None = None
    expert_scales: Tensor | None = None
    performance_info: Tensor | None = None
    tp_world_size: int = 0
    quant_mode: int = 0
    expert_token_nums_type: int = 1


def buffer_for(group: Group, sizes: Sizes, x: Tensor, slot_by_slot: bool = False) -> Buffer:
    """With `slot_by_slot`, each slot is a token with a row of its own. In one fabric, handles are alike."""
    slots, experts = sizes.top_k + sizes.shared_experts, sizes.routed_experts + sizes.shared_ranks
    tokens, top_k = (sizes.max_tokens * slots, 1) if slot_by_slot else (sizes.max_tokens, slots)
    return _buffers.buffer_for(group, tokens, x.device, experts, x.shape[1], top_k, x.dtype, sizes.placement)


@functools.cache
@neutral()
def _allocators(device: torch.device) -> tuple[Callable[[int], Tensor], ...]:
    """For int32 and fp32. They are quicker than `torch.empty`."""
    return tuple(torch.empty(0, dtype=dtype, device=device).new_empty for dtype in (*INT32, *FP32))


def lengths(sizes: Sizes, options: DispatchOptions) -> tuple[int, int]:
    """Of ep_recv_counts and expand_scales."""
    sources = sizes.local_experts * sizes.ranks
    if options.expert_scales is None:
        return sources, 0
    # Only CANN's hierarchical kernels use these weights, and this room. Combine is given them again.
    room = 2 * sizes.max_tokens * sizes.ranks * sizes.top_k * (sizes.ranks // _RANKS_PER_SERVER)
    return sources + room, sizes.rows


def dispatch(group: Group, sizes: Sizes, x: Tensor, ids: Tensor, options: DispatchOptions) -> Outputs:
    """Return the outputs of v2. Its assist info is the handle."""
    device, tokens = x.device, x.shape[0]
    if tokens != sizes.tokens:
        raise ValueError(f"x has {tokens} tokens but expert_ids has {sizes.tokens}; pass the same tokens")
    mask = check_mask(options.x_active_mask, sizes, device)
    waits = check_waits(options.performance_info, sizes, device)
    quant = "int8" if check_quant_mode("quant_mode", options.quant_mode) else None
    if options.expert_token_nums_type not in (0, 1):
        raise ValueError(f"expert_token_nums_type={options.expert_token_nums_type!r} must be 0 or 1")
    if options.expert_scales is not None:
        dense("expert_scales", options.expert_scales, FP32, device, ids.shape)
    num_sources, num_weights = lengths(sizes, options)
    smooths, sent, sent_scales, routing = options.scales is not None, x, None, (ids, mask)
    if smooths:
        (sent, sent_scales), quant = _smooth(x, ids, options.scales, sizes, quant), None
    if smooths or sizes.shared_ranks:
        ids, mask = _in_torch.live_ids(ids, mask), None
        ids = _in_torch.with_shared_slots(ids, sizes) if sizes.shared_ranks else ids
        ids = ids.contiguous().view(-1, 1) if smooths else ids.contiguous()

    buffer, (new_ints, new_floats) = buffer_for(group, sizes, x, smooths), _allocators(device)
    assist, source_counts = new_ints(sizes.assist_words), new_ints(num_sources)
    bound = sizes.max_tokens * (sizes.top_k + sizes.shared_experts if smooths else 1)
    handle = buffer.wrap_handle(assist, tokens, sizes.rows, options.expert_token_nums_type == 0, bound)
    extras = Extras(waits, *sizes.special_experts, source_counts)
    rows, counts, scales, _ = buffer.dispatch_unchecked(sent, ids, mask, quant, sent_scales, handle, extras)
    if smooths and buffer.spans_fabrics:  # where it does matter which slots are one token's
        assist = rebuild_handle(group, sizes, *routing)
    if scales is None:
        scales = new_floats(sizes.rows)
    return (
        rows,
        scales,
        assist,
        counts,
        source_counts,
        new_ints(options.tp_world_size),
        new_floats(num_weights),
    )


def _smooth(
    x: Tensor, ids: Tensor, scales: Tensor | None, sizes: Sizes, quant: str | None
) -> tuple[Tensor, Tensor]:
    if quant is None:
        raise ValueError("scales smooth the rows for int8, but quant_mode=0; use quant_mode=2 or scales=None")
    scales = dense(
        "scales", scales, FP32, x.device, (sizes.shared_experts + sizes.routed_experts, x.shape[1])
    )
    slots = sizes.max_tokens * (sizes.top_k + sizes.shared_experts)
    if slots > MAX_TOKENS:
        raise ValueError(f"with scales, {slots} slots are over the limit of {MAX_TOKENS}; split the batch")
    return _in_torch.smoothed(x.detach(), ids, scales, sizes)


def rebuild_handle(group: Group, sizes: Sizes, ids: Tensor, mask: Tensor | None) -> Tensor:
    """The outputs of v1 have no room for a handle, but a dispatch of one channel makes an equal one."""
    x = torch.zeros(sizes.tokens, 1, dtype=torch.float32, device=ids.device)
    return dispatch(group, sizes, x, ids, DispatchOptions(x_active_mask=mask))[2]
