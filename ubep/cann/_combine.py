"""The combine behind both versions of the op, and the fused norm."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from ubep._buffer import Extras
from ubep._checks import dense
from ubep._group import Group
from ubep.cann import _in_torch
from ubep.cann._arguments import FP32, INT32, check_mask, check_quant_mode, check_waits
from ubep.cann._dispatch import buffer_for, rebuild_handle
from ubep.cann._sizes import Sizes


@dataclass(slots=True)
class CombineOptions:
    """Not yet checked, but for `residual`, which also asks for the sum in fp32."""

    ep_send_counts: Tensor
    expert_scales: Tensor
    x_active_mask: Tensor | None
    comm_quant_mode: int
    shared_expert_x: Tensor | None = None
    ori_x: Tensor | None = None
    const_experts: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
    performance_info: Tensor | None = None
    residual: Tensor | None = None


class Norm(NamedTuple):
    residual_x: Tensor
    gamma: Tensor
    eps: float


def combine_and_norm(
    group: Group, sizes: Sizes, x: Tensor, ids: Tensor, handle: Tensor, options: CombineOptions, norm: Norm
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (sizes.tokens, 1, x.shape[1])
    residual = dense("residual_x", norm.residual_x, (x.dtype,), x.device, shape)
    gamma = dense("gamma", norm.gamma, (x.dtype,), x.device, shape[2:])
    if not isinstance(norm.eps, int | float) or not 0 <= norm.eps < math.inf:
        raise ValueError(f"norm_eps={norm.eps!r} must be a finite number, at least 0")
    sums = combine(group, sizes, x, ids, handle, replace(options, residual=residual))
    return _in_torch.rms_norm(sums.view(shape), gamma, norm.eps, x.dtype)


def combine(
    group: Group, sizes: Sizes, x: Tensor, ids: Tensor, handle: Tensor | None, options: CombineOptions
) -> Tensor:
    """The handle holds the ids, the mask and the counts as dispatch saw them. None is for v1."""
    device, rows = x.device, x.shape[0]
    if rows < sizes.rows:
        raise ValueError(f"expand_x has {rows} rows; it must have the {sizes.rows} that dispatch returned")
    sources = sizes.local_experts * sizes.ranks
    if dense("ep_send_counts", options.ep_send_counts, INT32, device).numel() < sources:
        raise ValueError(f"ep_send_counts has under {sources} entries; pass dispatch's ep_recv_counts")
    weights = dense("expert_scales", options.expert_scales, FP32, device, ids.shape)
    mask = check_mask(options.x_active_mask, sizes, device)
    waits = check_waits(options.performance_info, sizes, device)
    addend = None if options.shared_expert_x is None else _check_addend(options.shared_expert_x, sizes, x)
    own_x, const_rows = _special_rows(options, sizes, x)
    as_int8 = check_quant_mode("comm_quant_mode", options.comm_quant_mode)
    if sizes.shared_experts:
        weights = pad(weights, (0, sizes.shared_experts), value=1.0).contiguous()
    if handle is None:
        handle = rebuild_handle(group, sizes, ids, mask)

    buffer, residual = buffer_for(group, sizes, x), options.residual
    extras = Extras(
        waits, *sizes.special_experts, None, own_x, const_rows, addend, residual, residual is not None
    )
    wrapped = buffer.wrap_handle(handle, sizes.tokens, sizes.rows, False, sizes.max_tokens)
    if not as_int8:
        return buffer.combine_unchecked(x, wrapped, weights, extras)
    # To the kernel every special expert is then a zero expert, for which no row comes.
    returned = buffer.collect(
        _in_torch.to_int8(x[: sizes.rows]), wrapped, Extras(waits, sum(sizes.special_experts))
    )
    slots = buffer.live_ids(wrapped)
    return _in_torch.sum_slots(
        _in_torch.from_int8(returned, x.shape[1], x.dtype), slots, weights, sizes, extras
    )


def _check_addend(given: Tensor, sizes: Sizes, x: Tensor) -> Tensor:
    addend, shape = dense("shared_expert_x", given, (x.dtype,), x.device), (sizes.tokens, x.shape[1])
    if (addend.flatten(0, 1) if addend.dim() == 3 else addend).shape != shape:
        raise ValueError(
            f"shared_expert_x has shape {list(addend.shape)}; it must be {list(shape)}, "
            "or that with the tokens in two dimensions"
        )
    return addend


def _special_rows(options: CombineOptions, sizes: Sizes, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The rows of the copy experts and of the const experts."""
    _, copies, consts = sizes.special_experts
    alpha_1, alpha_2, v = options.const_experts
    own_x = options.ori_x
    if own_x is not None or copies or consts:
        own_x = dense("ori_x", own_x, (x.dtype,), x.device, (sizes.tokens, x.shape[1]))
    if not consts and alpha_1 is None and alpha_2 is None and v is None:
        return own_x, None
    if own_x is None or not consts:
        raise ValueError(
            "const_expert_alpha_1, const_expert_alpha_2 and const_expert_v need const_expert_num above 0"
        )
    dtypes, shape = (x.dtype,), (consts, x.shape[1])
    return own_x, _in_torch.const_rows(
        own_x,
        dense("const_expert_alpha_1", alpha_1, dtypes, x.device, shape, shape[:1]),
        dense("const_expert_alpha_2", alpha_2, dtypes, x.device, shape, shape[:1]),
        dense("const_expert_v", v, dtypes, x.device, shape),
    )
