"""A group's channel under torchrun, or on a process group."""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import secrets
import time

from torch.distributed import DistError, PrefixStore, Store  # type: ignore[attr-defined]

from ubep._bootstrap import waiting
from ubep._bootstrap.channels import Channel, Deadline
from ubep._bootstrap.processes import Processes, uptime
from ubep._errors import CommError, as_loss

_STORE_VALUE_BYTES = 4 << 20  # TCPStore drops the connection on a value over 8 MiB.
_PROCESS = secrets.token_hex(8)


class StoreChannel:
    """Keys in a store, under a prefix of their own, deleted after each call.

    The store may outlive the processes, as torchrun's does a restart, so no key that a dead attempt could
    have written counts. Each rank offers a random word, and the prefix is made of all the words.
    """

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self.rank, self.size, self.processes = rank, size, Processes()
        # ubep.init is collective, so every rank's process counts to the same number.
        number = store.add(f"ubep/groups/{_PROCESS}/{os.getpid()}/{rank}", 1)
        self._lobby = self._store = PrefixStore(f"ubep/{number}", store)
        self._call = self._stores = 0
        self._offers = [f"offer/{each}" for each in range(size)]
        if size > 1:
            self._lobby.set(self._offers[rank], f"{secrets.token_hex(8)} {uptime()} {self.processes.own}")

    def all_gather(self, payload: bytes, deadline: Deadline) -> list[bytes]:
        if self.size == 1:
            return [payload]
        self._call += 1
        try:
            # A store whose server is stopped answers nothing, and has no timeout for that.
            exchange = waiting.start(lambda: self._exchange(payload, deadline))
            return waiting.wait(exchange, lambda _: deadline.check(slack=1.0))
        except DistError as error:
            text = (
                f"rank {self.rank} lost torch.distributed's store in all_gather; "
                f"the process that serves it (rank 0 or torchrun) may have ended: {error}"
            )
            raise as_loss(CommError(text, phase="all_gather")) from error
        finally:
            deadline.expire()

    def _join(self, deadline: Deadline) -> None:
        """A rank joins only under its own word, so once all have joined, none of the words is stale."""
        joined = [f"joined/{rank}" for rank in range(self.size)]
        offers: list[bytes] = []
        looked_at = -math.inf

        def all_joined() -> bool:
            nonlocal looked_at, offers
            complete = self._lobby.check(self._offers)
            if (complete and len(offers) < self.size) or time.monotonic() - looked_at > 0.5:
                looked_at, offers = time.monotonic(), self._read_offers(complete)
                if len(offers) == self.size:
                    self._store = PrefixStore(hashlib.sha256(b"".join(offers)).hexdigest()[:32], self._lobby)
                    self._store.set(joined[self.rank], "")
            return len(offers) == self.size and self._store.check(joined)

        def missing() -> list[int]:
            return _lacking(self._lobby, self._offers) or _lacking(self._store, joined)

        deadline.wait(all_joined, missing)
        for rank, offer in enumerate(offers):
            self.processes.learn(rank, offer.decode().split(" ", 2)[2])

    def _read_offers(self, complete: bool) -> list[bytes]:
        absent = set() if complete else set(_lacking(self._lobby, self._offers))
        ranks = [rank for rank in range(self.size) if rank not in absent]
        offers: list[bytes] = self._lobby.multi_get([self._offers[rank] for rank in ranks])
        for rank, offer in zip(ranks, offers, strict=True):
            _, made_at, identity = offer.decode().split(" ", 2)
            self.processes.learn(rank, identity, float(made_at))
        return offers

    def _exchange(self, payload: bytes, deadline: Deadline) -> list[bytes]:
        if self._call == 1:
            self._join(deadline)
        store, ranks = self._store, range(self.size)
        # A rank's head key, written last, says how many parts its payload has.
        heads = [f"{self._call}/{rank}" for rank in ranks]
        starts = range(0, len(payload), _STORE_VALUE_BYTES)
        for part, start in enumerate(starts):
            value = payload[start : start + _STORE_VALUE_BYTES]
            store.set(f"{heads[self.rank]}/{part}", value)  # type: ignore[arg-type]
        store.set(heads[self.rank], str(len(starts)))
        deadline.wait(lambda: store.check(heads), lambda: _lacking(store, heads))
        deadline.all_came = True
        counts = map(int, store.multi_get(heads))
        keys = [[f"{head}/{part}" for part in range(n)] for head, n in zip(heads, counts, strict=True)]
        payloads = [b"".join(map(store.get, parts)) for parts in keys]

        # Rank 0 may be the store's server, so it leaves last. A rank that has died is named in the next step.
        read = [f"{head}/read" for head in heads]
        store.set(read[self.rank], "")
        if self.rank == 0:

            def all_read() -> bool:
                gone = set(self.processes.gone())
                return store.check([key for rank, key in enumerate(read) if rank not in gone])

            deadline.wait(all_read, lambda: _lacking(store, read))
            for key in itertools.chain(heads, read, *keys):
                store.delete_key(key)
            for rank in ranks if self._call == 1 else ():
                store.delete_key(f"joined/{rank}")
                self._lobby.delete_key(self._offers[rank])
        return payloads

    def new_store(self) -> Store:
        self._stores += 1
        return PrefixStore(f"own/{self._stores}", self._store)

    def split(self, members: list[int]) -> Channel:
        return StoreChannel(
            PrefixStore(str(members[0]), self.new_store()), members.index(self.rank), len(members)
        )


def _lacking(store: Store, keys: list[str]) -> list[int]:
    return [rank for rank, key in enumerate(keys) if not store.check([key])]
