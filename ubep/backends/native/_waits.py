"""Waiting for one buffer's work on an accelerator, with a deadline, and saying why its device has failed."""

import contextlib
import math
import threading
import time
from typing import Any

import torch
from torch import Tensor

from ubep._bootstrap import waiting
from ubep._bootstrap.processes import Processes
from ubep._errors import CommError
from ubep.backends import _runtimes
from ubep.backends._abi import constants, ffi

# Seconds that the device gets once a call has failed or a peer has gone. Both end the buffer's kernels.
TIME_AFTER_FAILURE = 5.0
_TIME_TO_STOP = 2.0
# The driver unmaps a window while its owner is still exiting, and so before `Processes.gone` names that.
TIME_TO_SEE_EXIT = 2.0
_HELD_AT_ONCE = 8


class BusyError(CommError):
    """The device works, but has not finished."""


class Waits:
    def __init__(self, library: Any, device: torch.device, rank: int, processes: Processes) -> None:
        self.buffer: Any = None  # stays None on a rank whose set-up failed
        self.device_error: CommError | None = None
        self._library, self._device, self._rank, self._processes = library, device, rank, processes
        self.closing = threading.Event()  # the engine's
        self._held: list[Tensor] = []
        self._awaited: list[Tensor] = []

    def report_death(self) -> bool:
        if gone := self._processes.gone():
            self._library.ubep_set_abort_flag(self.buffer, constants.UBEP_PEER_GONE, gone[0])
        return False  # an interruption may clear the abort flag

    def wait(self, scope: int, patience: float) -> None:
        """Ctrl-C makes a kernel that waits give up, which fails the buffer."""
        self._check(self._library.ubep_begin_wait(self.buffer, scope))
        try:
            self._poll(patience)
        except (KeyboardInterrupt, SystemExit):
            with contextlib.suppress(CommError):
                self.interrupt()
            raise
        self._held, self._awaited = [], []

    def interrupt(self) -> None:
        """After a wait that has not ended."""
        self._library.ubep_set_abort_flag(self.buffer, constants.UBEP_INTERRUPTED, self._rank)
        self._poll(_TIME_TO_STOP)
        self._library.ubep_set_abort_flag(self.buffer, 0, 0)

    def is_over(self) -> bool:
        """Of the latest wait. Any thread may ask."""
        return self._check(self._library.ubep_query(self.buffer)) == 0

    def hold(self, tensor: Tensor) -> None:
        """Keep it alive until the calls so far have finished, and wait for nothing."""
        self._held.append(tensor)
        if len(self._held) >= _HELD_AT_ONCE and self.is_over():
            self._check(self._library.ubep_begin_wait(self.buffer, constants.UBEP_CALLS))
            self._held, self._awaited = [], self._held

    def explain(self, said: str) -> CommError:
        """An error of the device's runtime. A kernel that it has ended may have recorded no fault."""
        processes, end = self._processes, time.monotonic() + TIME_TO_SEE_EXIT
        unseen = [rank for rank in processes.unseen() if rank != self._rank]
        while len(unseen) < len(processes.hosts) - 1 and not processes.gone() and time.monotonic() < end:
            time.sleep(waiting.SLICE)
        if gone := processes.gone()[:1]:
            cause = f"rank {processes.outer(gone[0])} has exited, "
            cause += "and a kernel that writes its window ends in an exception"
            _runtimes.lost_peers[self._device] = processes.name(gone)
        elif unseen:
            cause = f"the exit of a peer can cause that, and this rank cannot see {processes.name(unseen)}"
        else:
            cause = "no peer has exited"
        self.device_error = CommError(
            f"{self._lead(gone)}rank {self._own_name()}'s device failed: {cause}. After an exception, a "
            f"device refuses work until the process restarts. The runtime said: {said}",
            ranks=map(self._processes.outer, gone),
            phase="device",
        )
        return self.device_error

    def _own_name(self) -> int:
        return self._processes.outer(self._rank)

    def _lead(self, gone: list[int]) -> str:
        return f"{self._processes.name(gone)} is gone, and " * bool(gone)

    def _check(self, status: int) -> int:
        if status == constants.UBEP_ERROR:
            raise self.explain(ffi.string(self._library.ubep_error()).decode(errors="replace"))
        return status

    def _poll(self, patience: float) -> None:
        failed_at = math.inf

        def watch(waited: float) -> None:
            nonlocal failed_at
            if waited > waiting.SLICE and self.closing.is_set():
                self._library.ubep_set_abort_flag(self.buffer, constants.UBEP_INTERRUPTED, self._rank)
            gone = self._processes.gone()[:1]
            if gone or self._library.ubep_find_fault(self.buffer) != ffi.NULL:
                failed_at = min(failed_at, waited)
            if waited > min(patience, failed_at + TIME_AFTER_FAILURE):
                cause = f"rank {self._processes.outer(gone[0])} has exited, so " if gone else ""
                raise BusyError(
                    f"{self._lead(gone)}rank {self._own_name()}'s device is still busy after {waited:.0f} s: "
                    f"{cause}other work on it, such as a collective, may be stuck",
                    ranks=map(self._processes.outer, gone),
                    phase="device",
                )

        waiting.poll(self.is_over, watch)
