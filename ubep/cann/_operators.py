"""The dispatch and the combine behind all five ops. A call that is traced, or that autograd records, goes
through a torch operator; any other skips the dispatcher's cost."""

from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad

from ubep._checks import dense
from ubep._group import Group
from ubep._library import collective_op
from ubep._torch_state import is_traced
from ubep.cann import _combine, _dispatch, _elastic, _in_torch
from ubep.cann._arguments import INT32, check_mask, check_quant_mode, rows_and_ids
from ubep.cann._combine import CombineOptions, Norm
from ubep.cann._dispatch import DispatchOptions, Outputs
from ubep.cann._groups import resolve
from ubep.cann._sizes import Sizes, Three, check_sizes

# The group's name, its size, this rank, global_bs, and the counts of experts that check_sizes takes.
Ep = tuple[str, int, int, int, Three, Three | None]
_EP = "str group_ep, int ranks, int rank, SymInt global_bs, int[] experts, int[]? special_experts"


def dispatch(
    x: Tensor, ids: Tensor, ep: Ep, options: DispatchOptions, elastic: Tensor | None = None
) -> Outputs:
    if elastic is not None:
        group, sizes, x, ids = _begin("x", x, ids, ep)
        group, served = _elastic.apply(group, sizes, elastic, x)
        return _elastic.as_promised(
            _dispatch.dispatch(group, served, x, ids, options), sizes, served, options
        )
    if not (is_traced() or (is_grad_enabled() and _any_requires_grad(x, options.scales))):
        return _run_dispatch(x, ids, ep, options)
    waits, modes = (
        options.performance_info,
        [options.tp_world_size, options.quant_mode, options.expert_token_nums_type],
    )
    tensors = options.scales, options.x_active_mask, options.expert_scales
    *outputs, waited = torch.ops.ubep.cann_dispatch(x, ids, *tensors, waits is not None, modes, *ep)
    if waits is not None:
        waits.add_(waited)
    return tuple(outputs)


def combine(
    x: Tensor,
    ids: Tensor,
    ep: Ep,
    info: Tensor,
    options: CombineOptions,
    norm: tuple[Any, Any, Any] | None = None,
    elastic: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`info` is the assist info, or v1's expand_idx. It returns one tensor, or with `norm` three."""
    is_recorded = is_traced() or (is_grad_enabled() and _any_requires_grad(x, _inputs(options, norm)))
    if elastic is not None or not is_recorded:
        return _run_combine(x, ids, ep, info, options, norm, elastic)
    waits, eps = options.performance_info, None if norm is None else norm[2]
    *outputs, waited = torch.ops.ubep.cann_combine(
        x, ids, info, *_inputs(options, norm), waits is not None, options.comm_quant_mode, eps, *ep
    )
    if waits is not None:
        waits.add_(waited)
    return tuple(outputs[: 1 if norm is None else 3])


def _inputs(options: CombineOptions, norm: tuple[Any, Any, Any] | None) -> list[Any]:
    given = options.ep_send_counts, options.expert_scales, options.x_active_mask
    return [
        *given,
        options.shared_expert_x,
        options.ori_x,
        *options.const_experts,
        *(norm or (None, None))[:2],
    ]


def _begin(name: str, rows: Tensor, expert_ids: Tensor, ep: Ep) -> tuple[Group, Sizes, Tensor, Tensor]:
    """The arguments that all ops have, checked."""
    group = resolve(ep[0], ep[1], ep[2])
    rows, ids = rows_and_ids(name, rows, expert_ids)
    return group, check_sizes(ep[1], ep[2], ids.shape, ep[3], ep[4], ep[5]), rows, ids


def _run_dispatch(x: Tensor, ids: Tensor, ep: Ep, options: DispatchOptions) -> Outputs:
    group, sizes, x, ids = _begin("x", x, ids, ep)
    outputs = _dispatch.dispatch(group, sizes, x, ids, options)
    if not sizes.is_v1:
        return outputs
    live_ids = _in_torch.live_ids(ids, check_mask(options.x_active_mask, sizes, x.device))
    return (*outputs[:2], _in_torch.earlier_slots(live_ids), *outputs[3:])


def _run_combine(
    x: Tensor, ids: Tensor, ep: Ep, info: Tensor, options: CombineOptions, norm: Any, elastic: Any = None
) -> tuple[Tensor, ...]:
    group, sizes, x, ids = _begin("expand_x", x, ids, ep)
    if elastic is not None:
        group, sizes = _elastic.apply(group, sizes, elastic, x)
    name = "expand_idx" if sizes.is_v1 or norm else "assist_info_for_combine"
    info = dense(name, info, INT32, ids.device, (ids.numel() if sizes.is_v1 else sizes.assist_words,))
    if norm:
        return _combine.combine_and_norm(group, sizes, x, ids, info, options, Norm(*norm))
    return (_combine.combine(group, sizes, x, ids, None if sizes.is_v1 else info, options),)


def _as_ep(given: tuple[Any, ...]) -> Any:
    return *given[:4], tuple(given[4]), None if given[5] is None else tuple(given[5])


def _new_waits(x: Tensor, is_timed: bool, ranks: int) -> Tensor:
    """An operator that writes into an argument cannot be kept in order."""
    return x.new_zeros(ranks if is_timed else 0, dtype=torch.int64)


@collective_op(
    "cann_dispatch",
    "(Tensor x, Tensor expert_ids, Tensor? scales, Tensor? x_active_mask, Tensor? expert_scales, "
    f"bool is_timed, int[] modes, {_EP}) -> ({', '.join(['Tensor'] * 8)})",
)
def _dispatch_op(x: Tensor, ids: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (scales, mask, weights, is_timed, modes), ep = rest[:5], _as_ep(rest[5:])
    waits = _new_waits(x, is_timed, ep[1])
    return *_run_dispatch(
        x, ids, ep, DispatchOptions(scales, mask, weights, waits if is_timed else None, *modes)
    ), waits


def _fake_dispatch(x: Tensor, ids: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (_, _, weights, is_timed, (tp_size, quant_mode, _)), ep = rest[:5], _as_ep(rest[5:])
    sizes = check_sizes.__wrapped__(ep[1], ep[2], (ids.shape[0], int(ids.shape[1])), *ep[3:])
    sources, num_weights = _dispatch.lengths(sizes, DispatchOptions(expert_scales=weights))
    rows = x.new_empty(
        sizes.rows, x.shape[1], dtype=torch.int8 if check_quant_mode("quant_mode", quant_mode) else x.dtype
    )
    lengths = (
        sizes.rows,
        ids.numel() if sizes.is_v1 else sizes.assist_words,
        sizes.local_experts,
        sources,
        tp_size,
        num_weights,
    )
    dtypes = torch.float32, torch.int32, torch.int64, torch.int32, torch.int32, torch.float32
    others = (x.new_empty(length, dtype=dtype) for length, dtype in zip(lengths, dtypes, strict=True))
    return rows, *others, _new_waits(x, is_timed, ep[1])


@collective_op(
    "cann_combine",
    "(Tensor expand_x, Tensor expert_ids, Tensor info, Tensor ep_send_counts, Tensor expert_scales, "
    "Tensor? x_active_mask, Tensor? shared_expert_x, Tensor? ori_x, Tensor? alpha_1, Tensor? alpha_2, "
    "Tensor? v, Tensor? residual_x, Tensor? gamma, bool is_timed, int comm_quant_mode, float? norm_eps, "
    f"{_EP}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def _combine_op(x: Tensor, ids: Tensor, info: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (residual, gamma, is_timed, mode, eps), ep = rest[8:13], _as_ep(rest[13:])
    waits = _new_waits(x, is_timed, ep[1])
    options = CombineOptions(
        rest[0], rest[1], rest[2], mode, rest[3], rest[4], rest[5:8], waits if is_timed else None
    )
    outputs = _run_combine(x, ids, ep, info, options, None if eps is None else (residual, gamma, eps))
    # Where torch has summed, the result may be a view.
    return *(each.contiguous() for each in outputs), *(x.new_empty(0) for _ in range(3 - len(outputs))), waits


def _fake_combine(x: Tensor, ids: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (is_timed, _, eps, _, ranks), tokens, hidden = rest[11:16], ids.shape[0], x.shape[1]
    waits = _new_waits(x, is_timed, ranks)
    if eps is None:
        return x.new_empty(tokens, hidden), x.new_empty(0), x.new_empty(0), waits
    return (
        x.new_empty(tokens, 1, hidden),
        x.new_empty(tokens, 1, 1, dtype=torch.float32),
        x.new_empty(tokens, 1, hidden),
        waits,
    )


@collective_op("no_gradient", "(Tensor gradient, SymInt[] shape) -> Tensor")
def _no_gradient(gradient: Tensor, shape: Any) -> NoReturn:
    """An operator, so that a compiled model still runs forward."""
    raise NotImplementedError(
        "CANN's dispatch and combine ops have no gradient, in ubep either; train through ubep.Buffer"
    )


def _keep_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.forms = [(each.shape, each.dtype) if isinstance(each, Tensor) else None for each in inputs]


def _refuse_backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
    wanted = zip(ctx.forms, ctx.needs_input_grad, strict=False)
    return tuple(_no_gradient(gradients[0], form[0]).to(form[1]) if needs else None for form, needs in wanted)


_no_gradient.register_fake(lambda gradient, shape: gradient.new_empty(shape))
for op, fake in ((_dispatch_op, _fake_dispatch), (_combine_op, _fake_combine)):
    op.register_fake(fake)
    op.register_autograd(_refuse_backward, setup_context=_keep_shapes)
