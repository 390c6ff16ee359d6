"""`Buffer`: dispatch and combine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor, is_grad_enabled

from ubep._calls import Calls
from ubep._environment import AUTO, SEGMENTS, TEN_MINUTES
from ubep._errors import CommError
from ubep._group import Group
from ubep._ops import Ops, needs_gradient
from ubep._results import Dispatched, Handle, Started, dispatched, new_dispatched, redispatched
from ubep._service import Service, Stats
from ubep._settings import set_up
from ubep._torch_state import is_traced, neutral
from ubep.backends._call import COMBINE, DISPATCH, NO_EXTRAS, NO_OPTIONS, Call, Extras, Options, kept_ids
from ubep.backends._layouts import TOKENS, bare_layout
from ubep.scheduler import Topology
from ubep.scheduler._route import FIXED
from ubep.scheduler._split import Split

__all__ = ["Buffer", "Dispatched", "Extras", "Handle", "Started", "Stats"]

_PACKED, _UNALIGNED = "packed", 1


class Buffer:
    """The windows and workers for dispatch and combine. Making one, and every call, is collective.

    What docs/api.md does not name serves ubep's adapters, and may change.
    """

    __module__ = "ubep"

    def __init__(
        self,
        group: Group,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
        backend: str = AUTO,
        protocol: str = AUTO,
        timeout: float = TEN_MINUTES,
        *,
        workers: int | None = None,
        sms: int | None = None,
        mapper: str = SEGMENTS,
        topology: Topology | None = None,
        capacity: int | None = None,
        route: str = AUTO,
        name: str | None = None,
        roles: Sequence[int] | str | None = AUTO,
        placement: Tensor | Sequence[Sequence[int]] | None = None,
    ) -> None:
        if not isinstance(group, Group):
            raise TypeError(f"group={group!r} must be a ubep.Group; pass it through ubep.init first")
        given: dict[str, object] = {
            "backend": backend,
            "protocol": protocol,
            "mapper": mapper,
            "route": route,
        }
        given |= {"device": device, "timeout": timeout, "workers": workers, "sms": sms}
        given |= {"topology": topology, "capacity": capacity, "roles": roles}
        sizes = (num_experts, hidden, top_k, max_tokens, dtype, placement)
        with group.exclusively(), neutral():
            self._settings, engine, table = set_up(group, name, sizes, given)
            with contextlib.ExitStack() as unless_whole:
                unless_whole.callback(engine.close)
                self._service = Service(group, self._settings, engine, table)
                unless_whole.pop_all()
        self._shapes, self._device = self._settings.shapes, self._settings.device
        self._use_engine()

    def _use_engine(self) -> None:
        self._engine = self._service.engine
        self._calls = Calls(self._settings, self._engine, self._service.size)
        self._ops = Ops(self._calls, self._engine)

    @property
    def backend(self) -> str:
        """The back end that serves this buffer; never `auto`."""
        return self._engine.backend.name

    @property
    def protocol(self) -> str:
        """The protocol that serves this buffer; never `auto`, and `none` on `collective`."""
        return self._engine.protocol

    @property
    def workers(self) -> int | None:
        """The threads, vector cores or warps that run this rank's kernels; None on `collective`."""
        return self._engine.workers

    @property
    def roles(self) -> Split | None:
        """How many of them count, send and reorder; None on `collective`."""
        return self._engine.roles

    @property
    def window_bytes(self) -> int:
        """The size of this rank's window. Outputs are not in it."""
        return self._engine.window_bytes

    @property
    def can_be_captured(self) -> bool:
        """Whether a graph can capture this buffer's calls."""
        return self._engine.can_be_captured

    @property
    def spans_fabrics(self) -> bool:
        return self._engine.topology is not None

    @property
    def placement(self) -> Tensor:
        """int64 `[ranks, slots]` on the CPU: the expert in each slot, or -1. An excluded rank has none."""
        held, members = self._service.held, self._service.members
        table = torch.full((len(held), max(map(len, held))), -1, dtype=torch.int64, device="cpu")
        for rank in members:
            table[rank, : len(held[rank])] = torch.from_numpy(held[rank])
        return table

    def set_placement(self, table: Tensor | Sequence[Sequence[int]]) -> None:
        """From the next dispatch on, slot `s` of rank `r` holds expert `table[r][s]`. Collective.

        Earlier handles keep their routing. The caller moves the weights.
        """
        with self._service.group.exclusively(), neutral():
            self._service.set_placement(table)

    def stats(self, reset: bool = False) -> Stats:
        """This rank's rows by expert, and its waits by rank, since set-up or the last `reset`."""
        with neutral():
            return self._service.stats(reset)

    def exclude(self, ranks: Iterable[int]) -> list[int]:
        """Serve on without these ranks, and return all that are excluded by now. The survivors all call it.

        Earlier handles and graphs are void.
        """
        try:
            with neutral():
                return self._service.exclude(ranks)
        finally:
            if self._engine is not self._service.engine:
                self._use_engine()

    @property
    def group(self) -> Group:
        """Of the ranks that are not excluded, numbered among themselves."""
        return self._service.group

    def survivors(self, ranks: Collection[int]) -> Group:
        """The group that `exclude` would give. The buffer stays as it is."""
        return self._service.survivors(ranks)

    def dispatch(
        self,
        x: Tensor,
        expert_ids: Tensor,
        mask: Tensor | None = None,
        quant: str | None = None,
        *,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        layout: str = _PACKED,
        align: int = _UNALIGNED,
        max_tokens: int | None = None,
        column_major_scales: bool = False,
        out: Dispatched | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> Dispatched:
        """Send each token to its experts, and return the rows for this rank's.

        `x` is `[tokens, hidden]`, or with `scales` any rows of one-byte values. `expert_ids` and `weights`
        are `[tokens, top_k]`, where an id of -1 skips a slot. `mask` is bool, of that shape or `[tokens]`.
        `layout` is "packed", "padded" or "tokens". `max_tokens` bounds every rank's tokens in this call, and
        sizes the outputs. `out` is an earlier result to overwrite.
        """
        if is_traced() or (is_grad_enabled() and needs_gradient(x, weights)):
            form = layout, align, max_tokens, column_major_scales
            return self._ops.dispatch(x, expert_ids, mask, quant, weights, scales, form, (out, extras))
        calls = self._calls
        is_usual = layout is _PACKED and align is _UNALIGNED and max_tokens is None
        wanted = calls.usual_layout if is_usual else calls.layout(layout, align, max_tokens)
        call = calls.dispatch(x, expert_ids, mask, quant, scales, wanted, extras)
        if (
            weights is not None
            or out is not None
            or column_major_scales is not False
            or wanted.kind == TOKENS
        ):
            calls.add_options(call, weights, column_major_scales, out)
        self._engine.run(call)
        if call.options is NO_OPTIONS:
            return new_dispatched(
                (
                    call.out,
                    call.counts,
                    call.scales,
                    Handle(calls.owner, call.handle, call.num_tokens, wanted),
                )
            )
        return dispatched(call, calls.owner, out)

    def start_dispatch(
        self,
        x: Tensor,
        expert_ids: Tensor,
        mask: Tensor | None = None,
        quant: str | None = None,
        *,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        layout: str = _PACKED,
        align: int = _UNALIGNED,
        max_tokens: int | None = None,
        column_major_scales: bool = False,
        out: Dispatched | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> Started[Dispatched]:
        """Send as `dispatch` does, without waiting for any peer. The result's `finish()` receives."""
        if is_traced() or (is_grad_enabled() and needs_gradient(x, weights)):
            form = layout, align, max_tokens, column_major_scales
            return Started(
                lambda: self._ops.dispatch(x, expert_ids, mask, quant, weights, scales, form, (out, extras))
            )
        calls = self._calls
        call = calls.dispatch(
            x, expert_ids, mask, quant, scales, calls.layout(layout, align, max_tokens), extras
        )
        calls.add_options(call, weights, column_major_scales, out)
        return Started(lambda: dispatched(call, calls.owner, out), self._engine, call)

    def redispatch(
        self,
        x: Tensor,
        handle: Handle,
        *,
        scales: Tensor | None = None,
        column_major_scales: bool = False,
        out: Dispatched | None = None,
    ) -> Dispatched:
        """Send new rows along a handle's routing, into its layout."""
        if is_traced() or (is_grad_enabled() and needs_gradient(x, None)):
            return self._ops.redispatch(x, handle, scales, column_major_scales, out)
        call = self._calls.redispatch(x, handle := self._calls.own(handle), scales)
        self._calls.add_options(call, None, column_major_scales, out)
        self._engine.run(call)
        return redispatched(call, handle, out)

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        weights: Tensor | None = None,
        *,
        presum: bool = False,
        out: Tensor | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        """Send the experts' rows home, and return each token's weighted sum, `[tokens, hidden]`.

        `x` has the dispatch's layout, with or without the unused rows at its end, in the buffer's dtype.
        `weights` is `[tokens, top_k]`. With `presum` it has one for each row of `x` instead, and each rank
        sums a token's rows before it sends them.
        """
        if is_traced() or (is_grad_enabled() and needs_gradient(x, weights, handle)):
            return self._ops.combine(x, handle, weights, presum, out, extras)
        self._engine.run(call := self._calls.combine(x, handle, weights, presum, out, extras))
        return call.out

    def start_combine(
        self,
        x: Tensor,
        handle: Handle,
        weights: Tensor | None = None,
        *,
        presum: bool = False,
        out: Tensor | None = None,
    ) -> Started[Tensor]:
        """Send as `combine` does, without waiting for any peer. The result's `finish()` receives and sums."""
        if is_traced() or (is_grad_enabled() and needs_gradient(x, weights, handle)):
            return Started(lambda: self._ops.combine(x, handle, weights, presum, out, NO_EXTRAS))
        call = self._calls.combine(x, handle, weights, presum, out)
        return Started(lambda: call.out, self._engine, call)

    def expert_output(self, handle: Handle) -> Tensor:
        """A tensor for the experts to write into, which saves `combine` a copy.

        Do not write it after that combine has begun: peers may read it until this rank's next call has ended.
        """
        if is_traced():
            return self._ops.expert_output(handle)
        return self._engine.expert_output((*self._calls.own(handle)._layout.shape, self._shapes.hidden))

    def collect(self, x: Tensor, handle: Handle, extras: Extras = NO_EXTRAS) -> Tensor:
        """Send rows of any dtype home as they are, into `[tokens, top_k, width]`. Dead slots get zeros."""
        self._engine.run(call := self._calls.collect(x, self._calls.own(handle), extras))
        return call.out

    def live_ids(self, handle: Handle) -> Tensor:
        """The placement's slots that the handle's dispatch chose, int32, or -1. Do not change them."""
        handle = self._calls.own(handle)
        return kept_ids(handle._routing, handle._layout, handle._tokens, self._shapes.top_k)

    def wrap_handle(
        self, words: Tensor | None, tokens: int, rows: int, cumulative: bool = False, max_tokens: int = 0
    ) -> Handle:
        """A handle in the caller's int32 tensor, for so many packed rows. The next two methods take it.

        `max_tokens` bounds every rank's tokens, which only shortens the fixed route's messages.
        """
        is_bounded = max_tokens and self._settings.route == FIXED
        layout = bare_layout(rows, max_tokens if is_bounded else self._shapes.max_tokens, cumulative)
        if words is None:
            words = self._engine.outputs.empty[torch.int32](self._engine.outputs.handle_words(layout))
        return Handle(self._calls.owner, words, tokens, layout)

    def dispatch_unchecked(
        self,
        x: Tensor,
        expert_ids: Tensor,
        mask: Tensor | None,
        quant: str | None,
        scales: Tensor | None,
        into: Handle,
        extras: Extras,
    ) -> Dispatched:
        """For an adapter that has checked the tensors itself, under its own names for them."""
        calls, options = self._calls, NO_OPTIONS if scales is None else Options(x_scales=scales)
        row = calls.plain if quant is None and scales is None else calls.format(quant, x, scales)
        call = Call(
            DISPATCH, x.shape[0], x, row, into._layout, options, extras, into._routing, None, expert_ids, mask
        )
        self._engine.run(call)
        return new_dispatched((call.out, call.counts, call.scales, into))

    def combine_unchecked(self, x: Tensor, handle: Handle, weights: Tensor | None, extras: Extras) -> Tensor:
        row, layout = self._calls.plain, handle._layout
        call = Call(COMBINE, handle._tokens, x, row, layout, NO_OPTIONS, extras, handle._routing, weights)
        self._engine.run(call)
        return call.out

    def meet(self) -> None:
        """An empty call that fails the buffer unless every rank makes it, and so frees any that waits."""
        row, outputs = self._calls.plain, self._engine.outputs
        call = Call(
            COMBINE, 0, outputs.empty[row.dtype](0, row.width), row, bare_layout(0, 0), NO_OPTIONS, NO_EXTRAS
        )
        # Of a dispatch 0, which there never is.
        call.handle = outputs.empty[torch.int32](outputs.handle_words(call.layout)).zero_()
        self._engine.run(call)
        self.synchronize()

    def on_failure(self, report: Callable[[str], None], remedy: Callable[[CommError], str]) -> None:
        """Have a thread report a failure on an accelerator, since a replayed graph runs no Python.

        Errors end in what `remedy` gives, since the adapter's users cannot make a new buffer.
        """
        self._engine.remedy = remedy
        self._engine.on_failure(report)

    def synchronize(self) -> None:
        """Wait for this rank's calls to finish, and raise `CommError` if one has failed."""
        self._engine.synchronize()

    def close(self) -> None:
        """Free the windows, and end another thread's wait. Tensors that calls returned stay valid."""
        self._service.close()

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        service = self._service
        return f"<ubep.Buffer: rank {service.rank} of {service.size}, {self.backend}, {self.protocol}>"
