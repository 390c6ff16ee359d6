"""The processes behind a group's ranks. Those of this host show at once whether they have died or stopped."""

import itertools
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

# Seconds between two looks at /proc.
_PERIOD = 0.2
# A rank may exit as soon as it has done its part, a moment before the others have finished theirs.
_GRACE = 1.0


def name_ranks(ranks: Sequence[int]) -> str:
    """As in "ranks 2, 16-31"."""
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda x: x[1] - x[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(spans)}"


def _state_and_start(pid: str) -> tuple[str, str]:
    """The start time tells a process from a later one with its number."""
    fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]


def _state(pid: str, start: str) -> str:
    try:
        state, started = _state_and_start(pid)
    except (FileNotFoundError, ProcessLookupError):
        return "X"
    except OSError:  # as when this process has no descriptor to spare
        return "?"
    return state if started == start else "X"


def uptime() -> float:
    """Seconds on the clock by which Linux dates a process."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else 0.0


def own_identity() -> str:
    """The host's name and, where there is a /proc, what tells this process from all others."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        host, pid = f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}", os.readlink("/proc/self")
        return f"{socket.gethostname()}\n{host}\n{pid}\n{_state_and_start(pid)[1]}"
    except OSError:
        return socket.gethostname()


class Processes:
    def __init__(self) -> None:
        self.own = own_identity()
        self.hosts: dict[int, str] = {}  # of the ranks that are known so far
        self.outer_ranks: Sequence[int] | None = None  # as users number them, in a part of their group
        self.also_gone: Callable[[], list[int]] = list  # known in another way
        self._told_gone: list[int] = []
        self._near: dict[int, tuple[str, str]] = {}
        self._gone_at: dict[int, float] = {}
        self._stopped: list[int] = []
        self._looked_at = 0.0

    def learn(self, rank: int, identity: str, told_at: float = math.inf) -> None:
        """What was told before this process began may be a dead attempt's, so then a death means nothing."""
        self.hosts[rank], *process = identity.split("\n")
        own = self.own.split("\n")[1:]
        if process and process != own and process[:1] == own[:1]:
            pid, start = process[1:]
            is_recent = told_at * os.sysconf("SC_CLK_TCK") > int(own[2])
            if is_recent or _state(pid, start) not in "ZX":
                self._near[rank] = pid, start

    def name(self, ranks: Sequence[int]) -> str:
        """As in "ranks 2-3 on node1 and rank 9 on node2"."""
        by_host: dict[str | None, list[int]] = {}
        for rank in ranks:
            by_host.setdefault(self.hosts.get(rank), []).append(self.outer(rank))
        return " and ".join(name_ranks(each) + f" on {host}" * bool(host) for host, each in by_host.items())

    def outer(self, rank: int) -> int:
        return rank if self.outer_ranks is None else self.outer_ranks[rank]

    def dead(self) -> list[int]:
        """As of now, whether or not they had done their part."""
        self._looked_at = 0.0
        self._look()
        return list(self._gone_at)

    def gone(self) -> list[int]:
        """In the order in which they were seen to go, since the others may have followed the first."""
        self._look()
        seen = [rank for rank, since in list(self._gone_at.items()) if self._looked_at - since >= _GRACE]
        return seen or self._told_gone

    def unseen(self) -> list[int]:
        """The ranks whose exit would not show, as on other hosts, and this one."""
        return sorted(self.hosts.keys() - self._near.keys())

    def stopped(self) -> list[int]:
        self._look()
        return self._stopped

    def _look(self) -> None:
        if (now := time.monotonic()) - self._looked_at < _PERIOD:
            return
        stopped = []
        for rank, (pid, start) in list(self._near.items()):
            if (state := _state(pid, start)) in "ZX":
                self._gone_at.setdefault(rank, now)
            elif state in "Tt":
                stopped.append(rank)
        self._looked_at, self._stopped = now, sorted(stopped)
        self._told_gone = self.also_gone()
