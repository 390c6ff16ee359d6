"""torch.distributed as a mover of rows: Gloo, NCCL, RCCL or HCCL."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from ubep._bootstrap import waiting
from ubep.scheduler._steps import Step

_ROWS_TAG = 0

# Process groups, and the works that keep their connections alive, as an error's traceback may keep those.
# Their destructors wait for threads that a forked child does not have.
threaded: weakref.WeakSet[Any] = weakref.WeakSet()


def never_preempt() -> None:
    """For the thread that makes a Gloo group.

    Gloo's reader spins while a sender holds the connection. If its wake-up took that sender's core, the
    message would wait for the scheduler's next tick, which is milliseconds away.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # a sandbox may refuse
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class NetworkMover:
    """On streams, where it only queues. `timeout` is the library's own."""

    def __init__(self, process_group: Any, timeout: float) -> None:
        self._process_group, self._options = process_group, c10d.AllToAllOptions()
        self._options.timeout = timedelta(seconds=timeout)
        threaded.add(process_group)

    def begin(self, arrivals: Tensor, rows: Tensor, step: Step) -> Callable[[], object]:
        """Starts an all-to-all of rows that lie in rank order in both tensors, and returns what waits."""
        work = self._process_group.alltoall_base(arrivals, rows, step.received, step.sent, self._options)
        threaded.add(work)
        wait: Callable[[], object] = work.wait
        return wait


class GlooMover(NetworkMover):
    """Gloo sends a message only once its receiver has asked for it, over the same connection.

    In Gloo's own all-to-all that request queues behind the receiver's rows, so a link carries one direction
    at a time. Here every receive is posted before the sends.
    """

    def __init__(self, process_group: Any, timeout: float, watch: waiting.Watch) -> None:
        super().__init__(process_group, timeout)
        self._watch = watch
        # A message whose work was dropped would block its connection, and the faults behind it.
        self._unfinished: list[Any] = []

    def begin(self, arrivals: Tensor, rows: Tensor, step: Step) -> Callable[[], object]:
        gloo, rank = self._process_group, self._process_group.rank()
        targets, sources = arrivals.split(step.received), rows.split(step.sent)
        self._unfinished = works = []
        for operation, parts in ((gloo.recv, targets), (gloo.send, sources)):
            # Each rank starts with the next one, so that they do not all write to the same peer at once.
            for peer in (*range(rank + 1, len(parts)), *range(rank)):
                if parts[peer].numel():
                    works.append(operation([parts[peer]], peer, _ROWS_TAG))
        threaded.update(works)
        targets[rank].copy_(sources[rank])

        def finish() -> None:
            # A message's own wait drops every connection when it times out, so it cannot go in slices.
            if works:
                done = waiting.start(lambda: [work.wait(self._options.timeout) for work in works])
                waiting.wait(done, self._watch)
            works.clear()

        return finish
