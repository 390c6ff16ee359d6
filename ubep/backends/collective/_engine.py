"""Dispatch and combine as exchanges of rows.

A dispatch's message gives every rank all the ids, and so the traffic and any fault. The host reads them, so a
graph cannot capture these calls, and a split call's start does all of it. As in the kernels, a token crosses
to a rank once. A few rows in host memory travel in that same message.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ubep._alltoall.mailbox import Bytes, most_enclosed
from ubep._group import Group
from ubep._torch_state import keeping_subnormals
from ubep.backends._abi import constants
from ubep.backends._call import DISPATCH, Call
from ubep.backends._engine import engines
from ubep.backends._registry import NO_PROTOCOL, Backend
from ubep.backends._signatures import signature
from ubep.backends.collective import _combine, _dispatch
from ubep.backends.collective._handle import Handle, Origins, handle_words
from ubep.backends.networked import headers, sums
from ubep.backends.networked.engine import Crossing, NetworkedEngine, Shape
from ubep.backends.networked.memory import Fields, as_bytes, quantize
from ubep.scheduler._fast import Ints
from ubep.scheduler._plan import Plan
from ubep.scheduler._steps import Step

# A header's own words: whether the body has the rows, and where each band's tokens start.
_ENCLOSES, _STARTS = headers.WORDS, headers.WORDS + 1


class CollectiveEngine(NetworkedEngine):
    can_be_captured = splits_calls = False
    protocol, window_bytes = NO_PROTOCOL, 0

    def __init__(self, group: Group, backend: Backend, device: torch.device, plan: Plan) -> None:
        shapes, self._bands = plan.shapes, plan.header_parts if plan.band_tokens else 1
        self._most_enclosed = most_enclosed(group.size)
        body_bytes = 2 * shapes.max_tokens * shapes.top_k + self._most_enclosed
        super().__init__(group, backend, device, plan, Shape(2 + self._bands, body_bytes, handle_words))
        # By id; the last is for those that have no expert.
        self._rank_of = np.append(plan.rank_of_expert, group.size)
        self._rows = np.zeros(plan.num_local_experts, np.int64)
        engines.add(self)

    def _read_stats(self) -> tuple[Ints, Ints]:
        return self._rows.copy(), self._peers.waits()

    def _begin(self, call: Call) -> Crossing:
        crossing = (self._dispatch if call.operation == DISPATCH else self._combine)(call)
        if self._sentry is not None:
            self._sentry.begin()
        return crossing

    def _dispatch(self, call: Call) -> Crossing:
        plan, host, options, top_k = self.plan, self._host, call.options, self.plan.shapes.top_k
        experts, size = plan.shapes.num_experts, plan.num_ranks
        handle = Handle.read(host, call, top_k) if options.replays else None
        ids, mistake = (handle.ids, headers.Mistake()) if handle else self._read_ids(call)
        shared_ids = ids.clip(-1, experts).astype(np.int16)
        goes = np.zeros((size + 1, len(ids)), bool)
        goes[self._rank_of[shared_ids.T], np.arange(len(ids))] = True
        fields = Fields(call.format, top_k * options.weighted)
        rows = self._rows_of_tokens(call, fields).index_select(0, host.upload(goes[:size].nonzero()[1]))
        sent = goes[:size].sum(1)

        starts = [0, len(ids)] if options.band_starts is None else host.read(options.band_starts).tolist()
        most = len(ids) * (options.band_starts is None)  # the relays' owner has checked their bound
        header = headers.header(call, signature(call, handle.call if handle else 0), mistake, most)
        told, bodies = self._meet_with(
            call, header, starts, shared_ids.reshape(-1).view(np.uint8), rows, sent
        )
        tokens = told[:, -1].tolist()
        every = np.concatenate(
            [body[: 2 * top_k * count] for body, count in zip(bodies, tokens, strict=True)]
        )
        every = every.view(np.int16).reshape(-1, top_k)
        slots = np.bincount(every.ravel() + 1, minlength=experts + 2)[1:-1]
        self._check(headers.find_overflow(self._here(), told, slots, plan))

        if handle is None:
            self._rows += slots[plan.first_expert[plan.rank] : plan.first_expert[plan.rank + 1]]
        is_here = self._rank_of[every] == plan.rank
        comes = is_here.any(1)
        ranks, bands = np.divmod(
            np.arange(size * self._bands).repeat(np.diff(told[:, _STARTS:]).ravel())[comes], self._bands
        )
        local_ids = np.where(is_here, every - np.int64(plan.first_expert[plan.rank]), -1)[comes]
        bodies = [body[2 * top_k * count :] for body, count in zip(bodies, tokens, strict=True)]
        arrived, received = rows.new_empty(len(ranks), fields.row_bytes), np.bincount(ranks, minlength=size)
        move = self._receive(told, bodies, rows, arrived, Step(sent.tolist(), received.tolist()))
        arrivals, number = (
            _dispatch.Arrivals(arrived, fields, local_ids, ranks, bands * size + ranks),
            self._peers.call,
        )

        def end(is_spoilt: Tensor | None) -> None:
            starts, valid_rows, origins = keeping_subnormals(
                lambda: _dispatch.place(call, arrivals, size * self._bands, host), self.device
            )
            if handle is None:
                Handle(ids, number, valid_rows, origins).write(host, call, starts)
            if is_spoilt is not None:
                offsets = call.handle[: 2 * call.layout.num_offsets * (handle is None)]
                for each in (call.counts, offsets, call.extras.source_counts, call.extras.source_rows):
                    each is None or each.masked_fill_(is_spoilt, 0)

        return Crossing(move, end)

    def _rows_of_tokens(self, call: Call, fields: Fields) -> Tensor:
        values, scales = keeping_subnormals(lambda: quantize(call), self.device)
        if fields.row_bytes == call.format.value_bytes:
            return as_bytes(values)
        rows = torch.empty(len(values), fields.row_bytes, dtype=torch.uint8, device=self.device)
        fields.write(rows, values, scales, call.weights)
        return rows

    def _combine(self, call: Call) -> Crossing:
        host, shapes, size, room = self._host, self.plan.shapes, self.plan.num_ranks, call.layout.num_rows
        handle, mistake = Handle.read(host, call, shapes.top_k), headers.Mistake()
        origins = handle.origins
        if handle.valid_rows > room:
            mistake = headers.Mistake(constants.UBEP_OVER_CAPACITY, handle.valid_rows, room)
            origins = Origins(*(each[:0] for each in origins))
        ranks, rank = self._rank_of[np.minimum(handle.ids, shapes.num_experts)], self.plan.rank
        terms, received = _combine.terms_at_home(call, handle.ids, ranks, self.plan, host)
        received[rank] = 0
        rows, homes = keeping_subnormals(
            lambda: _combine.rows_to_return(call, origins, rank, int(received.sum()), host), self.device
        )
        sent = np.bincount(homes[homes != rank], minlength=size)
        leaving, arrived = rows[: int(sent.sum())], rows[int(sent.sum()) :]
        header = headers.header(call, signature(call, handle.call), mistake, 0)
        told, bodies = self._meet_with(call, header, [], np.empty(0, np.uint8), leaving, sent)
        move = self._receive(
            told, bodies, leaving, rows[len(homes) :], Step(sent.tolist(), received.tolist())
        )

        def end(is_spoilt: Tensor | None) -> None:
            keeping_subnormals(lambda: sums.reduce(call, arrived, terms, shapes.num_experts), self.device)
            if is_spoilt is not None:
                sums.spoil(call.out, is_spoilt)

        return Crossing(move, end)

    def _meet_with(
        self, call: Call, header: list[int], starts: list[int], lead: Bytes, rows: Tensor, sent: Ints
    ) -> tuple[Ints, list[Bytes]]:
        """Every rank's body is `lead`, and then its rows if they are few."""
        encloses = not self._streams and int(sent.max()) * rows.shape[1] <= self._most_enclosed
        ends = (sent.cumsum() * rows.shape[1] * encloses).tolist()
        flat = rows.numpy().reshape(-1) if encloses else lead[:0]
        bodies = [(lead, flat[begin:end]) for begin, end in zip([0, *ends], ends, strict=False)]
        told, received = self._meet(call, header, [encloses, *starts], bodies)
        own = bodies[self.plan.rank]
        received[self.plan.rank] = np.concatenate(own) if len(lead) else own[1]
        return told, received

    def _receive(
        self, told: Ints, bodies: list[Bytes], rows: Tensor, arrivals: Tensor, step: Step
    ) -> Callable[[], object]:
        """What brings the rows, unless the bodies have them all."""
        if not told[:, _ENCLOSES].all():
            network = self._network
            return lambda: network.begin(arrivals, rows, step)()
        parts = [body[: count * rows.shape[1]] for body, count in zip(bodies, step.received, strict=True)]
        np.concatenate(parts, out=arrivals.numpy().reshape(-1))
        return lambda: None

    def _close(self) -> None:
        super()._close()
        self._await_release()
