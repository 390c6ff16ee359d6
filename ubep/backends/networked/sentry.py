"""How a host follows exchanges that it only queues, and how their failure shows in the data.

Small copies to and from pinned memory go around each exchange. A graph captures those too, and reading the
memory asks nothing of the device's runtime, which could spoil another thread's capture.
"""

import time

import torch
from torch import Tensor

from ubep.scheduler._fast import Ints

SIGNATURE_WORDS = 3


class Sentry:
    def __init__(self, device: torch.device, last_call: int, compared: int) -> None:
        """`compared` is the number of signatures that a call may compare on the device."""

        def on_host(*shape: int, value: int = 0) -> Tensor:
            return torch.full(shape, value, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")

        self.number = torch.full((1,), last_call, dtype=torch.int64, device=device)  # of the last call
        self._begun, self._ended = on_host(1, value=last_call), on_host(1, value=last_call)
        self._alarm, self._reported = on_host(1), on_host(compared, 2, SIGNATURE_WORDS)
        self._alarm_seen, self._differences = (
            each.to(device, copy=True) for each in (self._alarm, self._reported)
        )
        self._is_stale, self._stale_seen = self.number.new_zeros(1), on_host(1)
        # What the caller receives for `compare`. It outlives any stream's use of it.
        self.told = self.number.new_zeros(compared, SIGNATURE_WORDS)
        self._views = [
            each.numpy() for each in (self._begun, self._ended, self._alarm, self._reported, self._stale_seen)
        ]
        self._seen = last_call, time.monotonic()

    def begin(self) -> None:
        self._begun.copy_(self.number.add_(1), non_blocking=True)

    def compare(self, place: int) -> None:
        """With this rank's own, at that place. A difference stays on record, and fails every later call."""
        told, own = self.told, self.told[place]
        both = torch.stack([told, own.expand_as(told)], 1)
        torch.where((told != own).any(1)[:, None, None], both, self._differences, out=self._differences)
        self._reported.copy_(self._differences, non_blocking=True)

    def suspect(self, is_stale: Tensor) -> None:
        """A bool on the device: whether the host has worked from an outdated copy of a handle."""
        self._stale_seen.copy_(self._is_stale.logical_or_(is_stale), non_blocking=True)

    def end(self) -> Tensor:
        """A bool on the device: whether the rows that came are not to be trusted."""
        self._ended.copy_(self.number, non_blocking=True)
        has_failed = self._alarm_seen.copy_(self._alarm, non_blocking=True).logical_or(self._is_stale)
        return has_failed | self._differences.any() if len(self._differences) else has_failed

    # The host's side, for any thread.

    def raise_alarm(self) -> None:
        """Before the communicator is aborted, which ends its work as if that were done."""
        self._views[2][0] = 1

    @property
    def last_begun(self) -> int:
        return int(self._views[0][0])

    @property
    def has_stale_handle(self) -> bool:
        return bool(self._views[4][0])

    def waited(self) -> float | None:
        """Seconds for which the device has been seen in one exchange, if it is in any."""
        begun, ended, now = self.last_begun, int(self._views[1][0]), time.monotonic()
        if begun != self._seen[0] or begun <= ended:
            self._seen = begun, now
        return now - self._seen[1] if begun > ended else None

    def difference(self) -> tuple[int, Ints] | None:
        """The place of a signature that differed, then that one and this rank's."""
        reported = self._views[3].copy()
        differing = reported.nonzero()[0]
        return (int(differing[0]), reported[differing[0]]) if len(differing) else None
