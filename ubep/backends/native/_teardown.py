"""Freeing windows on devices, where an owner must not free one that a peer still has mapped.

The order is: synchronise, barrier, disconnect, barrier, destroy. A rank that cannot be sure that all peers
have disconnected keeps its window until the process ends.
"""

import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ubep._errors import CommError
from ubep._group import Group
from ubep.backends import _watchdog
from ubep.backends._abi import constants
from ubep.backends.native._library import check
from ubep.backends.native._waits import BusyError, Waits

# Seconds to wait for the peers in each barrier, and the same when they are unlikely to come.
PATIENCE, SHORT_PATIENCE = 30.0, 5.0


class Teardown:
    """What it takes to stop and free a native buffer. It outlives an engine that was dropped. Collective."""

    def __init__(self, group: Group, library: Any, device: torch.device, timeout: float) -> None:
        self.waits = Waits(library, device, group.rank, group.processes)
        self.dropped = False
        self.group = weakref.ref(group)
        self.serial = next(_serials.setdefault(group, itertools.count()))
        self.stream: Any = None  # of the last launch
        self._library, self._timeout = library, timeout
        # A rank may close while its peers use the program's group, and giving up must not spoil that.
        self._peers = group.duplicate()
        _pending.append(self)

    def own(self, buffer: Any) -> None:
        self.waits.buffer = buffer
        _watchdog.add(self, self.waits.report_death)

    def synchronize(self) -> None:
        """A worker gives up after twice the timeout at most, so what outlasts this is hardly the buffer's."""
        self.waits.wait(constants.UBEP_REPLAYS, 2 * self._timeout + PATIENCE)

    def _stop(self, in_trouble: bool, patience: float) -> None:
        if self.waits.buffer is None:
            return
        try:
            self.waits.wait(constants.UBEP_REPLAYS, patience) if in_trouble else self.synchronize()
        except BusyError:
            self.waits.interrupt()
        self.waits.wait(constants.UBEP_RELEASE, patience)

    @property
    def pending(self) -> bool:
        return self in _pending

    def drop(self) -> None:
        """The garbage collector runs at any time, even in a capture, so this touches no device or peer."""
        self.dropped = True

    def run(self, in_trouble: bool) -> str | None:
        """Free the buffer, or return why it is kept. Only the first run does anything."""
        if not self.pending:
            return None
        _pending.remove(self)
        patience = SHORT_PATIENCE if in_trouble else PATIENCE
        try:
            problem = _attempt(lambda: self._stop(in_trouble, patience))
        finally:
            _watchdog.forget(self)
        idle = problem is None
        problem = self._barrier(problem, patience)
        refused = _attempt(self._disconnect) if idle else None
        if problem is None:
            problem = self._barrier(refused, patience)
        if problem is None and self.waits.buffer is not None:
            self._library.ubep_destroy(self.waits.buffer)
        return problem

    def abandon(self) -> None:
        """With no barrier. The window stays, since a lost rank may yet write it."""
        _pending.remove(self)
        try:
            _attempt(lambda: self._stop(True, SHORT_PATIENCE)) or _attempt(self._disconnect)
        finally:
            _watchdog.forget(self)

    def _disconnect(self) -> None:
        if self.waits.buffer is not None:
            check(self._library, self._library.ubep_disconnect(self.waits.buffer))

    def _barrier(self, problem: str | None, patience: float) -> str | None:
        """Return the first problem on any rank."""
        peers = self._peers
        if peers.size == 1:
            return problem
        if peers.comm is not None and sys.modules["mpi4py.MPI"].Is_finalized():
            return "MPI is finalised"
        try:
            problems = peers.share(problem and f"rank {peers.rank}: {problem}", patience)
        except CommError as error:
            return f"{error}; before that, {problem}" if problem else str(error)
        return next(filter(None, problems), None)


_pending: list[Teardown] = []
_serials: weakref.WeakKeyDictionary[Group, "itertools.count[int]"] = weakref.WeakKeyDictionary()


def _attempt(step: Callable[[], None]) -> str | None:
    try:
        step()
    except RuntimeError as error:
        return str(error) or repr(error)
    return None


def free_dropped(group: Group, timeout: float) -> None:
    """Free this group's buffers that every rank has dropped without closing. Collective."""
    dropped = {each.serial: each for each in _pending if each.dropped and each.group() is group}
    for serial in sorted(set.intersection(*group.on_every_rank(lambda: set(dropped), timeout))):
        dropped[serial].run(in_trouble=False)


def free_all() -> None:
    """For exit, when what cannot be freed goes with the process. Missing peers are waited for only once."""
    while _pending and _pending[0].run(in_trouble=True) is None:
        continue
    _pending.clear()


# A forked child has neither the device nor the peers.
os.register_at_fork(after_in_child=_pending.clear)
