"""A handle's words: the offsets, each slot's expert, a head, and an origin for each slot that has arrived."""

from typing import NamedTuple

import numpy as np

from ubep.backends._call import Call
from ubep.backends.networked.memory import Host, Words, as_number, as_words
from ubep.scheduler._fast import Ints

_HEAD_WORDS, _ORIGIN_WORDS = 4, 3


def handle_words(offsets: int, slots: int, capacity: int) -> int:
    return 2 * offsets + slots + _HEAD_WORDS + _ORIGIN_WORDS * capacity


class Origins(NamedTuple):
    """By source, token and slot."""

    sources: Words
    tokens: Words  # among all that arrived
    rows: Words


class Handle(NamedTuple):
    ids: Words
    call: int
    valid_rows: int
    origins: Origins

    @classmethod
    def read(cls, host: Host, call: Call, top_k: int) -> "Handle":
        words, slots = host.recall(call.handle, 0)[2 * call.layout.num_offsets :], call.num_tokens * top_k
        count, valid_rows = words[slots + 2 : slots + _HEAD_WORDS].tolist()
        origins = words[slots + _HEAD_WORDS :][: _ORIGIN_WORDS * count].reshape(_ORIGIN_WORDS, count)
        return cls(words[:slots].reshape(-1, top_k), as_number(words[slots:]), valid_rows, Origins(*origins))

    def write(self, host: Host, call: Call, starts: Ints) -> None:
        offsets = np.append(starts, self.valid_rows)[: call.layout.num_offsets].view(np.int32)
        head = np.array([*as_words(self.call), len(self.origins.rows), self.valid_rows])
        parts = [offsets, self.ids.ravel(), head, *self.origins]
        host.keep(call.handle, 0, np.concatenate(parts, dtype=np.int32, casting="unsafe"))
