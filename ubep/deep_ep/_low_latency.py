"""V1's low-latency calls. Two micro-batches may each have a hook pending, so there are two lanes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ubep._buffer import Buffer, Handle
from ubep._checks import whole_number
from ubep._settings import MAX_TOKENS
from ubep.deep_ep import _arguments
from ubep.deep_ep._arguments import Payload, no_gradient
from ubep.deep_ep._windows import Use, Windows

Hook = Callable[[], None]


class _Lane:
    def __init__(self, ep: Buffer, labels: Tensor, dtype: torch.dtype) -> None:
        self.ep, self.dtype, self.awaits_combine = ep, dtype, False
        self.labels = functools.cache(lambda tokens: labels[:tokens])
        self._pending: Callable[[], Any] | None = None

    def defer(self, receive: Callable[[], Any]) -> Hook:
        def hook() -> None:
            if self._pending is receive:
                self.settle()

        self._pending = receive
        return hook

    def settle(self) -> None:
        """Receive for the last call. If its hook has not been called, that has nothing left to do."""
        if (receive := self._pending) is not None:
            self._pending = None
            receive()


class LowLatencyHandle(tuple[Any, ...]):
    """DeepEP's five fields. No framework reads the first two, so they are worked out only when asked for."""

    lane: _Lane
    routing: Handle
    lent: Tensor | None = None
    # Under `enable_shrink`: its dispatch's, from which the routing is made again after a loss.
    ids: Tensor
    excluded: set[int]

    def __iter__(self) -> Iterator[Any]:
        labels, counts, max_tokens, *sizes = super().__iter__()
        labels, rows = labels.view(torch.int32), labels.shape[1]
        is_valid = torch.arange(rows, device=labels.device) < counts[:, None]
        sources = (labels // MAX_TOKENS).where(is_valid, 0).long()
        of_source = counts.new_zeros(len(counts), rows // max_tokens).scatter_add_(
            1, sources, is_valid.long()
        )
        ranges = (of_source.cumsum(1) - of_source << 32) + of_source
        return iter((labels % MAX_TOKENS, ranges, max_tokens, *sizes))

    def __getitem__(self, index: Any) -> Any:
        return tuple(iter(self))[index]


class LowLatency:
    _uses: tuple[Use, ...] = (Use.FIRST_LANE, Use.SECOND_LANE)

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._lanes: dict[Buffer, _Lane] = {}
        self._pairs: dict[tuple[Any, ...], tuple[_Lane, _Lane]] = {}
        self._last: _Lane | None = None

    def dispatch(
        self, x: Tensor, ids: Tensor, sizes: tuple[int, int], quant: str | None, stats: Any, split: bool
    ) -> tuple[Payload, Tensor, LowLatencyHandle, Hook | None]:
        """`sizes` are the most tokens of a rank, and the experts."""
        try:
            (max_tokens, num_experts), (tokens, hidden), (_, top_k) = sizes, x.shape, ids.shape
            pair = self._pairs.get(key := (sizes, hidden, top_k, x.dtype, x.device))
        except (AttributeError, ValueError):
            pair = None  # `_make_pair` says what is wrong
        if pair is None:
            self._pairs[key] = pair = self._make_pair(x, ids, *sizes)
        first, second = pair
        # The lane follows from the order of the calls alone. When a rank calls its hooks is its own affair.
        lane = (
            second if first.awaits_combine and (self._last is first or not second.awaits_combine) else first
        )
        if stats is not None:
            _arguments.statistics(stats, x.device, num_experts // self._windows.group.size)
        lane.settle()
        call: Any = (lane.ep.start_dispatch if split else lane.ep.dispatch)(
            x.detach() if x.requires_grad else x,
            ids,
            None,
            quant,
            weights=lane.labels(tokens),
            layout="padded",
            max_tokens=max_tokens,
            column_major_scales=quant is not None,
        )
        lane.awaits_combine, self._last = True, lane
        got, hook = call._result if split else call, None
        if split:
            counts = torch.empty_like(got.counts, dtype=torch.int32)
            hook = lane.defer(lambda: _tally(stats, counts.copy_(call.finish().counts)))
        else:
            _tally(stats, counts := got.counts.int())
        handle = LowLatencyHandle((got.weights, got.counts, max_tokens, hidden, num_experts))
        handle.lane, handle.routing = lane, got.handle
        return got.x if quant is None else (got.x, got.scales), counts, handle, hook

    def combine(
        self, x: Tensor, weights: Tensor, handle: LowLatencyHandle, out: Tensor | None, split: bool
    ) -> tuple[Tensor, Hook | None]:
        lane, target, hook = handle.lane, out, None
        if torch.is_grad_enabled():
            x, weights, target = no_gradient(x), no_gradient(weights), no_gradient(out)
        lane.settle()
        if split:
            call = lane.ep.start_combine(x, handle.routing, weights, out=target)
            target, hook = call._result, lane.defer(call.finish)
        else:
            target = lane.ep.combine(x, handle.routing, weights, out=target)
        lane.awaits_combine, handle.lent = False, None
        return target if out is None else out, hook

    def expert_output(self, handle: LowLatencyHandle) -> Tensor:
        return handle.lane.ep.expert_output(handle.routing)

    def _make_pair(self, x: Any, ids: Any, max_tokens: int, num_experts: int) -> tuple[_Lane, _Lane]:
        """Both at once, since the second may first be needed inside a graph capture."""
        rows, group = _arguments.plain_rows(x), self._windows.group
        top_k = _arguments.expert_ids(ids, rows.x).shape[1]
        shapes = rows.shapes(_arguments.experts(num_experts, group.size), top_k)
        max_tokens = whole_number("num_max_dispatch_tokens_per_rank", max_tokens)
        for lane in self._lanes.values():
            lane.settle()
        pair = []
        for use in self._uses:
            ep, size = self._windows.get(use, shapes, max_tokens)
            if ep not in self._lanes:
                # Each row's source, for the handle. It travels as the weights, which are copied bit for bit.
                labels = torch.arange(size, dtype=torch.int32, device=shapes.device) + group.rank * MAX_TOKENS
                self._lanes[ep] = _Lane(
                    ep, labels[:, None].repeat(1, top_k).view(torch.float32), shapes.dtype
                )
            pair.append(self._lanes[ep])
        return pair[0], pair[-1]


def _tally(stats: Tensor | None, counts: Tensor) -> None:
    if stats is not None:
        stats.add_(counts)
