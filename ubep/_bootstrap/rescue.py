"""How a buffer's ranks agree on who is lost, and meet again without them.

The group's own channel may have gone with a rank, as a store does with rank 0. So each rank listens on a
socket of its own, which no thread serves. A notice is one short connection. It waits in the kernel for a rank
that is busy or stopped, and the socket of a rank that has died refuses it.
"""

import contextlib
import json
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from ubep._bootstrap import addresses, waiting
from ubep._bootstrap.channels import SETUP_TIMEOUT
from ubep._bootstrap.processes import Processes

# Seconds: for ranks that were lost together to show; between two probes; and for one connection.
_SETTLING = _PROBE_PERIOD = 0.5
_CONNECTING = 1.0
_MOST_NOTICE_BYTES = 8192
_FAILED, _VERDICT, _EXCLUDING, _PROBE = "failed", "verdict", "excluding", "probe"


class Card(NamedTuple):
    """Where a rank listens, and the word without which it reads no notice. It has no port if it cannot."""

    address: str = ""
    port: int = 0
    secret: str = ""


class _Notice(NamedTuple):
    kind: str
    sender: int
    epoch: int  # the exclusions so far
    ranks: list[int]
    attempt: int = 0
    store_port: int = 0


class Meeting(NamedTuple):
    members: list[int]
    store: Store


class Rescue:
    """Its ranks are those of the buffer's first group. `cards` must be set before any other use."""

    def __init__(self, rank: int, processes: Processes, is_one_host: bool) -> None:
        self._rank, self._processes, self.cards = rank, processes, list[Card]()
        self._notices, self._lock = list[_Notice](), threading.Lock()
        self._epoch = self._attempt = 0
        self._server: TCPStore | None = None
        self.card, self._listener = Card(), None
        with contextlib.suppress(OSError):  # a buffer on one host needs no network until it loses a rank
            address = addresses.LOOPBACK if is_one_host else addresses.own()
            self._listener = listener = addresses.listen(address)
            listener.setblocking(False)
            weakref.finalize(self, listener.close)
            self.card = Card(address, listener.getsockname()[1], secrets.token_hex(16))

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def is_excluded(self) -> bool:
        return any(self._rank in each.ranks for each in self._heard(_EXCLUDING))

    def verdict(self, members: Collection[int], suspects: list[int]) -> list[int]:
        """The ranks at fault, as every survivor will find them. A rank that says it has failed is alive."""
        end, lost = time.monotonic() + _SETTLING, set[int]()
        if not self._heard(_VERDICT):
            lost = self._tell(members, _FAILED, suspects)
        while not (verdicts := self._heard(_VERDICT)):
            failed = {each.sender: each.ranks for each in self._heard(_FAILED)} | {self._rank: suspects}
            lost |= {*self._processes.dead(), *self._processes.stopped()}
            if (unheard := set(members) - lost - set(failed)) and time.monotonic() < end:
                time.sleep(0.01)
                continue
            lost = lost.union(self._tell(unheard, _PROBE), *failed.values()).intersection(members)
            self._tell(members, _VERDICT, ranks := sorted(lost - set(failed)) or suspects)
            return ranks
        return verdicts[0].ranks

    def meet(self, members: Collection[int], excluded: set[int], timeout: float) -> Meeting | None:
        """Of the ranks that stay, or None if this one is excluded. `excluded` gains all that the others name.

        So it does those that die meanwhile, or stay away for too long. A meeting may be tried again.
        """
        self._attempt += 1
        began, probed_at, told = time.monotonic(), time.monotonic(), None
        while not self.is_excluded():
            latest = {each.sender: each for each in self._heard(_EXCLUDING) if each.sender not in excluded}
            self._attempt = max([self._attempt, *(each.attempt for each in latest.values())])
            excluded.update(self._processes.dead(), *(each.ranks for each in latest.values()))
            excluded.intersection_update(members)
            staying, state = (
                [each for each in members if each not in excluded],
                (sorted(excluded), self._attempt),
            )
            if state != told:
                port = self._serve() if staying[0] == self._rank else 0
                excluded |= self._tell(members, _EXCLUDING, *(told := state), port)
                continue
            agree = {self._rank, *(rank for rank, each in latest.items() if each[3:5] == state)}
            if not (missing := set(staying) - agree):
                port = self._serve() if staying[0] == self._rank else latest[staying[0]].store_port
                if (store := self._connect(staying, port)) is not None:
                    return Meeting(staying, store)
            elif (now := time.monotonic()) - probed_at > _PROBE_PERIOD:
                probed_at, stopped = now, missing.intersection(self._processes.stopped())
                excluded |= self._tell(missing, _PROBE) | (stopped if now - began > timeout else set())
                excluded |= missing if now - began > max(2 * timeout, SETUP_TIMEOUT / 5) else set()
            time.sleep(0.005)
        return None

    def lost_since(self, members: Collection[int]) -> list[int]:
        """Those of a meeting that have died or been named since, which may be on any host."""
        named = (each.ranks for each in self._heard(_EXCLUDING) if each.sender in members)
        return sorted(self._tell(members, _PROBE).union(*named).intersection(members))

    def end_epoch(self) -> None:
        self._epoch, self._attempt = self._epoch + 1, 0

    def _serve(self) -> int:
        if self._server is None:
            listener = addresses.listen(self.card.address)
            self._server = TCPStore(
                self.card.address, listener.getsockname()[1], is_master=True, wait_for_workers=False,
                timeout=timedelta(seconds=SETUP_TIMEOUT), master_listen_fd=listener.detach(),
            )  # fmt: skip
        return self._server.port

    def _connect(self, members: list[int], port: int) -> Store | None:
        """None if its server is lost first."""
        card, limit = self.cards[members[0]], timedelta(seconds=SETUP_TIMEOUT)

        def connect() -> Store:
            store = TCPStore(card.address, port, timeout=timedelta(seconds=10 * _CONNECTING))
            store.set_timeout(limit)
            return store

        def watch(_: float) -> None:
            if self.lost_since(members[:1]):
                raise RuntimeError

        try:
            is_server = members[0] == self._rank and self._server is not None
            store = self._server if is_server else waiting.wait(waiting.start(connect), watch)
        except RuntimeError:
            self._attempt += 1
            return None
        assert store is not None
        return PrefixStore(f"{card.secret}/{self._epoch}/{self._attempt}/{hash(tuple(members))}", store)

    def _tell(self, ranks: Iterable[int], kind: str, named: Iterable[int] = (), *rest: int) -> set[int]:
        """Returns those that refuse."""
        notice = _Notice(kind, self._rank, self._epoch, list(named), *rest)

        def refuses(rank: int) -> bool:
            card = self.cards[rank]
            try:
                with socket.create_connection(card[:2], _CONNECTING) as connection:
                    connection.sendall(json.dumps([card.secret, *notice]).encode())
            except OSError as error:
                return isinstance(error, ConnectionRefusedError)
            return False

        others = [rank for rank in ranks if rank != self._rank and self.cards[rank].port]
        with ThreadPoolExecutor(32, "ubep-wait") as pool:
            return {rank for rank, is_gone in zip(others, pool.map(refuses, others), strict=True) if is_gone}

    def _heard(self, kind: str) -> list[_Notice]:
        with self._lock, contextlib.suppress(OSError):  # no more are waiting
            while self._listener is not None:
                self._read(self._listener.accept()[0])
        return [each for each in self._notices if (each.kind, each.epoch) == (kind, self._epoch)]

    def _read(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            connection.settimeout(_CONNECTING / 4)
            with connection.makefile("rb") as file:
                secret, *fields = json.loads(file.read(_MOST_NOTICE_BYTES))
            if secrets.compare_digest(secret, self.card.secret) and fields[0] != _PROBE:
                self._notices.append(_Notice(*fields))
