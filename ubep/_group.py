"""`ubep.init` and the group that it makes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from ubep import _log
from ubep._bootstrap import messages, waiting
from ubep._bootstrap.channels import SETUP_TIMEOUT, Channel, Deadline
from ubep._bootstrap.launchers import given_channel, launched_channel
from ubep._bootstrap.mpi import MpiChannel
from ubep._errors import CommError, reworded

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")

# Ranks reach set-up far apart, after loading weights, so there a short timeout for calls applies only to
# a process that is stopped.
_LEAST_TIMEOUT = 60.0
_numbers = itertools.count()
by_key: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class Group:
    """The ranks that share a set of experts. `ubep.init` makes one.

    `rank`, `size` and `all_gather` are public. The other members serve the rest of ubep, and may change.
    """

    __module__ = "ubep"

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.processes = channel.processes
        self.comm = channel.comm if isinstance(channel, MpiChannel) else None
        self.out_of_step: str | None = None  # why
        self._lock, self._has_met = threading.RLock(), False
        self.key = f"ubep {next(_numbers)}"  # by which an operator finds it
        by_key[self.key] = self

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0."""
        return self._channel.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._channel.size

    def all_gather(self, obj: T, timeout: float = SETUP_TIMEOUT) -> list[T]:
        """Return every rank's picklable `obj`, in rank order. Collective, and meant for set-up.

        Raises `CommError` if a rank has died, or has not called after `timeout` seconds. The ranks are
        then out of step, as they are after Ctrl-C, so later calls raise too; a new group works.
        """
        if not timeout > 0:
            raise ValueError(f"timeout={timeout!r} must be a positive number of seconds")
        payloads = self._exchange(pickle.dumps(obj), Deadline(self._channel, "all_gather", timeout))
        return [pickle.loads(each) for each in payloads]

    def share(self, value: T, timeout: float = SETUP_TIMEOUT) -> list[T]:
        """`all_gather` for ubep's own messages, which are plain data."""
        return self._share(value, Deadline(self._channel, "all_gather", timeout))

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Ranks match their steps by order alone, which two threads would not keep."""
        if not self._lock.acquire(False):
            raise RuntimeError(
                "another thread is in a set-up or all_gather on this group; make buffers one at a time, "
                "in the same order on every rank"
            )
        try:
            yield
        finally:
            self._lock.release()

    def on_every_rank(self, step: Callable[[], T], timeout: float = SETUP_TIMEOUT) -> list[T]:
        """Run `step` here and return every rank's result; if it raises anywhere, raise everywhere."""
        # The step may be the one that rejects this timeout.
        if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            timeout = _LEAST_TIMEOUT

        def gather(own: Any) -> list[Any]:
            return self._share(own, Deadline(self._channel, "set-up", max(timeout, _LEAST_TIMEOUT), timeout))

        try:
            result = step()
        except Exception as error:
            if self.out_of_step is None:
                gather(reworded(error, f"rank {self.rank}: {error}"))
            raise
        results = gather(result)
        for each in results:
            if isinstance(each, Exception):
                raise each
        return results

    def new_store(self) -> Store:
        """A store that nothing has used yet, in which torch's libraries can meet. Collective."""
        self._prepare_channel()
        return self._channel.new_store()

    def duplicate(self) -> Group:
        """The same ranks, whose steps neither meet nor spoil this group's. Collective."""
        return self.split(list(range(self.size)))

    def split(self, members: list[int]) -> Group:
        """The group of `members`, this rank among them. Every rank calls, and the lists do not overlap."""
        self._prepare_channel()
        part, outer = Group(self._channel.split(members)), self.processes.outer_ranks or range(self.size)
        part.processes.outer_ranks = [outer[rank] for rank in members]
        return part

    def connect_gloo(
        self, if_stopped: float = math.inf, prepare: Callable[[], None] = lambda: None
    ) -> dist.ProcessGroupGloo:
        """A new Gloo process group over these ranks, unknown to torch's registry. Collective.

        `prepare` runs on the thread from which Gloo's own descend.
        """
        store, limit = self.new_store(), timedelta(seconds=SETUP_TIMEOUT)
        deadline = Deadline(self._channel, "set-up", SETUP_TIMEOUT, if_stopped)

        def connect() -> dist.ProcessGroupGloo:
            prepare()
            return dist.ProcessGroupGloo(store, self.rank, self.size, limit)

        try:
            gloo = waiting.wait(waiting.start(connect), lambda _: deadline.check())
        except RuntimeError as error:
            raise CommError(
                f"rank {self.rank} could not connect to the others over Gloo: {error}", phase="set-up"
            ) from error
        # No rank leaves while another still needs the store.
        self._share(None, deadline)
        return gloo

    @functools.cached_property
    def gloo(self) -> dist.ProcessGroupGloo:
        """One that its users share. First use is collective."""
        return self.connect_gloo()

    def _prepare_channel(self) -> None:
        """A store's keys are safe only once the ranks have met, and MPI's own steps have no deadline."""
        if self.comm is not None or not self._has_met:
            self.share(None)

    def _share(self, value: T, deadline: Deadline) -> list[T]:
        payloads = self._exchange(messages.encode(value), deadline)
        try:
            return [messages.decode(each) for each in payloads]
        except (ValueError, TypeError, LookupError) as error:
            self.out_of_step = f"a message was not ubep's: {error}"
            advice = "every rank of the group must make the same calls in the same order"
            raise CommError(f"rank {self.rank} found that {self.out_of_step}; {advice}") from error

    def _exchange(self, payload: bytes, deadline: Deadline) -> list[bytes]:
        with self.exclusively():
            if self.out_of_step is not None:
                raise CommError(
                    f"rank {self.rank} did not finish an earlier step on this group ({self.out_of_step}); "
                    "make a new group with ubep.init on every rank"
                )
            self.out_of_step = "it was interrupted"
            try:
                payloads = self._channel.all_gather(payload, deadline)
            except CommError as error:
                self.out_of_step = str(error)
                raise
            self.out_of_step, self._has_met = None, True
        return payloads

    def __repr__(self) -> str:
        return f"<ubep.Group: rank {self.rank} of {self.size}>"


def init(comm_or_process_group: MPI.Intracomm | dist.ProcessGroup | None = None) -> Group:
    """Return the group of all launched ranks, or of an mpi4py communicator's or a process group's.

    Collective over those ranks. With no argument it takes torch's default process group if there is
    one, else the ranks of torchrun, mpirun or srun, else this process alone.
    """
    _log.obey_environment()
    group = Group(
        launched_channel() if comm_or_process_group is None else given_channel(comm_or_process_group)
    )
    way = "a torch.distributed store" if group.comm is None else "MPI"
    _log.decision(group.rank, "this is rank %d of %d, which meet through %s", group.rank, group.size, way)
    return group
