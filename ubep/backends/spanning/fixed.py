"""`route="fixed"`: `max_tokens` rows go to one counterpart in each fabric, so no count leaves the device.

On streams the ranks compare their signatures there too, since a replayed graph sends no header.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ubep._torch_state import isolated
from ubep.backends._abi import constants
from ubep.backends._call import Call, Extras, kept_ids
from ubep.backends._faults import UNEVEN_BOUNDS, Fault
from ubep.backends._signatures import signature, with_handle
from ubep.backends.networked import headers
from ubep.backends.networked.engine import Crossing
from ubep.backends.networked.memory import masked_ids
from ubep.backends.networked.sentry import SIGNATURE_WORDS
from ubep.backends.spanning._engine import NUMBER_WORDS, SpanningEngine
from ubep.backends.spanning._relay import fan_in
from ubep.scheduler._fast import Ints
from ubep.scheduler._placement import choose, most_choice_words
from ubep.scheduler._plan import Plan
from ubep.scheduler._relays import Relays
from ubep.scheduler._steps import Step


class FixedEngine(SpanningEngine):
    _table: Tensor | None = None  # of choices, on the device
    _has_graph_without_table = False

    @property
    def can_be_captured(self) -> bool:  # type: ignore[override]
        return self._inner.can_be_captured

    @staticmethod
    def _message_shape(plan: Plan, relays: Relays) -> tuple[int, int]:
        return 0, 0

    @staticmethod
    def _count_signatures(plan: Plan, relays: Relays) -> int:
        return int(relays.counterparts()[:, plan.rank].sum())

    def check_can_place(self) -> None:
        super().check_can_place()
        if self._has_graph_without_table:
            raise ValueError(
                "a graph has captured this buffer's fixed route with no table, and would not see one; "
                "make the buffer with placement="
            )

    @isolated
    def _place(self, table: Ints) -> None:
        if self._table is None:
            words = most_choice_words(self.plan.num_ids, self.plan.shapes.num_experts, spans_fabrics=True)
            self._table = torch.empty(words, dtype=torch.int64, device=self.device)
        self._table[: len(table)] = torch.from_numpy(table)

    def _replicas(self, ids: Tensor, number: Tensor) -> Tensor:
        if self._table is not None:
            return choose(self._table, self.plan.num_ids, ids, number)
        self._has_graph_without_table |= bool(self._streams and self._streams.is_current_stream_capturing())
        return ids

    def _number(self, call: Call) -> Tensor:
        """Of the handle's dispatch, as bytes, since int64 may not be aligned there."""
        return call.handle[self._own_words(call)][:NUMBER_WORDS].view(torch.uint8)

    def _dispatch(self, call: Call) -> Crossing:
        routing, bound, tokens = self._routing, call.layout.max_tokens, call.num_tokens
        fields, ids, replays = self._fields(call), masked_ids(call), call.options.replays
        compare = self._compare(call, replays)
        rows = torch.empty(
            routing.num_fabrics, bound, fields.row_bytes, dtype=torch.uint8, device=self.device
        )
        self._write_tokens(rows[:, :tokens], call, fields)
        bad_ids = ids[:0]
        if not replays:
            number = self._sentry.number if self._sentry else torch.tensor([self._peers.call], device="cpu")
            ids = self._replicas(ids, number)
            self._write_ids(rows[:, :tokens], ids, fields)
            rows[:, tokens:, fields.ids] = 0xFF
            kept_ids(call.handle, call.layout, *ids.shape).copy_(ids)
            self._number(call).copy_(number.view(torch.uint8))
            bad_ids = ids.where(ids.clamp(-1, headers.id_limit(call, routing.num_experts) - 1) != ids, -1)
        arrivals = rows.new_empty(len(routing.sources) * bound, fields.row_bytes)
        fan_out = self._fan_out(call, arrivals, fields)

        def pass_on(is_spoilt: Tensor | None) -> None:
            relayed = fan_out.ids()
            if len(bad_ids):  # for the kernels to find
                own = relayed[routing.own_place * bound :][:tokens]
                torch.where(bad_ids == -1, own, bad_ids, out=own)
            with self._waiting(constants.UBEP_ROWS):
                fan_out.start(relayed, routing.fixed_band_starts(bound), is_spoilt)

        def end(_: Tensor | None) -> None:
            extras, pick = self._by_source(call)
            with self._waiting(constants.UBEP_ROWS):
                fan_out.finish(extras)
            pick()

        move = self._prepare_exchange(arrivals, rows.flatten(0, 1), routing.counterparts * bound, compare)
        return Crossing(move, end, pass_on, (arrivals, rows, call.handle, bad_ids))

    def _by_source(self, call: Call) -> tuple[Extras, Callable[[], None]]:
        """The kernels have more sources than there are ranks if a band is short. Those are empty."""
        plan, inner = self.plan, self._inner.plan
        wanted = (call.extras.source_counts, plan.num_local_experts), (call.extras.source_rows, 1)
        sources = inner.num_ranks * inner.header_parts
        made = [None if each is None else each.new_empty(rows, sources) for each, rows in wanted]

        def pick() -> None:
            for (each, rows), sums in zip(wanted, made, strict=True):
                if each is not None and sums is not None:
                    each[: rows * plan.num_ranks] = sums[:, self._routing.kernel_sources].flatten()

        counts, rows = (None if each is None else each.view(-1) for each in made)
        return Extras(source_counts=counts, source_rows=rows), pick

    def _combine(self, call: Call) -> Crossing:
        routing, bound, top_k = self._routing, call.layout.max_tokens, self.plan.shapes.top_k
        compare = self._compare(call, True)
        with self._waiting(constants.UBEP_ROWS):
            rows = fan_in(self._inner, call, self._relays_handle(call), len(routing.sources) * bound)
        each = bound if call.returns_by_rank else bound * top_k
        arrivals = rows.new_empty(routing.num_fabrics * each, rows.shape[1])
        terms = routing.fixed_terms(call, kept_ids(call.handle, call.layout, call.num_tokens, top_k))
        move = self._prepare_exchange(arrivals, rows, routing.counterparts.T * each, compare)
        return Crossing(
            move, functools.partial(self._sum_at_home, call, arrivals, terms), tensors=(arrivals, rows)
        )

    def _compare(self, call: Call, has_handle: bool) -> Callable[[], None]:
        """Begin to check that all ranks are in the same call, and return what ends that."""
        sentry, bound, counterparts = self._sentry, call.layout.max_tokens, self._routing.counterparts
        if sentry is None:  # Gloo ends the process on a message that is too long, so this comes first
            number = int(self._number(call).numpy().view("i8")[0]) if has_handle else 0
            header = headers.header(call, signature(call, number), headers.Mistake(), 0)
            for peer, theirs in enumerate(self._meet(call, header)[0][:, headers.BOUND].tolist()):
                self._check(None if theirs == bound else self._uneven(peer, theirs, bound))
            return lambda: None
        own = sentry.number.new_zeros(self._routing.num_fabrics, SIGNATURE_WORDS)
        own[:, 0], own[:, 1] = signature(call, 0), bound
        if has_handle:
            own[:, 2:].view(torch.uint8)[:] = self._number(call)
        rank = self.plan.rank
        sentry.begin()
        wait = self._network.begin(
            sentry.told, own, Step(counterparts[rank].tolist(), counterparts[:, rank].tolist())
        )

        def end() -> None:
            wait()
            sentry.compare(self._routing.own_place)

        return end

    def _uneven(self, peer: int, theirs: int, own: int) -> Fault:
        return self._here()._replace(kind=UNEVEN_BOUNDS, peer=peer, got=theirs, expected=own)

    def _prepare_exchange(
        self, arrivals: Tensor, rows: Tensor, matrix: Ints, compare: Callable[[], None]
    ) -> Callable[[], None]:
        network, rank = self._network, self.plan.rank
        step = Step(matrix[rank].tolist(), matrix[:, rank].tolist())

        def move() -> None:
            wait = network.begin(arrivals, rows, step)
            compare()
            wait()

        return move

    def _find_fault(self) -> Fault | None:
        if self._sentry is None or (difference := self._sentry.difference()) is None:
            return super()._find_fault()
        peer, (theirs, own) = int(self._routing.sources[difference[0]]), difference[1].tolist()
        got, expected = (with_handle(word, number) for word, _, number in (theirs, own))
        if got == expected:
            return self._uneven(peer, theirs[1], own[1])
        where = {"phase": constants.UBEP_HEADERS, "peer": peer}
        return self._here()._replace(kind=constants.UBEP_MISMATCH, got=got, expected=expected, **where)
