"""CANN's expert-parallel ops, with torch_npu's names, arguments and results."""

import torch
from torch import Tensor

from ubep.cann._arguments import check_modes, check_quant_mode, check_y_dtype, refuse_given, refuse_reserved
from ubep.cann._combine import CombineOptions
from ubep.cann._dispatch import DispatchOptions, Outputs
from ubep.cann._operators import combine, dispatch


def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
    elastic_info: Tensor | None = None,
    performance_info: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
    y_dtype: int | torch.dtype | None = None,
    x_dtype: int | torch.dtype | None = None,
    scales_dtype: int | torch.dtype | None = None,
) -> Outputs:
    """Send each token to its experts.

    Returns expand_x, dynamic_scales, assist_info_for_combine, expert_token_nums, ep_recv_counts,
    tp_recv_counts and expand_scales.
    """
    refuse_given(x_dtype=x_dtype, scales_dtype=scales_dtype)
    check_modes(tp_world_size, tp_rank_id, expert_shard_type, comm_alg)
    experts = (moe_expert_num, shared_expert_num, shared_expert_rank_num)
    special = (zero_expert_num, copy_expert_num, const_expert_num)
    ep = (group_ep, ep_world_size, ep_rank_id, global_bs, experts, special)
    if y_dtype is not None and isinstance(x, Tensor):
        check_y_dtype(y_dtype, torch.int8 if check_quant_mode("quant_mode", quant_mode) else x.dtype)
    tensors = (scales, x_active_mask, expert_scales, performance_info)
    options = DispatchOptions(*tensors, tp_world_size, quant_mode, expert_token_nums_type)
    return dispatch(x, expert_ids, ep, options, elastic_info)


def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    elastic_info: Tensor | None = None,
    ori_x: Tensor | None = None,
    const_expert_alpha_1: Tensor | None = None,
    const_expert_alpha_2: Tensor | None = None,
    const_expert_v: Tensor | None = None,
    performance_info: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    comm_quant_mode: int = 0,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> Tensor:
    """Send the experts' rows home, and return each token's weighted sum."""
    check_modes(tp_world_size, tp_rank_id, expert_shard_type, comm_alg)
    experts = (moe_expert_num, shared_expert_num, shared_expert_rank_num)
    special = (zero_expert_num, copy_expert_num, const_expert_num)
    ep = (group_ep, ep_world_size, ep_rank_id, global_bs, experts, special)
    consts = (const_expert_alpha_1, const_expert_alpha_2, const_expert_v)
    more = (shared_expert_x, ori_x, consts, performance_info)
    options = CombineOptions(ep_send_counts, expert_scales, x_active_mask, comm_quant_mode, *more)
    return combine(expand_x, expert_ids, ep, assist_info_for_combine, options, None, elastic_info)[0]


def npu_moe_distribute_dispatch(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
) -> Outputs:
    """The first version of dispatch. Its third output is expand_idx."""
    check_modes(tp_world_size, tp_rank_id, expert_shard_type)
    experts = (moe_expert_num, shared_expert_num, shared_expert_rank_num)
    ep = (group_ep, ep_world_size, ep_rank_id, global_bs, experts, None)
    options = DispatchOptions(
        scales, x_active_mask, expert_scales, None, tp_world_size, quant_mode, expert_token_nums_type
    )
    return dispatch(x, expert_ids, ep, options)


def npu_moe_distribute_combine(
    expand_x: Tensor,
    expert_ids: Tensor,
    expand_idx: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    activation_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    group_list: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    out_dtype: int = 0,
    comm_quant_mode: int = 0,
    group_list_type: int = 0,
) -> Tensor:
    """The first version of combine. It works out the routing again from `expert_ids`."""
    # CANN's op drops shared_expert_x, so either reading of it would surprise someone.
    refuse_given(shared_expert_x=shared_expert_x)
    refuse_reserved(activation_scale, weight_scale, group_list, group_list_type, out_dtype)
    check_modes(tp_world_size, tp_rank_id, expert_shard_type)
    experts = (moe_expert_num, shared_expert_num, shared_expert_rank_num)
    ep = (group_ep, ep_world_size, ep_rank_id, global_bs, experts, None)
    options = CombineOptions(ep_send_counts, expert_scales, x_active_mask, comm_quant_mode)
    return combine(expand_x, expert_ids, ep, expand_idx, options)[0]


def npu_moe_distribute_combine_add_rms_norm(
    expand_x: Tensor,
    expert_ids: Tensor,
    expand_idx: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    residual_x: Tensor,
    gamma: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    activation_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    group_list: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    elastic_info: Tensor | None = None,
    ori_x: Tensor | None = None,
    const_expert_alpha_1: Tensor | None = None,
    const_expert_alpha_2: Tensor | None = None,
    const_expert_v: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    out_dtype: int = 0,
    comm_quant_mode: int = 0,
    group_list_type: int = 0,
    comm_alg: str = "",
    norm_eps: float = 1e-06,
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Combine, add the residual and normalise. `expand_idx` is v2's assist info. Returns y, rstd and x."""
    refuse_reserved(activation_scale, weight_scale, group_list, group_list_type, out_dtype)
    check_modes(tp_world_size, tp_rank_id, expert_shard_type, comm_alg)
    experts = (moe_expert_num, shared_expert_num, shared_expert_rank_num)
    special = (zero_expert_num, copy_expert_num, const_expert_num)
    ep = (group_ep, ep_world_size, ep_rank_id, global_bs, experts, special)
    consts = (const_expert_alpha_1, const_expert_alpha_2, const_expert_v)
    options = CombineOptions(
        ep_send_counts, expert_scales, x_active_mask, comm_quant_mode, shared_expert_x, ori_x, consts
    )
    y, rstd, x = combine(
        expand_x, expert_ids, ep, expand_idx, options, (residual_x, gamma, norm_eps), elastic_info
    )
    return y, rstd, x
