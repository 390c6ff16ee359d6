"""sgl-kernel-npu's `Buffer`: V1's names, with one row for each token and expert in both modes."""

import itertools
import os
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import ubep._buffer as core
from ubep._checks import one_of, whole_number
from ubep.deep_ep import _arguments, _counts
from ubep.deep_ep._arguments import Payload, handle_of, no_gradient, refuse, unsupported
from ubep.deep_ep._events import Event, EventOverlap, event_if, wait_for
from ubep.deep_ep._low_latency import Hook
from ubep.deep_ep._v1_base import Base, Config
from ubep.deep_ep._windows import Use

_QUANTS = {"bf16": None, "int8": "int8"}
_ASCEND_950_MODES = ("mx_fp8_e4m3", "mx_fp8_e5m2", "mx_fp4_e2m1", "pertoken_fp8_e4m3")


class PackedHandle(NamedTuple):
    ep: core.Buffer
    routing: core.Handle
    weights: Tensor | None = None


class Buffer(Base):
    """Making one, and every dispatch and combine, is collective. The sizes and strategies are unused."""

    _in_rank_dtype = torch.int32

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 12,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        normal_strategy: str = "default",
        low_latency_strategy: str = "default",
    ) -> None:
        if (shared := _variable("MOE_SHARED_EXPERT_RANK_NUM")) not in ("", "0"):
            unsupported(
                f"shared-expert ranks, which MOE_SHARED_EXPERT_RANK_NUM={shared} asks for", "unset it"
            )
        super().__init__(group, None, num_nvl_bytes, num_rdma_bytes, low_latency_mode)

    def dispatch(
        self,
        x: Payload,
        handle: None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        quant_mode: str | None = None,
    ) -> tuple[Payload, Tensor, Tensor, list[int], PackedHandle, EventOverlap]:
        """Rows by expert, and their counts. The ids and weights that it returns are undefined."""
        if handle is not None:
            unsupported("handle= in the Ascend flavour, as sgl-kernel-npu does not", "pass topk_idx again")
        refuse(num_worst_tokens=num_worst_tokens, dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats)
        wait_for(previous_event)
        is_int8 = _variable("DEEP_NORMAL_MODE_USE_INT8_QUANT") == "1"
        if isinstance(x, tuple):
            if (dtype := getattr(x[1], "dtype", x[1])).is_floating_point and dtype.itemsize == 1:
                unsupported(f"quantising to {dtype}, which only Ascend 950 has", "use int8")
            x, is_int8 = x[0], True
        quant, rows = _quant(quant_mode, is_int8), _arguments.plain_rows(x)
        ids, num_experts = _arguments.expert_ids(topk_idx, rows.x), self._num_experts(num_tokens_per_expert)
        weights, (tokens, top_k) = _arguments.weights(topk_weights, ids.device, ids.shape), ids.shape
        shapes = rows.shapes(num_experts, top_k)
        arrivals = _counts.Census(
            self._windows, shapes, *_counts.count(ids, num_experts, self.group_size)
        ).read()
        ep, pairs = self._windows.get(Use.COUNTED, shapes, arrivals.most_tokens).ep, sum(arrivals.per_expert)
        # An output of just these rows: the worst case of a prefill would take gigabytes.
        into = ep.wrap_handle(None, tokens, max(pairs, 1))
        got = ep.dispatch_unchecked(rows.x, ids, None, quant, None, into, core.Extras())
        counts = list(itertools.accumulate(arrivals.per_expert)) if _wants_sums() else arrivals.per_expert
        unread = [ids.new_empty(pairs, top_k, dtype=dtype) for dtype in (ids.dtype, torch.float32)]
        kept = PackedHandle(ep, into, None if weights is None else weights.clone())
        return _payload(got), unread[0], unread[1], counts, kept, self._event(async_finish)

    def combine(
        self,
        x: Tensor,
        handle: PackedHandle,
        topk_weights: Tensor | None = None,
        bias: Any = None,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        combine_send_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, None, EventOverlap]:
        """Each token's sum, weighted by what dispatch was given. `topk_weights` and `bias` are not read."""
        refuse(combine_send_cost_stats=combine_send_cost_stats)
        ep, routing, weights = handle_of(PackedHandle, handle, "dispatch")
        wait_for(previous_event)
        return ep.combine(no_gradient(x), routing, weights), None, self._event(async_finish)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        use_mxfp4: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        topk_weights: Tensor | None = None,
        quant_mode: str | None = None,
    ) -> tuple[Payload, Tensor, PackedHandle, EventOverlap, Hook | None]:
        """Rows by expert in a tensor of fixed shape. `use_fp8` means int8. The host does not wait."""
        refuse(use_ue8m0=use_ue8m0, use_mxfp4=use_mxfp4)
        quant, rows = _quant(quant_mode, use_fp8), _arguments.plain_rows(x)
        ids = _arguments.expert_ids(topk_idx, rows.x)
        shapes = rows.shapes(_arguments.experts(num_experts, self.group_size), ids.shape[1])
        most = whole_number("num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank)
        ep = self._windows.get(Use.DECODE, shapes, most).ep
        got = ep.dispatch(rows.x, ids, None, quant, max_tokens=most)
        counts, hook = (
            got.counts.cumsum(0) if _wants_sums() else got.counts,
            _done if return_recv_hook else None,
        )
        return _payload(got), counts, PackedHandle(ep, got.handle), self._event(async_finish), hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: PackedHandle,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Each token's weighted sum, in a new tensor. `topk_idx`, `zero_copy` and `out` are not read."""
        ep, routing, _ = handle_of(PackedHandle, handle, "low_latency_dispatch")
        sums = ep.combine(no_gradient(x), routing, no_gradient(topk_weights))
        return sums, self._event(async_finish), _done if return_recv_hook else None

    def fused_deep_moe(self, *_: Any, **__: Any) -> NoReturn:
        unsupported("fused_deep_moe", "use SGLang's --moe-a2a-backend deepep")

    @staticmethod
    def _event(is_asynchronous: bool) -> EventOverlap:
        """This variant's users may wait for any call."""
        return event_if(True)


def _done() -> None:
    """This variant's results are valid without the hook, so its calls cannot be split."""


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _wants_sums() -> bool:
    name = "MOE_EXPERT_TOKEN_NUMS_TYPE"
    return one_of(name, _variable(name) or "1", ("0", "1")) == "0"


def _quant(quant_mode: str | None, is_int8: bool) -> str | None:
    if quant_mode in _ASCEND_950_MODES:
        unsupported(f"quant_mode={quant_mode!r}, which only Ascend 950 has", "use 'int8' or 'bf16'")
    return _QUANTS[one_of("quant_mode", quant_mode or ("int8" if is_int8 else "bf16"), _QUANTS)]


def _payload(got: core.Dispatched) -> Payload:
    return got.x if got.scales is None else (got.x, got.scales)
