"""The routes that move only the rows that are needed. A dispatch reads its ids on the host, once."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ubep._alltoall import Runs
from ubep.backends._abi import constants
from ubep.backends._call import Call, kept_ids
from ubep.backends._engine import CLOSED
from ubep.backends._signatures import signature
from ubep.backends.networked import headers
from ubep.backends.networked.engine import Crossing
from ubep.backends.networked.memory import Words, as_number, as_words
from ubep.backends.spanning._engine import NUMBER_WORDS, SpanningEngine
from ubep.backends.spanning._relay import fan_in, live_rows
from ubep.scheduler._fast import Ints
from ubep.scheduler._plan import Plan
from ubep.scheduler._relays import Relays


class CountedEngine(SpanningEngine):
    can_be_captured = False

    @staticmethod
    def _message_shape(plan: Plan, relays: Relays) -> tuple[int, int]:
        """A dispatch tells its tokens for each rank and fabric, and its slots for each expert.

        A combine tells its tokens for each relay, and the rows that it expects back.
        """
        return plan.num_ranks + max(len(relays.fabrics) + plan.shapes.num_experts, plan.num_ranks), 0

    def _recall(self, call: Call) -> tuple[Words, int, Words]:
        """A handle's ids, its dispatch's number, and the tokens that went to each relay."""
        first, own = 2 * call.layout.num_offsets, self._own_words(call)
        words, top_k = self._host.recall(call.handle, first)[: own.stop - first], self.plan.shapes.top_k
        rest = words[own.start - first :]
        return words[: call.num_tokens * top_k].reshape(-1, top_k), as_number(rest), rest[NUMBER_WORDS:]

    def _keep(self, call: Call, ids: Words, sent: Words) -> None:
        first, own = 2 * call.layout.num_offsets, self._own_words(call)
        words = np.zeros(own.stop - first, np.int32)
        words[: ids.size], words[own.start - first :] = ids.ravel(), [*as_words(self._peers.call), *sent]
        self._host.keep(call.handle, first, words)

    def _dispatch(self, call: Call) -> Crossing:
        routing, host, replays, rank = self._routing, self._host, call.options.replays, self.plan.rank
        fields, number, mistake = self._fields(call), 0, headers.Mistake()
        tokens = torch.empty(call.num_tokens, fields.row_bytes, dtype=torch.uint8, device=self.device)
        if replays:
            ids, number, _ = self._recall(call)
        else:
            ids, mistake = self._read_ids(call)
        self._write_tokens(tokens, call, fields)  # which a device does while the host counts
        needs = routing.needs(ids)
        header = headers.header(call, signature(call, number), mistake, len(ids))
        matrix, by_source = self._count(call, header, ids, needs)
        if not replays:
            self._write_ids(tokens, host.upload(ids), fields)
            self._keep(call, ids, matrix[rank])
        rows = tokens.index_select(0, host.upload(routing.leaving(needs, matrix[rank])[0]))
        arrivals = rows.new_empty(int(matrix[:, rank].sum()), fields.row_bytes)
        fan_out = self._fan_out(call, arrivals, fields)

        def pass_on(is_spoilt: Tensor | None) -> None:
            with self._waiting(constants.UBEP_ROWS):
                fan_out.start(fan_out.ids(), host.upload(routing.band_starts(matrix)), is_spoilt)

        def end(is_spoilt: Tensor | None) -> None:
            with self._waiting(constants.UBEP_ROWS):
                fan_out.finish()
            for wanted, counts in by_source:
                wanted[: len(counts)] = host.upload(counts)
                if is_spoilt is not None:
                    wanted.masked_fill_(is_spoilt, 0)

        move = self._prepare_exchange(arrivals, rows, matrix, fan_out.send_ahead)
        return Crossing(move, end, pass_on, (arrivals, rows, call.handle))

    def _count(
        self, call: Call, header: list[int], ids: Words, needs: Ints
    ) -> tuple[Ints, list[tuple[Tensor, Ints]]]:
        """The tokens from each rank to each relay. Then the prefix sums by source that the call asks for."""
        plan, routing, extras = self.plan, self._routing, call.extras
        experts, size = routing.num_experts, plan.num_ranks
        ids = ids.clip(-1, experts)
        goes = np.zeros((size + 1, len(ids)), bool)
        goes[np.append(routing.rank_of, size)[ids.T], np.arange(len(ids))] = True
        counts = [goes[:size].sum(1), needs.sum(1), np.bincount(ids.ravel() + 1, minlength=experts + 2)[1:-1]]
        told, _ = self._meet(call, header, np.concatenate(counts))
        to_ranks, to_fabrics, slots = np.hsplit(told[:, headers.WORDS :], [size, size + len(needs)])
        self._check(headers.find_overflow(self._here(), told, slots[:, :experts].sum(0), plan))
        own = slots[:, plan.first_expert[plan.rank] : plan.first_expert[plan.rank + 1]]
        by_source = (extras.source_counts, own.T), (extras.source_rows, to_ranks[:, plan.rank])
        return routing.relays.balanced(to_fabrics), [(a, b.cumsum()) for a, b in by_source if a is not None]

    def _combine(self, call: Call) -> Crossing:
        rank, (ids, number, sent) = self.plan.rank, self._recall(call)
        terms, expected = self._routing.counted_terms(call, ids, sent)
        header = headers.header(call, signature(call, number), headers.Mistake(), 0)
        told, _ = self._meet(call, header, np.concatenate([sent, expected]))
        relayed, matrix = np.hsplit(told[:, headers.WORDS :][:, : 2 * len(sent)].copy(), 2)
        handle, tokens = self._relays_handle(call), int(relayed[:, rank].sum())
        with self._waiting(constants.UBEP_ROWS):
            rows = fan_in(self._inner, call, handle, tokens)
        if not call.returns_by_rank:
            relayed_ids = kept_ids(handle, call.layout, tokens, ids.shape[1])
            rows = live_rows(rows, relayed_ids, int(matrix[:, rank].sum()))
        arrivals = rows.new_empty(int(expected.sum()), rows.shape[1])
        move = self._prepare_exchange(arrivals, rows, matrix.T)
        return Crossing(
            move, functools.partial(self._sum_at_home, call, arrivals, terms), tensors=(arrivals, rows)
        )

    def _prepare_exchange(
        self, arrivals: Tensor, rows: Tensor, matrix: Ints, pass_on: Callable[[Runs], None] | None = None
    ) -> Callable[[], None]:
        if self._exchanger is None:  # a signal handler has closed the buffer
            raise ValueError(CLOSED)
        if self._sentry is not None:
            self._sentry.begin()
        return functools.partial(self._exchanger.exchange, arrivals, rows, matrix, self._way, pass_on)
