"""What a group needs to exchange bytes at set-up, which MPI messages or a torch.distributed store provide.

Neither runs a collective on the program's own communicator or needs a device. Both poll and sleep,
where a blocking call would spin, ignore Ctrl-C and have no deadline.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol

from torch.distributed import Store  # type: ignore[attr-defined]

from ubep import _log
from ubep._bootstrap import waiting
from ubep._bootstrap.processes import Processes, name_ranks
from ubep._errors import CommError, as_loss

SETUP_TIMEOUT = 600.0


class Deadline:
    """Ends a step that lacks a rank: soon if that has died, and after `if_stopped` if it is stopped."""

    def __init__(self, channel: Channel, where: str, timeout: float, if_stopped: float = math.inf) -> None:
        self._processes, self._where = channel.processes, where
        self._rank = self._processes.outer(channel.rank)
        self._start, self._timeout, self._if_stopped = time.monotonic(), timeout, min(timeout, if_stopped)
        self.all_came = False  # so a rank may have finished the step, and exited
        self._warned = False

    def expire(self) -> None:
        self._timeout = 0

    def check(self, missing: Callable[[], Sequence[int]] = tuple, slack: float = 0) -> None:
        if (waited := time.monotonic() - self._start - slack) < waiting.SLICE:
            return
        if not self.all_came and (gone := self._processes.gone()):
            text = (
                f"{self._processes.name(gone[:1])} is gone: rank {self._rank} was in {self._where}, but rank "
                f"{self._processes.outer(gone[0])} has exited; make a new group of the ranks that are left"
            )
            self._raise(text, gone[:1])
        if waited > _log.LONG_WAIT and not self._warned:
            self._warned, names = True, self._processes.name(missing()) or "the other ranks"
            _log.logger().warning(
                "rank %d has waited %.0f s in %s for %s", self._rank, waited, self._where, names
            )
        if waited > self._if_stopped and (stopped := self._processes.stopped()):
            self._give_up(self._if_stopped, stopped, "that process is stopped")
        if waited > self._timeout:
            advice = "every rank of the group must make the same calls in the same order"
            self._give_up(self._timeout, missing(), advice)

    def wait(self, done: Callable[[], bool], missing: Callable[[], Sequence[int]] = tuple) -> None:
        waiting.poll(done, lambda _: self.check(missing))

    def _give_up(self, seconds: float, ranks: Sequence[int], why: str) -> NoReturn:
        lead = f"{self._processes.name(ranks)} stayed silent for {seconds:g} s: " * bool(ranks)
        names = name_ranks([*map(self._processes.outer, ranks)]) if ranks else "the other ranks"
        text = f"{lead}rank {self._rank} waited {seconds:g} s in {self._where} for {names}; {why}"
        self._raise(text, ranks)

    def _raise(self, text: str, ranks: Sequence[int]) -> NoReturn:
        raise as_loss(CommError(text, ranks=map(self._processes.outer, ranks), phase=self._where))


class Channel(Protocol):
    rank: int
    size: int
    processes: Processes

    def all_gather(self, payload: bytes, deadline: Deadline) -> list[bytes]:
        """Return every rank's payload. A rank may exit as soon as this returns."""

    def new_store(self) -> Store:
        """Collective, like the next, and only after an `all_gather`."""

    def split(self, members: list[int]) -> Channel: ...
