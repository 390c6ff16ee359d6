"""The one round of messages with which a call starts, over Gloo: a header from every rank, and a body.

A receive takes any message that fits, so each is posted a call ahead, and a message costs no request and no
thread. Gloo's own wait heeds no deadline but a fatal one, so the owner first watches the message's two ends.
"""

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ubep._alltoall.network import threaded
from ubep._bootstrap import waiting
from ubep.scheduler._fast import Ints

Bytes = NDArray[np.uint8]

_TAG = 3
_WORD = 8
_LENGTH_BITS = 32  # of a stamp, below the message's number
_SPIN = 1e-3  # seconds; a sleep takes as long as a small message
_PADDING = np.zeros(_WORD, np.uint8)
_yield = getattr(os, "sched_yield", lambda: None)


def most_enclosed(ranks: int) -> int:
    """The bytes of rows for one rank that are worth two more copies, to save a second round."""
    return min(1 << 20, (4 << 20) // ranks)


class Mailbox:
    """A message is a stamp, the header, the body in whole words, and the stamp again."""

    def __init__(self, gloo: Any, header_words: int, body_bytes: int) -> None:
        self._gloo, self._rank, self._header_words = gloo, gloo.rank(), header_words
        size = gloo.size()
        self._others = [*range(self._rank + 1, size), *range(self._rank)]
        # Two halves take turns, so one can be posted while the caller reads the other.
        self._inbox = np.zeros((2, size, header_words + 2 - (-body_bytes // _WORD)), np.int64)
        self._tensors = [list(torch.from_numpy(half)) for half in self._inbox]
        self._number = 0
        self.late: list[int] = []
        self.waited = [0.0] * size  # the seconds so far, for each rank's message
        # A message whose work was dropped would block its connection.
        self._sends: list[Any] = []
        self._receives = self._post(1)
        threaded.add(self)

    def swap(
        self, header: Sequence[int] | Ints, bodies: Sequence[Sequence[Bytes]], watch: waiting.Watch
    ) -> tuple[Ints, list[Bytes]]:
        """Every rank's header, and its body for this one, until the next swap.

        `bodies` has the pieces of each rank's, or is empty. They may come back longer, and its own empty.
        """
        self._number = number = self._number % (2**31 - 2) + 1
        inbox, words = self._inbox[number % 2], self._header_words
        own = inbox[self._rank]
        own[1 : 1 + words] = header
        head, stamp = own[: 1 + words].view(np.uint8), own[:1].view(np.uint8)
        self.late = self._others
        earlier = len(self._sends)
        for peer in self._others:
            body = bodies[peer] if bodies else ()
            size = sum(map(len, body))
            own[0] = number << _LENGTH_BITS | words + 2 - (-size // _WORD)
            message = np.concatenate([head, *body, _PADDING[: -size % _WORD], stamp])
            self._sends.append(self._gloo.send([torch.from_numpy(message)], peer, _TAG))
        self._receives += (later := self._post(number + 1))
        self._await(inbox, watch)
        # A peer that has sent this message has received the last.
        for work in self._receives[: len(later)] + self._sends[:earlier]:
            work.wait()
        self._receives, self._sends = later, self._sends[earlier:]
        own[0] = 0
        ends = (inbox[:, 0] % (1 << _LENGTH_BITS)).tolist()
        received = [
            row[1 + words : max(end - 1, 0)].view(np.uint8) for row, end in zip(inbox, ends, strict=True)
        ]
        return inbox[:, 1 : 1 + words], received

    def _post(self, number: int) -> list[Any]:
        return [self._gloo.recv([self._tensors[number % 2][peer]], peer, _TAG) for peer in self._others]

    def _await(self, inbox: Ints, watch: waiting.Watch) -> None:
        def is_late(peer: int) -> bool:
            number, length = divmod(stamp := inbox.item(peer, 0), 1 << _LENGTH_BITS)
            return number != self._number or length > inbox.shape[1] or inbox.item(peer, length - 1) != stamp

        def have_come() -> bool:
            if len(late := list(filter(is_late, self.late))) < len(self.late):
                waited = time.monotonic() - began
                for peer in set(self.late).difference(late):
                    self.waited[peer] += waited
            self.late = late
            return not late

        end = (began := time.monotonic()) + _SPIN
        while not have_come():
            if time.monotonic() > end:
                return waiting.poll(have_come, lambda waited: watch(waited + _SPIN))
            _yield()
        return None
