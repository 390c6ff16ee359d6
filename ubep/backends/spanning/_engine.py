"""Dispatch and combine over the network and then inside each fabric. ubep/scheduler/_relays.py has the plan.

A handle has the offsets, each slot's expert, the dispatch's number, the tokens that went to each relay, and
then the handle of this rank's own work as a relay.
"""

import abc
import threading

import torch
from torch import Tensor

from ubep._alltoall import Exchanger
from ubep._alltoall.peers import Peers
from ubep._group import Group
from ubep._torch_state import isolated
from ubep.backends._abi import constants
from ubep.backends._call import DISPATCH, Call
from ubep.backends._engine import Engine, engines
from ubep.backends._faults import Fault
from ubep.backends._registry import Backend
from ubep.backends.networked.engine import Crossing, NetworkedEngine, Shape
from ubep.backends.networked.memory import Fields
from ubep.backends.networked.sums import Terms, spoil
from ubep.backends.spanning._home import Home
from ubep.backends.spanning._relay import SPOILT, FanOut
from ubep.backends.spanning._routes import Routing
from ubep.scheduler._fast import Ints
from ubep.scheduler._plan import Plan
from ubep.scheduler._relays import Relays
from ubep.scheduler._topology import Topology

NUMBER_WORDS = 2


class _Alarm(threading.Event):
    """To the fabric's engine, a failure in another fabric is as good a reason to give up as being closed."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers

    def is_set(self) -> bool:
        peers = self._peers
        return super().is_set() or peers.closing.is_set() or peers.has_heard_of_failure()


class SpanningEngine(NetworkedEngine):
    """`inner` serves this rank's fabric, and `kernels` this rank alone."""

    def __init__(
        self,
        group: Group,
        backend: Backend,
        plan: Plan,
        way: tuple[Topology, str],
        inner: Engine,
        kernels: Engine | None,
    ) -> None:
        relays, top_k = Relays(way[0]), plan.shapes.top_k
        fabric = int(relays.fabric_of[plan.rank])

        def handle_words(offsets: int, slots: int, capacity: int) -> int:
            relayed = relays.most_tokens(fabric, slots // top_k) * top_k
            return self_words(offsets, slots, plan.num_ranks) + inner_words(offsets, relayed, capacity)

        inner_words = inner.outputs.count_words
        shape = Shape(*self._message_shape(plan, relays), handle_words, self._count_signatures(plan, relays))
        super().__init__(group, backend, inner.device, plan, shape)
        served = kernels or inner
        self.protocol, self.workers, self.roles = served.protocol, served.workers, inner.roles or served.roles
        self.window_bytes = inner.window_bytes
        # Otherwise this rank's peers would wait for its finish.
        self.splits_calls = inner.splits_calls or inner.plan.num_ranks == 1
        self.topology, self._way, self._inner = way[0], way, inner
        inner.give_up_on(_Alarm(self._peers))
        self._home = isolated(Home)(kernels, plan.shapes.num_experts)
        self._routing = isolated(Routing)(relays, plan, self._host)
        self._exchanger: Exchanger | None = Exchanger(self._network, group.rank, "a buffer's exchange")
        engines.add(self)

    @staticmethod
    @abc.abstractmethod
    def _message_shape(plan: Plan, relays: Relays) -> tuple[int, int]: ...

    @staticmethod
    def _count_signatures(plan: Plan, relays: Relays) -> int:
        return 0

    @abc.abstractmethod
    def _dispatch(self, call: Call) -> Crossing: ...

    @abc.abstractmethod
    def _combine(self, call: Call) -> Crossing: ...

    def _begin(self, call: Call) -> Crossing:
        return (self._dispatch if call.operation == DISPATCH else self._combine)(call)

    def _own_words(self, call: Call) -> slice:
        """Of the handle, after its ids."""
        end = self_words(
            call.layout.num_offsets, call.num_tokens * self.plan.shapes.top_k, self.plan.num_ranks
        )
        return slice(end - NUMBER_WORDS - self.plan.num_ranks, end)

    def _relays_handle(self, call: Call) -> Tensor:
        return call.handle[self._own_words(call).stop :]

    def _fields(self, call: Call) -> Fields:
        options, top_k = call.options, self.plan.shapes.top_k
        return Fields(call.format, top_k * options.weighted, top_k * (not options.replays))

    def _write_tokens(self, rows: Tensor, call: Call, fields: Fields) -> None:
        fields.write(rows, *self._home.quantize(call), call.weights)

    def _write_ids(self, rows: Tensor, ids: Tensor, fields: Fields) -> None:
        rows[..., fields.ids].view(torch.int32)[:] = ids.clamp(-1, self._routing.num_experts)

    def _fan_out(self, call: Call, rows: Tensor, fields: Fields) -> FanOut:
        return FanOut(self._inner, self._routing, self._host, call, self._relays_handle(call), rows, fields)

    def _sum_at_home(self, call: Call, rows: Tensor, terms: Terms, is_spoilt: Tensor | None) -> None:
        self._home.reduce(call, rows, terms)
        if is_spoilt is not None:
            spoil(call.out, is_spoilt)

    def _find_fault(self) -> Fault | None:
        """The fabric's, with the ranks' numbers in the whole group."""
        if (fault := self._inner.find_fault()) is None:
            return super()._find_fault()
        members = self._routing.members
        kind = (
            constants.UBEP_INTERRUPTED
            if (fault.kind, fault.got) == (constants.UBEP_BAD_EXPERT, SPOILT)
            else fault.kind
        )
        if kind == constants.UBEP_BAD_EXPERT and fault.got > 0:  # as it was before the choice of a replica
            fault = fault._replace(got=fault.got + self.plan.num_ids - self.plan.shapes.num_experts)
        silent = tuple(members[rank] for rank in fault.silent)
        return fault._replace(
            kind=kind, finder=members[fault.finder], peer=members[fault.peer], silent=silent
        )

    def _read_stats(self) -> tuple[Ints, Ints]:
        if self._pending is not None and not self._streams:
            self._pending[1]()  # its thread may be in a call of the fabric's
        with self._waiting(self._peers.phase):
            rows, inside = self._inner.read_stats()
        waits = self._peers.waits()
        waits[self._routing.members] += inside
        return rows, waits

    def _stop_waiting(self) -> None:
        self._inner.interrupt()

    def _synchronize(self) -> None:
        super()._synchronize()
        if not self._streams and self._inner.backend.runtime is None:
            return  # its calls are over when they return, and a started call's thread may be in one
        with self._waiting(self._peers.phase):
            self._inner.synchronize()
        super()._synchronize()  # a graph's replays have ended only now

    def _close(self) -> None:
        super()._close()
        self._exchanger = None
        self._inner.abandon() if self._is_abandoned else self._inner.close()
        self._home.close()
        self._await_release()


def self_words(offsets: int, slots: int, ranks: int) -> int:
    """Even, since the relay's handle starts with int64 too."""
    words = 2 * offsets + slots + NUMBER_WORDS + ranks
    return words + words % 2
