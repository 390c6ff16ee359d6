"""DeepEP's V1 `Buffer`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ubep._checks import dense, whole_number
from ubep._settings import MAX_TOP_K
from ubep.deep_ep import _arguments, _counts
from ubep.deep_ep._arguments import Payload, handle_of, refuse, round_up
from ubep.deep_ep._events import Event, EventOverlap, event_if, wait_for
from ubep.deep_ep._low_latency import Hook, LowLatency, LowLatencyHandle
from ubep.deep_ep._route import Form, Route, first_rows
from ubep.deep_ep._shrink import Shrinking
from ubep.deep_ep._v1_base import Base, Config
from ubep.deep_ep._windows import Shapes, Use

_DISPATCH_FORKS = ("use_nvfp4", "x_global_scale")
_COMBINE_FORKS = (
    *("overlap", "src_signals", "src_signal_expect_value", "packed_recv_count"),
    *("comp_signal", "block_m", "threshold", "num_sms"),
)


class NormalHandle(NamedTuple):
    rank_prefix_matrix: Tensor
    route: Route


class Buffer(Base):
    """Making one, and every dispatch and combine, is collective. The sizes and tuning options are unused."""

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        super().__init__(group, comm, num_nvl_bytes, num_rdma_bytes, low_latency_mode)
        self.explicitly_destroy, self.enable_shrink = explicitly_destroy, enable_shrink
        self._low_latency = (Shrinking if enable_shrink else LowLatency)(self._windows)

    def dispatch(
        self,
        x: Payload,
        handle: NormalHandle | None = None,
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
    ) -> tuple[Payload, Tensor | None, Tensor | None, list[int] | None, NormalHandle | None, EventOverlap]:
        """One row for each token that has an expert here, its ids and weights, and the experts' counts."""
        wait_for(previous_event)
        rows, ranks = _arguments.any_rows(x), self.group_size
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("handle= replays its own routing; leave out topk_idx and topk_weights")
            route = handle_of(NormalHandle, handle, "dispatch").route
            return route.payload(route.replay(rows)), None, None, None, None, event_if(async_finish)
        if (topk_idx is None) != (topk_weights is None):
            raise ValueError("only one of topk_idx and topk_weights is given; pass both or neither")
        align = whole_number("expert_alignment", expert_alignment)
        worst = whole_number("num_worst_tokens", num_worst_tokens, 0)
        num_experts, device = self._num_experts(num_tokens_per_expert), rows.x.device
        if topk_idx is None:
            per_expert = dense("num_tokens_per_expert", num_tokens_per_expert, (torch.int32,), device)
            in_rank = dense("is_token_in_rank", is_token_in_rank, (torch.bool,), device, (len(rows.x), ranks))
            ids, num_experts = _ranks_as_ids(in_rank), ranks
        else:
            # Counted again, so that the rows returned are those that the ids send.
            ids = _arguments.expert_ids(topk_idx, rows.x)
            per_expert, in_rank = _counts.count(ids, num_experts, ranks)
        weights = _arguments.weights(topk_weights, device, ids.shape)
        shapes = rows.shapes(num_experts, ids.shape[1])
        size = self._size_for_worst(shapes, len(ids), worst) if worst else 0
        census = _counts.Census(self._windows, shapes, per_expert, in_rank)
        prefixes, counts = census.rank_prefixes(), list[int]()
        if not worst:
            size, received, counts = census.read()
        # Reading costs nothing here. On a device, the combine reports it.
        elif device.type == "cpu" and (most := int(prefixes.max())) > worst:
            raise ValueError(f"a rank receives {most} tokens, over num_worst_tokens={worst}; raise that")
        use, form = Use.TOKENS if worst else Use.COUNTED, Form(layout="tokens", align=1, max_tokens=size)
        route = Route(self._windows, use, shapes, size, form, worst or received)
        got = route.dispatch(rows, ids, weights)
        recv_ids = recv_weights = None
        if got.weights is not None and got.expert_ids is not None:
            recv_ids, recv_weights = (first_rows(each, route.rows) for each in (got.expert_ids, got.weights))
        counts, handle = [round_up(each, align) for each in counts], NormalHandle(prefixes, route)
        return route.payload(got), recv_ids, recv_weights, counts, handle, event_if(async_finish)

    def combine(
        self,
        x: Tensor,
        handle: NormalHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Each token's plain sum over the ranks, and the same of `topk_weights`."""
        route = handle_of(NormalHandle, handle, "dispatch").route
        wait_for(previous_event)
        out, collected = route.combine(x, topk_weights, bias)
        return out, None if collected is None else route.sum_over_ranks(collected), event_if(async_finish)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **forks: Any,
    ) -> tuple[Payload, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """`[local experts, ranks * max tokens, hidden]`, and each expert's rows. The host does not wait."""
        if forks or dispatch_wait_recv_cost_stats is not None or (async_finish and return_recv_hook):
            refuse(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats)
            _check_rare(forks, _DISPATCH_FORKS, async_finish and return_recv_hook)
        quant = None
        if use_fp8:
            if use_ue8m0 and not round_scale:
                raise ValueError("use_ue8m0=True keeps only a scale's exponent; pass round_scale=True too")
            quant = "fp8_ue8m0" if use_ue8m0 else "fp8_pow2" if round_scale else "fp8_deepep"
        sizes, stats = (num_max_dispatch_tokens_per_rank, num_experts), cumulative_local_expert_recv_stats
        rows, counts, handle, hook = self._low_latency.dispatch(
            x, topk_idx, sizes, quant, stats, return_recv_hook
        )
        return rows, counts, handle, event_if(async_finish), hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **forks: Any,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Each token's weighted sum. The handle has the ids, so `topk_idx` is not read."""
        has_both = async_finish and return_recv_hook
        if forks or use_logfmt or combine_wait_recv_cost_stats is not None or has_both:
            refuse(use_logfmt=use_logfmt, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats)
            _check_rare(forks, _COMBINE_FORKS, has_both)
        handle_of(LowLatencyHandle, handle, "low_latency_dispatch")
        if zero_copy:
            if handle.lent is None:
                raise ValueError(
                    "zero_copy=True sends get_next_low_latency_combine_buffer(handle); fill it first"
                )
            x = handle.lent
        out, hook = self._low_latency.combine(x, topk_weights, handle, out, return_recv_hook)
        return out, event_if(async_finish), hook

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """The next low-latency call leaves a masked rank out. All the other ranks must mask it too."""
        self._masks().update_mask(rank_to_mask, mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """1 for each masked rank."""
        self._masks().query_mask(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        self._masks().clean_mask()

    def _masks(self) -> Shrinking:
        if not isinstance(self._low_latency, Shrinking):
            raise ValueError("the mask calls need a buffer with enable_shrink=True; make it so")
        return self._low_latency

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """For the experts to write into. It is valid until the handle's next combine."""
        if handle_of(LowLatencyHandle, handle, "low_latency_dispatch").lent is None:
            handle.lent = self._low_latency.expert_output(handle)
        assert handle.lent is not None
        return handle.lent

    def _size_for_worst(self, shapes: Shapes, tokens: int, worst: int) -> int:
        """The host does not wait, so the window can follow only from `num_worst_tokens`."""
        ranks = self.group_size
        size = self._windows.get(Use.TOKENS, shapes, -(-worst // ranks), tokens).max_tokens
        if tokens > size:
            raise ValueError(
                f"x has {tokens} tokens, but num_worst_tokens={worst} makes room for {size} a rank; "
                f"pass {tokens * ranks} on every rank"
            )
        return size


def _ranks_as_ids(in_rank: Tensor) -> Tensor:
    """As if each rank had one expert."""
    ranks = in_rank.shape[1]
    ids = torch.arange(ranks, device=in_rank.device).where(in_rank, -1)
    if ranks <= MAX_TOP_K:
        return ids
    if (in_rank.sum(1) > MAX_TOP_K).any():
        raise ValueError(f"is_token_in_rank sends a token to over {MAX_TOP_K} ranks; send it to fewer")
    return ids.topk(MAX_TOP_K).values


def _check_rare(forks: dict[str, Any], known: tuple[str, ...], has_event_and_hook: bool) -> None:
    for name in forks.keys() - known:
        raise TypeError(f"this call has no argument {name!r}; leave it out")
    refuse(**forks)
    if has_event_and_hook:
        raise ValueError("async_finish=True and return_recv_hook=True exclude each other; pass one")
