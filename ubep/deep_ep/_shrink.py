"""V1's low-latency calls under `enable_shrink`, which mask a lost rank and go on without it.

Survivors notice a loss in different calls, and one that repeats a call needs its peers to repeat it too.
So an empty call follows each: a rank that is past that knows that every rank has its result.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ubep._buffer import Buffer, Handle
from ubep._checks import whole_number, writable
from ubep._errors import CommError, is_loss
from ubep._settings import MAX_TOKENS, accelerator
from ubep.deep_ep._arguments import Payload
from ubep.deep_ep._low_latency import Hook, LowLatency, LowLatencyHandle
from ubep.deep_ep._windows import Use, Windows

T = TypeVar("T")


class Shrinking(LowLatency):
    _uses = (Use.SHRINKING,)

    def __init__(self, windows: Windows) -> None:
        super().__init__(windows)
        self._masked, self._excluded = set[int](), set[int]()
        self._done = 0  # the calls whose results this rank has

    def update_mask(self, rank: int, mask: bool) -> None:
        rank = whole_number("rank_to_mask", rank, 0, self._windows.group.size - 1)
        if not mask and rank in self._excluded:
            raise ValueError(
                f"rank {rank} has been excluded; to take it back, make a new buffer on every rank"
            )
        self._masked.add(rank) if mask else self._masked.discard(rank)

    def clean_mask(self) -> None:
        for rank in sorted(self._masked, key=self._excluded.__contains__, reverse=True):
            self.update_mask(rank, False)

    def query_mask(self, status: Any) -> None:
        size = self._windows.group.size
        status = writable("mask_status", status, torch.int32, getattr(status, "device", None), (size,))  # type: ignore[arg-type]
        status.copy_(torch.tensor([rank in self._masked for rank in range(size)], device="cpu"))

    def dispatch(
        self, x: Tensor, ids: Tensor, sizes: tuple[int, int], quant: str | None, stats: Any, split: bool
    ) -> tuple[Payload, Tensor, LowLatencyHandle, Hook | None]:
        dispatch = super().dispatch

        def attempt() -> tuple[Buffer, tuple[Payload, Tensor, LowLatencyHandle, Hook | None]]:
            tally = None if stats is None else torch.zeros_like(stats)
            result = dispatch(x, ids, sizes, quant, tally, False)
            handle = result[2]
            handle.ids, handle.excluded = ids.clone(), set(self._excluded)
            return handle.lane.ep, result

        rows, counts, handle, _ = self._surely(attempt, x)
        if stats is not None:
            stats.add_(counts)
        return rows, counts, handle, (lambda: None) if split else None

    def combine(
        self, x: Tensor, weights: Tensor, handle: LowLatencyHandle, out: Tensor | None, split: bool
    ) -> tuple[Tensor, Hook | None]:
        combine = super().combine

        def attempt() -> tuple[Buffer, Tensor]:
            if handle.excluded == self._excluded:
                return handle.lane.ep, combine(x, weights, handle, out, False)[0]
            again = LowLatencyHandle(())
            again.lane, (rows, again.routing) = handle.lane, self._without_the_excluded(x, handle)
            return handle.lane.ep, combine(rows, weights, again, out, False)[0]

        return self._surely(attempt, x), (lambda: None) if split else None

    def expert_output(self, handle: LowLatencyHandle) -> Tensor:
        labels, *_, hidden, _ = tuple.__iter__(handle)
        return torch.empty(*labels.shape, hidden, dtype=handle.lane.dtype, device=labels.device)

    def _without_the_excluded(self, x: Tensor, handle: LowLatencyHandle) -> tuple[Tensor, Handle]:
        """The routing in the new windows, and the experts' rows closed up to match it."""
        labels, counts, max_tokens, *_ = tuple.__iter__(handle)
        byte = handle.ids.new_zeros(len(handle.ids), 1, dtype=torch.uint8)
        got = handle.lane.ep.dispatch(byte, handle.ids, scales=byte, layout="padded", max_tokens=max_tokens)
        sources = labels.view(torch.int32) // MAX_TOKENS
        is_dropped = torch.isin(sources, sources.new_tensor(sorted(self._excluded)))
        is_dropped |= torch.arange(labels.shape[1], device=labels.device) >= counts[:, None]
        return x.take_along_dim(is_dropped.float().argsort(dim=1, stable=True)[..., None], 1), got.handle

    def _surely(self, attempt: Callable[[], tuple[Buffer, T]], x: Any) -> T:
        _, is_capturing = accelerator("auto", getattr(x, "device", torch.device("cpu"))) or (None, bool)
        if is_capturing():
            raise RuntimeError(
                "a graph cannot capture the calls of a buffer with enable_shrink=True; run them eagerly"
            )
        begun, results, must_exclude = self._done, list[T](), self._masked != self._excluded
        while True:
            try:
                if must_exclude and self._exclude() > begun:
                    return results[-1]
                self._done = begun
                ep, result = attempt()
                ep.synchronize()
                results, self._done = [result], begun + 1
                ep.meet()
                return result
            except CommError as error:
                if not is_loss(error):
                    raise
                self._masked.update(error.ranks)
                must_exclude = True

    def _exclude(self) -> int:
        """Returns the calls whose results every survivor has."""
        if not (buffers := [lane.ep for lane in self._lanes.values()]):
            raise RuntimeError(
                "a rank can be masked only after a low-latency call with all ranks; make one first"
            )
        for ep in buffers:
            self._masked.update(ep.exclude(self._masked))
        self._excluded, self._windows.is_shrunk = set(self._masked), True
        return min(buffers[-1].group.share(self._done))
