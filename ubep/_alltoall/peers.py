"""A rank's own connections to its peers, with waits that end in an error that names the rank at fault.

No library can say whom a collective waits for. So each rank keeps a Gloo receive posted for one message from
every peer, which Gloo's own thread fills, and looks at them while it waits. A rank that fails or leaves tells
all, and each that is waiting answers. A rank that does not answer is the silent one.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import functools
import json
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from ubep import _log
from ubep._alltoall.communicator import Communicator, keep_for_good, stream_module
from ubep._alltoall.mailbox import Bytes, Mailbox
from ubep._alltoall.network import GlooMover, NetworkMover, never_preempt, threaded
from ubep._bootstrap import waiting
from ubep._bootstrap.channels import SETUP_TIMEOUT
from ubep._bootstrap.processes import Processes, name_ranks
from ubep._errors import CommError
from ubep._group import Group
from ubep._torch_state import isolated
from ubep.scheduler._fast import Ints

_MESSAGE_TAG, _PROBE_TAG = 1, 2
# Seconds for the answers to a message, and for the last rows of a rank that has left to reach its peers.
ROLL_CALL, _LINGER = 1.0, 5.0
# Seconds between two looks for closed connections, and that closing waits for peers that close too.
_PROBE_PERIOD = _CLOSING = 0.5
_TEXT_BYTES = 400


class Kind(enum.IntEnum):
    WAITED = enum.auto()
    GONE = enum.auto()
    RAISED = enum.auto()
    LEFT = enum.auto()


class Cause(NamedTuple):
    """Why a rank's call has ended. `operation` and `phase` are in the numbering of whoever owns the peers."""

    kind: int
    finder: int
    call: int
    operation: int
    phase: int
    ranks: Sequence[int] = ()  # at fault, as far as the finder knows
    waited: float = 0.0
    text: str = ""

    def error(self, where: str, phase: str, processes: Processes, remedy: str) -> CommError:
        lead, why = "", self.text
        if self.kind == Kind.GONE:
            lead, why = "is gone", f"rank {self.ranks[0]} has exited or left the group"
        elif self.kind == Kind.WAITED and self.ranks:
            lead = f"stayed silent for {self.waited:.1f} s"
            why = f"it waited for {name_ranks(self.ranks)} until the timeout"
        lead = f"{processes.name(self.ranks)} {lead}, so " * bool(lead)
        text = f"{lead}rank {self.finder} failed in {where}: {why}. {remedy}"
        return CommError(text, ranks=self.ranks, call=self.call or None, phase=phase)


class StalledError(RuntimeError):
    """A wait has passed its deadline, or a peer's failure has made it pointless."""


def is_stall(error: BaseException) -> bool:
    """Whether a peer may be to blame for what a wait has raised."""
    return isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError)


def _as_text(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return "it was interrupted"
    text = f"it raised {type(error).__name__}: {' '.join(str(error).split())}".rstrip(":. ")
    return text.encode(errors="replace")[:_TEXT_BYTES].decode(errors="ignore")


class Peers:
    """Making one is collective. `warn` is told of a long wait. Its owner must see to `leave`.

    `room` is the words of a header, and the most bytes of a body.
    """

    @isolated
    def __init__(
        self, group: Group, timeout: float, warn: Callable[[Cause, Processes], None], room: tuple[int, int]
    ) -> None:
        # torch's stubs lack its send and recv.
        self._gloo = cast(Any, group.connect_gloo(timeout, never_preempt))
        self._rank, self._size, self._timeout, self._warn = group.rank, group.size, timeout, warn
        # The deadline is `watch`'s. At their own, Gloo drops all its connections and a watchdog ends the
        # process. A move may lie under another wait.
        self._library_timeout = 2 * timeout + 10 * ROLL_CALL
        self.processes = group.processes
        self._others = [peer for peer in range(group.size) if peer != group.rank]
        # JSON takes at most six bytes for a rank, or for a byte of text.
        width = 200 + 6 * (_TEXT_BYTES + group.size)
        self._messages = torch.zeros(group.size, width, dtype=torch.uint8, device="cpu").numpy()
        self._works = [
            self._gloo.recv([torch.from_numpy(self._messages[peer])], peer, _MESSAGE_TAG)
            for peer in self._others
        ]
        self._told: dict[int, Cause] = {}
        self._mailbox: Any = Mailbox(self._gloo, *room)
        self.call = self.operation = self.phase = self._warned_of = 0
        self.in_call, self.waited, self._probed_at = False, 0.0, 0.0
        self.closing = threading.Event()  # ends every wait
        self.last_replayed: Callable[[], int] = int  # calls that no Python has counted
        self.own: Cause | None = None  # what this rank has told the others
        self._released: futures.Future[None] | None = None
        self._communicators: list[Communicator] = []
        # What it has left unfinished must live as long as the connections.
        self._host_mover: Any = GlooMover(self._gloo, self._library_timeout, self.watch)
        _open.add(self)

    def connect(self, group: Group, device: torch.device) -> NetworkMover:
        """A mover of that device's rows. One on streams leaves watching to the caller."""
        if stream_module(device) is None:
            mover: NetworkMover = self._host_mover
            return mover
        self._communicators.append(own := Communicator(group, device, self._library_timeout))
        _leave_first_at_exit()

        def watch_connecting(waited: float) -> None:
            is_stopped = waited > self._timeout and self.processes.stopped()
            self.watch(waited, 0 if is_stopped else max(self._timeout, SETUP_TIMEOUT))

        try:
            work = waiting.wait(waiting.start(own.greet), watch_connecting)
            waiting.poll(work.is_completed, lambda waited: self.watch(waited, self._timeout + _LINGER))
            work.wait()
        except BaseException as error:
            self.give_up(error, in_wait=is_stall(error))
            if not is_stall(error):
                raise
            where, remedy = f"connecting over {own.library}", "Make a new group of the ranks that are left"
            raise self.find_cause(error).error(where, "set-up", self.processes, remedy) from error
        return NetworkMover(own.process_group, self._library_timeout)

    def swap(
        self, header: Sequence[int] | Ints, bodies: Sequence[Sequence[Bytes]] = ()
    ) -> tuple[Ints, list[Bytes]]:
        """As the mailbox's."""
        if self.own is not None or self.has_heard_of_failure():
            raise StalledError
        told: tuple[Ints, list[Bytes]] = self._mailbox.swap(header, bodies, self.watch)
        return told

    def waits(self) -> Ints:
        """The microseconds so far, for each rank's headers."""
        return np.array([round(1e6 * each) for each in self._mailbox.waited])

    def has_heard_of_failure(self, last_call: float = math.inf) -> bool:
        return any(self._concerns(cause) and cause.call <= last_call for cause in self._heard().values())

    def watch(self, waited: float, timeout: float | None = None) -> None:
        self.waited, lost = waited, self.processes.gone() if waited > waiting.SLICE else []
        if waited > _PROBE_PERIOD and time.monotonic() - self._probed_at > _PROBE_PERIOD:
            # On another host only this shows a death, since NCCL and HCCL just wait.
            self._probed_at, lost = time.monotonic(), self._lost()
        # Read second, because a rank sends its message before it closes its connections.
        heard = self._heard()
        if waited > _log.LONG_WAIT and self._warned_of != self.call:
            self._warned_of = self.call
            self._warn(self._here(Kind.WAITED, self._late() or self._others), self.processes)
        has_failed = self.own or not heard.keys() >= set(lost) or any(map(self._concerns, heard.values()))
        if has_failed or self.closing.is_set() or waited > (self._timeout if timeout is None else timeout):
            raise StalledError

    def _here(self, kind: Kind, ranks: Sequence[int] = (), text: str = "") -> Cause:
        return Cause(kind, self._rank, self.call, self.operation, self.phase, ranks, self.waited, text)

    def _late(self) -> list[int]:
        return sorted(mailbox.late) if (mailbox := self._mailbox) else []

    def _heard(self) -> dict[int, Cause]:
        """Gloo's thread may be writing, so this reads only copies. A part of a message does not parse."""
        for peer in self._messages[:, 0].copy().nonzero()[0].tolist():
            if peer not in self._told:
                with contextlib.suppress(ValueError):
                    self._told[peer] = Cause(*json.loads(self._messages[peer].tobytes().rstrip(b"\0")))
        return self._told.copy()

    def _concerns(self, cause: Cause) -> bool:
        """A rank that left after this call has done its part of it."""
        return cause.kind != Kind.LEFT or cause.call < self.call

    @isolated
    def _probe(self, peer: int) -> Any:
        """A receive that nothing answers. None if the connection is closed."""
        gloo = self._gloo
        try:
            return gloo and gloo.recv([torch.empty(1, device="cpu")], peer, _PROBE_TAG)
        except RuntimeError:
            return None

    def _lost(self) -> list[int]:
        """A forked child keeps its dead parent's connections open."""
        return [*self.processes.gone(), *(peer for peer in self._others if self._probe(peer) is None)]

    @isolated
    def _tell(self, cause: Cause) -> None:
        self.own, text = cause, json.dumps(cause).encode().ljust(self._messages.shape[1], b"\0")
        message = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        for peer in self._others:
            with contextlib.suppress(RuntimeError):  # that peer has gone
                self._works.append(self._gloo.send([message], peer, _MESSAGE_TAG))

    def give_up(self, error: BaseException, in_wait: bool = False) -> Cause:
        """Tell the others why this call has ended, and end the work that it has queued on the device."""
        if not in_wait:
            own = self._here(Kind.RAISED, [self._rank], _as_text(error))
        else:
            is_first = not isinstance(error, StalledError | CommError)
            is_first &= not self.has_heard_of_failure()
            own = self._here(Kind.WAITED, self._late(), _as_text(error) * is_first)
        return self.give_up_for(own)

    def give_up_for(self, own: Cause) -> Cause:
        if self.own is None:
            self._tell(own)
            if self._communicators:
                futures.wait([waiting.start(lambda: self._end_communicators(abort=True))], _LINGER)
        return own

    def find_cause(self, error: BaseException) -> Cause:
        """After `give_up` in a wait. It has no ranks if no peer is at fault."""
        own, start = self.own, time.monotonic()
        assert own is not None
        while True:
            lost, heard = self._lost(), self._heard()
            for peer, cause in heard.items():
                if cause.kind == Kind.RAISED:
                    return cause
                if cause.kind == Kind.LEFT and self._concerns(cause):
                    return own._replace(kind=Kind.GONE, ranks=[peer])
            lost += [
                rank for cause in (own, *heard.values()) if cause.kind == Kind.GONE for rank in cause.ranks
            ]
            if gone := [peer for peer in lost if peer not in heard]:
                return own._replace(kind=Kind.GONE, ranks=gone[:1])
            silent = [peer for peer in self._others if peer not in heard]
            if not silent or time.monotonic() - start > ROLL_CALL:
                break
            time.sleep(0.02)
        waits = [cause for cause in (own, *heard.values()) if cause.kind == Kind.WAITED]
        if first := next((cause for cause in waits if cause.text), None):
            return first._replace(kind=Kind.RAISED, ranks=[first.finder])
        if silent:
            # A rank that another's timeout has called out of its wait has not waited as long itself.
            waited = max(cause.waited for cause in waits)
            # And one that has ended the call is not waiting, so it does not answer either.
            awaited = [peer for peer in silent if any(peer in cause.ranks for cause in waits)]
            return own._replace(ranks=self.processes.stopped() or awaited or silent, waited=waited)
        # The rank that was late has come after all.
        unknown = own._replace(text=str(error) or "the rows did not arrive in time")
        return next((cause for cause in waits if cause.ranks), unknown)

    def _end_communicators(self, abort: bool) -> None:
        for each in self._communicators:
            if abort and not self._has_left():
                keep_for_good(each.process_group)  # its destructor would wait for the work that is stuck
            each.end(abort)

    def _has_left(self) -> bool:
        """Between two calls, and with no failure before."""
        return self.own is not None and self.own.kind == Kind.LEFT

    def leave(self) -> None:
        """Never waits. Closing a connection discards what it has yet to deliver, so a thread does that."""
        if self in _open and self._released is None:
            if self.in_call:
                self.give_up(KeyboardInterrupt())
            elif self.own is None:
                self.call = max(self.call, self.last_replayed())
                self._tell(self._here(Kind.LEFT))
            self._released = waiting.start(self._release)

    def await_release(self) -> None:
        """After `leave`. If the peers leave too, the connections and their threads have gone on return."""
        if self in _open and self._released is not None and not self.in_call:
            futures.wait([self._released], _CLOSING)
            if len(self._told) == len(self._others):
                futures.wait([self._released], _LINGER)

    def _release(self) -> None:
        start, lost = time.monotonic(), list[int]()
        while (waited := time.monotonic() - start) < _LINGER:
            if not self.in_call and {*self._heard(), *lost} >= set(self._others):
                break
            time.sleep(min(0.001 + waited / 8, 0.1))
            lost = self._lost() if waited > waiting.SLICE else []
        # Gloo's destructor waits for its collectives. A receive that times out ends them all.
        for peer in self._others:
            with contextlib.suppress(RuntimeError):
                if (work := self._probe(peer)) is not None:
                    work.wait(timedelta(milliseconds=1))
        work = self._gloo = self._host_mover = self._mailbox = None
        self._works.clear()
        # Shutting down may wait for every peer to do the same.
        all_left = sum(cause.kind == Kind.LEFT for cause in self._heard().values()) == len(self._others)
        try:
            self._end_communicators(abort=not (all_left and self._has_left()))
        finally:
            self._communicators = []
            _open.discard(self)


_open: set[Peers] = set()


def _leave_all() -> None:
    for peers in (leaving := list(_open)):
        peers.leave()
    futures.wait([peers._released for peers in leaving if peers._released], 2 * _LINGER)


@functools.cache
def _leave_first_at_exit() -> None:
    """Registered after the device's runtime has loaded, and so run before that shuts down."""
    atexit.register(_leave_all)


def _disown_all() -> None:
    keep_for_good([*_open, *threaded])
    _open.clear()


atexit.register(_leave_all)
os.register_at_fork(after_in_child=_disown_all)
