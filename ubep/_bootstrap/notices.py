"""Short messages between ranks that need no third rank, and no thread at the receiver.

Each rank listens on a socket, and a notice is one connection. It waits in the kernel for a rank that is busy
or stopped, and the socket of a rank that has died refuses it.
"""

import contextlib
import functools
import json
import os
import secrets
import socket
import threading
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ubep._bootstrap import addresses, waiting

_CONNECTING, _TRIES = 1.0, 3  # seconds
_MOST_BYTES, _MOST_UNFINISHED, _THREADS = 8192, 256, 32


class Card(NamedTuple):
    """Where a rank listens, and the word without which it reads no notice. It has no port if it cannot."""

    address: str = ""
    port: int = 0
    secret: str = ""


class Notices:
    """`cards` must be set to every rank's before any other use."""

    def __init__(self, rank: int, is_one_host: bool) -> None:
        self._rank, self.card, self.cards = rank, Card(), list[Card]()
        self._heard, self._lock = list[Any](), threading.Lock()
        self._listener: socket.socket | None = None
        self._unfinished: dict[socket.socket, bytes] = {}
        with contextlib.suppress(OSError):  # a buffer needs no network until it loses a rank
            address = addresses.LOOPBACK if is_one_host else addresses.own()
            if is_one_host or not address.startswith("127."):
                self._listener = addresses.listen(address)
                self._listener.setblocking(False)
                self.card = Card(address, self._listener.getsockname()[1], secrets.token_hex(16))
        self.close = weakref.finalize(self, _close, self._listener, self._unfinished)
        _all.add(self)

    def reach_every_host(self) -> bool:
        """If not, a refusal would be no sign of death."""
        by_address = {card.address: rank for rank, card in enumerate(self.cards)}
        return all(self._send_all(by_address.values(), None).values())

    def tell(self, ranks: Iterable[int], notice: Any = None) -> set[int]:
        """Returns those that refuse. With no notice it only finds those."""
        return {rank for rank, has_arrived in self._send_all(ranks, notice).items() if has_arrived is False}

    def heard(self) -> list[Any]:
        """All so far. It never waits."""
        with self._lock:
            with contextlib.suppress(OSError):  # no more are waiting
                while self._listener is not None:
                    self._read(self._listener.accept()[0])
            for connection in list(self._unfinished):
                self._read(connection)
            return self._heard.copy()

    def _send_all(self, ranks: Iterable[int], notice: Any) -> dict[int, bool | None]:
        others = [rank for rank in ranks if rank != self._rank and self.cards[rank].port]

        def send(first: int) -> dict[int, bool | None]:
            return {rank: _send(self.cards[rank], notice) for rank in others[first::_THREADS]}

        jobs = [waiting.start(functools.partial(send, first)) for first in range(min(len(others), _THREADS))]
        return {rank: outcome for job in jobs for rank, outcome in waiting.wait(job).items()}

    def _read(self, connection: socket.socket) -> None:
        text = self._unfinished.pop(connection, b"")
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            connection.setblocking(False)
            try:
                while len(text) < _MOST_BYTES and (more := connection.recv(_MOST_BYTES)):
                    text += more
            except BlockingIOError:
                if len(self._unfinished) < _MOST_UNFINISHED:
                    self._unfinished[connection] = text
                    return
            secret, notice = json.loads(text)
            if secrets.compare_digest(secret, self.card.secret) and notice is not None:
                self._heard.append(notice)
        connection.close()


def _send(card: Card, notice: Any) -> bool | None:
    """None if that rank's host does not answer."""
    for _ in range(_TRIES if notice else 1):
        try:
            with socket.create_connection(card[:2], _CONNECTING) as connection:
                connection.sendall(json.dumps([card.secret, notice]).encode())
        except ConnectionRefusedError:
            return False
        except OSError:
            continue
        return True
    return None


def _close(listener: socket.socket | None, unfinished: dict[socket.socket, bytes]) -> None:
    for each in filter(None, [listener, *unfinished]):
        each.close()


def _close_all() -> None:
    """A child's copy of the socket would hide its parent's death."""
    for each in _all:
        each.close()


_all: weakref.WeakSet[Notices] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_all)
