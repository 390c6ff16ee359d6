"""The life of a call whose rows torch.distributed moves, and how it fails.

Where the library has streams, the host only queues the exchange. A thread then watches it, and a failure is
raised by the next call or by `synchronize`, as a kernel's is.
"""

import abc
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ubep._alltoall.communicator import stream_module
from ubep._alltoall.mailbox import Bytes
from ubep._alltoall.peers import ROLL_CALL, Cause, Kind, Peers, StalledError, is_stall
from ubep._bootstrap import waiting
from ubep._errors import CommError
from ubep._group import Group
from ubep._torch_state import isolated
from ubep.backends import _watchdog
from ubep.backends._abi import constants
from ubep.backends._call import FINISH, START, Call
from ubep.backends._engine import CLOSED, Engine
from ubep.backends._faults import Fault, blame, explain, failure, warn_of_wait
from ubep.backends._registry import Backend
from ubep.backends._runtimes import refuse_in_capture
from ubep.backends.networked import headers
from ubep.backends.networked.memory import Host, Words, masked_ids
from ubep.backends.networked.sentry import Sentry
from ubep.scheduler._fast import Ints
from ubep.scheduler._placement import choose
from ubep.scheduler._plan import Plan

_FAULT_KINDS: dict[int, int] = {Kind.WAITED: constants.UBEP_TIMEOUT, Kind.GONE: constants.UBEP_PEER_GONE}

# On streams it gets a bool on the device, which says that the rows are spoilt.
OnArrival = Callable[[Tensor | None], None]


class Crossing(NamedTuple):
    """What is left of a call once it no longer needs its inputs."""

    move: Callable[[], object]  # the rows
    end: OnArrival  # writes the outputs
    pass_on: OnArrival = lambda _: None  # what peers need of this rank, which must not wait for a `finish()`
    tensors: Sequence[Tensor] = ()  # that `move` and `pass_on` use


class Shape(NamedTuple):
    """Of an engine's messages and handles."""

    header_words: int  # after the common ones
    body_bytes: int
    handle_words: Callable[[int, int, int], int]
    signatures: int = 0  # that a call compares on the device


def _as_fault(cause: Cause) -> Fault:
    kind, peer = _FAULT_KINDS.get(cause.kind, constants.UBEP_INTERRUPTED), (*cause.ranks, cause.finder)[0]
    where = cause.phase, cause.operation, cause.finder, peer, cause.call
    return Fault(kind, *where, round(cause.waited * 1e9), silent=tuple(cause.ranks))


class NetworkedEngine(Engine):
    def __init__(
        self, group: Group, backend: Backend, device: torch.device, plan: Plan, shape: Shape
    ) -> None:
        super().__init__(backend, device, plan, shape.handle_words)
        self._header_words = headers.WORDS + shape.header_words
        self._peers = peers = Peers(
            group,
            plan.timeout,
            lambda wait, processes: warn_of_wait(_as_fault(wait), processes),
            (self._header_words, shape.body_bytes),
        )
        peers.closing, peers.call = self.closing, plan.last_call
        self._key = object()
        self._leave = weakref.finalize(self, _leave, self._key, peers)
        self._leave.atexit = False
        self._network: Any = peers.connect(group, device)
        self._host, self._streams = Host(device), stream_module(device)
        self._choices: Ints | None = None
        self._finished: Any = None  # the event behind the last call
        # A started call, and its wait.
        self._pending: tuple[Crossing, Callable[[], Tensor | None]] | None = None
        self._failing, self._fault = threading.RLock(), cast(Fault | None, None)
        self._report: Callable[[str], None] = lambda _: None
        self._sentry: Sentry | None = None
        if self._streams:
            self._sentry = sentry = isolated(Sentry)(device, plan.last_call, shape.signatures)
            self._host.suspect = sentry.suspect
            if shape.signatures:
                peers.last_replayed = lambda: sentry.last_begun
            self._side_stream, own = self._streams.Stream(device), weakref.ref(self)
            _watchdog.add(self._key, lambda: (engine := own()) is None or engine._look())

    @abc.abstractmethod
    def _begin(self, call: Call) -> Crossing: ...

    def _find_fault(self) -> Fault | None:
        """One that has not come as an exception. Any thread may ask."""
        if self._sentry is None or not self._sentry.has_stale_handle:
            return None
        return self._here()._replace(kind=constants.UBEP_CORRUPT, phase=constants.UBEP_ROUTING)

    def _stop_waiting(self) -> None:
        """End the waits that the peers' own watch does not reach."""

    @isolated
    def read_word(self, words: Tensor, index: int) -> int | None:
        return None if self._streams else int(words[index])

    def on_failure(self, report: Callable[[str], None]) -> None:
        self._report = report

    def find_fault(self) -> Fault | None:
        return self._fault

    def give_up_on(self, alarm: threading.Event) -> None:
        self._peers.closing = self.closing = alarm

    @isolated
    def _run(self, call: Call) -> None:
        peers, streams, part = self._peers, self._streams, call.options.part
        try:
            peers.in_call = True
            stream = (
                streams and not streams.is_current_stream_capturing() and streams.current_stream(self.device)
            )
            if stream and self._finished is not None:
                stream.wait_event(self._finished)
            if part != FINISH:
                peers.operation, peers.phase = call.operation, constants.UBEP_ROUTING
                peers.call = max(peers.call, peers.last_replayed()) + bool(stream or not streams)
                crossing = self._begin(call)
                cross = functools.partial(self._cross, crossing)
                self._pending = (
                    crossing,
                    self._in_background(cross, crossing.tensors) if part == START else cross,
                )
            if part != START:
                self._end_pending_call()
            if stream:
                call.handle.record_stream(stream)  # which the dispatch may have allocated on another
                self._finished = stream.record_event()
        except BaseException as error:
            # Whatever stopped this rank, the others are now out of step with it.
            self._give_up(functools.partial(peers.give_up, error))
            raise
        finally:
            peers.in_call = False

    def _cross(self, crossing: Crossing) -> Tensor | None:
        with self._waiting(constants.UBEP_ROWS):
            crossing.move()
        crossing.pass_on(is_spoilt := self._sentry.end() if self._sentry else None)
        return is_spoilt

    def _end_pending_call(self) -> None:
        assert self._pending is not None
        (crossing, wait), self._pending = self._pending, None
        crossing.end(wait())

    def _in_background(
        self, cross: Callable[[], Tensor | None], tensors: Sequence[Tensor]
    ) -> Callable[[], Tensor | None]:
        """Let the rows move while the caller computes, and return what waits for them."""
        if not (streams := self._streams):
            return functools.partial(waiting.wait, waiting.start(isolated(cross)))
        side, device = self._side_stream, self.device
        side.wait_stream(streams.current_stream(device))
        # A graph keeps its streams in order, and would never get such memory back.
        is_captured = streams.is_current_stream_capturing()
        for tensor in () if is_captured else tensors:
            tensor.record_stream(side)
        with streams.stream(side):
            is_spoilt = cross()

        def wait() -> Tensor | None:
            (stream := streams.current_stream(device)).wait_stream(side)
            for tensor in () if is_captured or is_spoilt is None else (*tensors, is_spoilt):
                tensor.record_stream(stream)
            return is_spoilt

        return wait

    def _meet(
        self,
        call: Call,
        header: list[int],
        more: Ints | Sequence[int] = (),
        bodies: Sequence[Sequence[Bytes]] = (),
    ) -> tuple[Ints, list[Bytes]]:
        """Every rank's header and body, if all are in the same call and none has made a mistake."""
        words = np.zeros(self._header_words, np.int64)
        words[: headers.WORDS], words[headers.WORDS : headers.WORDS + len(more)] = header, more
        before = None if call.extras.waits is None else self._peers.waits()
        with self._waiting(constants.UBEP_HEADERS):
            told, received = self._peers.swap(words, bodies)
        if before is not None and call.extras.waits is not None:
            call.extras.waits.add_(self._host.upload(self._peers.waits() - before))
        self._check(headers.find_disagreement(self._here(), told))
        return told, received

    def _place(self, table: Ints) -> None:
        self._choices = table

    def _read_ids(self, call: Call) -> tuple[Words, headers.Mistake]:
        """Each slot's replica, by the one read of a dispatch."""
        ids, num_ids = self._host.read(masked_ids(call)), self.plan.num_ids
        mistake = headers.bad_id(ids, call, num_ids)
        if self._choices is not None:
            ids = choose(self._choices, num_ids, ids, self._peers.call)
        return ids, mistake

    def _here(self) -> Fault:
        peers, rank = self._peers, self.plan.rank
        return Fault(0, peers.phase, peers.operation, rank, rank, peers.call)

    def _check(self, fault: Fault | None) -> None:
        """For a fault that every rank finds in the headers."""
        if fault is not None:
            self._fault = fault
            raise self._failed(explain(fault, self.plan, self._peers.processes))

    @contextlib.contextmanager
    def _waiting(self, phase: int) -> Iterator[None]:
        self._peers.phase = phase
        try:
            yield
        except RuntimeError as error:
            if not is_stall(error):
                raise
            self._stalled(error)
            raise self._refused() from error

    def _stalled(self, error: BaseException) -> None:
        """A wait has ended without what it waited for."""
        peers = self._peers

        def find_cause() -> Cause:
            if self.closing.is_set():
                return peers.give_up(KeyboardInterrupt())
            fault = self._find_fault()
            if fault is None or fault.kind == constants.UBEP_INTERRUPTED:
                peers.give_up(error, in_wait=True)
                return peers.find_cause(error)
            ranks, _, text = blame(fault, self.plan, peers.processes)
            kind = next((kind for kind, its in _FAULT_KINDS.items() if its == fault.kind), Kind.RAISED)
            where = fault.call, fault.operation, fault.phase, ranks
            if kind == Kind.RAISED:
                return peers.give_up_for(Cause(kind, fault.finder, *where, text=text))
            peers.give_up_for(Cause(kind, self.plan.rank, *where, fault.got / 1e9))
            return peers.find_cause(error)

        self._give_up(find_cause)

    def _give_up(self, find_cause: Callable[[], Cause]) -> None:
        with self._failing:
            if self._refusal is not None:  # as when it has been closed under this call
                return
            if self._sentry is not None:
                self._sentry.raise_alarm()
            self._fault = _as_fault(cause := find_cause())
            self._stop_waiting()
            self._failed(self._explain(cause))

    def _explain(self, cause: Cause) -> CommError:
        if cause.kind in _FAULT_KINDS and cause.ranks:
            return explain(_as_fault(cause), self.plan, self._peers.processes)
        return failure(_as_fault(cause), cause.text, list(cause.ranks), self._peers.processes)

    def _is_stalled(self) -> bool:
        """On streams. Any thread may ask."""
        sentry, peers = self._sentry, self._peers
        assert sentry is not None
        if (replayed := peers.last_replayed()) > peers.call:
            peers.call = replayed
        if peers.has_heard_of_failure():
            self._stop_waiting()
        try:
            if (waited := sentry.waited()) is not None:
                peers.watch(waited)
        except StalledError:
            return True
        return self._find_fault() is not None or peers.has_heard_of_failure(peers.call)

    def _look(self) -> bool:
        """As the watchdog takes it. Finding the cause takes a while, so another thread does that."""

        def fail() -> None:
            self._stalled(StalledError())
            self._report(str(self._refusal))

        if self._refusal is None and self._is_stalled():
            waiting.start(fail)
            return True
        return self._refusal is not None

    def _synchronize(self) -> None:
        if self._streams:
            refuse_in_capture(self._streams, "synchronize()")

        def watch(waited: float) -> None:
            if self.closing.is_set():
                raise ValueError(CLOSED)
            if self._refusal is not None:
                self._refuse()
            # An exchange's own deadline comes first.
            if waited > 2 * self.plan.timeout + 10 * ROLL_CALL:
                cause = "its stream did not finish in time; look for other work that holds it up"
                raise self._failed(failure(self._here(), cause, [self.plan.rank], self._peers.processes))

        if self._finished is not None:
            waiting.poll(self._finished.query, watch)
        if self._sentry is not None and self._is_stalled():
            self._stalled(StalledError())
        with self._failing:  # an abort ends the work before its cause is known
            if self._refusal is not None:
                self._refuse()

    def _close(self) -> None:
        if self._streams and self._network is not None and not self.in_call:
            refuse_in_capture(self._streams, "close()")
        if not self.in_call and (self._refusal is None or not self._streams):
            # The peers need this rank's part of its last call, and leaving tells them that it is done.
            with contextlib.suppress(RuntimeError):
                if self._pending is not None:
                    self._pending[1]()
                if self._sentry is not None:
                    self._synchronize()
        super()._close()
        self._leave()
        self._network = self._pending = None

    def _await_release(self) -> None:
        if not self._is_abandoned:
            self._peers.await_release()


def _leave(key: object, peers: Peers) -> None:
    _watchdog.forget(key)
    peers.leave()
