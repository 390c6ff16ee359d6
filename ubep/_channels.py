"""The two ways in which a group exchanges bytes at set-up: MPI messages, or a torch.distributed store.

Neither runs a collective on the program's own communicator or needs a device. Both poll and sleep,
where a blocking call would spin, ignore Ctrl-C and have no deadline.
"""

from __future__ import annotations

import socket
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Protocol

from torch.distributed import DistError, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from ubep._errors import CommError

if TYPE_CHECKING:
    from mpi4py import MPI

SETUP_TIMEOUT = 600.0
_STORE_VALUE_BYTES = 4 << 20  # TCPStore drops the connection on a value over 8 MiB.

# MPI may still touch the buffer of a request that was given up, so these are never released.
_abandoned: list[object] = []
_stores: weakref.WeakKeyDictionary[Channel, Store] = weakref.WeakKeyDictionary()


class Channel(Protocol):
    rank: int
    size: int

    def all_gather(self, payload: bytes, timeout: float) -> list[bytes]:
        """Return every rank's payload. A rank may exit as soon as this returns."""

    def store(self) -> Store:
        """Return a store that these ranks share with nobody else. Collective."""


class _Deadline:
    def __init__(self, rank: int, timeout: float, where: str) -> None:
        self._start = time.monotonic()
        self._timeout = timeout
        self._story = f"rank {rank} waited {timeout:g} s in {where}"

    def wait(self, done: Callable[[], bool], missing: Callable[[], Sequence[int]] = tuple) -> None:
        while not done():
            waited = time.monotonic() - self._start
            if waited > self._timeout:
                ranks = missing()
                names = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
                raise CommError(
                    f"{self._story} for {names if ranks else 'the other ranks'}; "
                    "every rank of the group must make the same calls in the same order"
                )
            time.sleep(min(waited / 16, 0.005))


class MpiChannel:
    """Messages on a duplicate of the communicator, which is freed with the channel."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.comm, request = comm.Idup()
        try:
            _Deadline(self.rank, SETUP_TIMEOUT, "ubep.init").wait(request.Test)
        except BaseException:
            _abandoned.append((self.comm, request))
            raise
        # `free` does nothing once MPI is finalised.
        self._free = weakref.finalize(self, self.comm.free)

    def all_gather(self, payload: bytes, timeout: float) -> list[bytes]:
        from mpi4py import MPI

        # One message to each peer, not MPI's all-gather, so that a timeout can name who is missing.
        peers = [rank for rank in range(self.size) if rank != self.rank]
        sends = {peer: self.comm.Isend(payload, peer) for peer in peers}
        receives: dict[int, MPI.Request] = {}
        received = {self.rank: bytearray(payload)}
        status = MPI.Status()

        def finished(peer: int) -> bool:
            if peer not in receives and (message := self.comm.Improbe(peer, status=status)):
                received[peer] = bytearray(status.Get_count())
                receives[peer] = message.Irecv(received[peer])
            return peer in receives and receives[peer].Test() and sends[peer].Test()

        def done() -> bool:
            peers[:] = [peer for peer in peers if not finished(peer)]
            return not peers

        try:
            _Deadline(self.rank, timeout, "all_gather").wait(done, lambda: peers)
        except BaseException:
            # A new communicator could take over a freed one's context, and its unread messages.
            self._free.detach()
            _abandoned.append((sends, receives, payload, received))
            raise
        return [bytes(received[rank]) for rank in range(self.size)]

    def store(self) -> Store:
        hosts = self.all_gather(socket.gethostname().encode(), SETUP_TIMEOUT)
        one_host = len(set(hosts)) == 1
        host = "127.0.0.1" if one_host else hosts[0].decode()
        timeout = timedelta(seconds=SETUP_TIMEOUT)
        if self.rank != 0:
            return TCPStore(host, int(self.all_gather(b"", SETUP_TIMEOUT)[0]), timeout=timeout)
        listener = socket.create_server((host if one_host else "", 0))
        port = listener.getsockname()[1]
        server = TCPStore(
            host,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self.all_gather(str(port).encode(), SETUP_TIMEOUT)
        return server


class StoreChannel:
    """Keys in a process group's store, under a prefix of their own, deleted after each call."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        # ubep.init is collective, so every rank counts to the same number.
        self._store = PrefixStore(f"ubep/{store.add(f'ubep/groups/{rank}', 1)}", store)
        self._call = 0

    def all_gather(self, payload: bytes, timeout: float) -> list[bytes]:
        self._call += 1
        try:
            return self._exchange(payload, _Deadline(self.rank, timeout, "all_gather"))
        except DistError as error:
            raise CommError(
                f"rank {self.rank} lost torch.distributed's store in all_gather; "
                f"the process that serves it (rank 0 or torchrun) may have ended: {error}"
            ) from error

    def _exchange(self, payload: bytes, deadline: _Deadline) -> list[bytes]:
        store, ranks = self._store, range(self.size)
        # A rank's head key, written last, says how many parts its payload has.
        heads = [f"{self._call}/{rank}" for rank in ranks]
        starts = range(0, len(payload), _STORE_VALUE_BYTES)
        for part, start in enumerate(starts):
            value = payload[start : start + _STORE_VALUE_BYTES]
            store.set(f"{heads[self.rank]}/{part}", value)  # type: ignore[arg-type]
        store.set(heads[self.rank], str(len(starts)))
        deadline.wait(lambda: store.check(heads), lambda: [r for r in ranks if not store.check([heads[r]])])
        counts = map(int, store.multi_get(heads))
        keys = [[f"{head}/{part}" for part in range(n)] for head, n in zip(heads, counts, strict=True)]
        payloads = [b"".join(map(store.get, parts)) for parts in keys]

        # Rank 0 may be the store's server, so it leaves last.
        readers = f"{self._call}/readers"
        store.add(readers, 1)
        if self.rank == 0:
            deadline.wait(lambda: store.add(readers, 0) == self.size)
            for key in [readers, *heads, *(key for parts in keys for key in parts)]:
                store.delete_key(key)
        return payloads

    def store(self) -> Store:
        return self._store


def own_store(channel: Channel, rank: int) -> Store:
    """A part of the channel's store that nothing has used yet. Collective."""
    store = _stores.get(channel) or _stores.setdefault(channel, channel.store())
    return PrefixStore(f"own/{store.add(f'own/{rank}', 1)}", store)
