"""One rank's plan for a buffer: plain data, which reads no tensor and which every back end obeys."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ubep.scheduler._devices import Profile
from ubep.scheduler._fast import Ints
from ubep.scheduler._mapper import map_destinations
from ubep.scheduler._placement import most_choice_words
from ubep.scheduler._roles import Load, Roles, split_roles
from ubep.scheduler._topology import Topology, num_ranks

PROTOCOLS = ("tff", "dc", "sp", "bsp")


@dataclass(frozen=True)
class Shapes:
    num_experts: int
    hidden: int
    top_k: int
    max_tokens: int
    dtype: torch.dtype
    first_expert: tuple[int, ...] | None = None  # None gives every rank as many experts
    # With a table, `num_experts` counts its slots, and this the model's experts.
    num_ids: int | None = None

    def placement(self, ranks: int) -> tuple[int, ...]:
        """Each rank's first expert, and then the number of experts."""
        return self.first_expert or tuple(range(0, self.num_experts + 1, self.num_experts // ranks))

    def most_local_experts(self, ranks: int) -> int:
        return max(end - begin for begin, end in itertools.pairwise(self.placement(ranks)))

    def usual_capacity(self, ranks: int, tokens: int) -> int:
        """The rows that hold any routing of so many tokens a rank, unless ids repeat."""
        return ranks * tokens * min(self.top_k, self.most_local_experts(ranks))


class Bands(NamedTuple):
    """Of a fabric whose ranks are relays; ubep/scheduler/_relays.py explains them."""

    number: int
    most_tokens: int  # that one relay has of each


@dataclass(frozen=True)
class Choices:
    protocol: str
    mapper: str
    workers: int
    timeout: float
    roles: Roles | None = None  # None takes the cost model's
    lendable_bytes: int = 0
    bands: Bands | None = None


@dataclass(frozen=True)
class Plan:
    """common/abi.h says what each field means."""

    rank: int
    shapes: Shapes
    protocol: str
    line_bytes: int
    flag_bytes: int
    block_bytes: int
    atomic_blocks: bool
    unmaps_dead_peers: bool
    lent_rows: int
    header_parts: int
    band_tokens: int
    choice_words: int
    num_workers: int
    roles: Roles
    num_reducers: int
    first_expert: tuple[int, ...]
    rank_of_key: tuple[int, ...]
    by_token: bool
    segment_ends: tuple[int, ...]
    timeout: float
    last_call: int = 0

    @property
    def num_ranks(self) -> int:
        return len(self.rank_of_key)

    @property
    def rank_of_expert(self) -> Ints:
        return np.arange(self.num_ranks).repeat(np.diff(self.first_expert))

    @property
    def num_ids(self) -> int:
        return self.shapes.num_ids or self.shapes.num_experts

    @property
    def num_local_experts(self) -> int:
        return self.first_expert[self.rank + 1] - self.first_expert[self.rank]


def protocols_to_try(asked: str, profile: Profile) -> tuple[str, ...]:
    """`auto` falls back to `bsp`, the only protocol that is safe on a link that tears blocks."""
    return (profile.protocol, "bsp") if asked == "auto" else (asked,)


def _header_parts(ranks: int, shapes: Shapes, profile: Profile) -> int:
    """A power of two. Each takes a few tokens, and adds a count for each expert to a reorderer's sums."""
    most = min(profile.listers // ranks, 4, shapes.max_tokens // 4, 2048 // shapes.num_experts)
    return 1 << max(most, 1).bit_length() - 1


def make_plan(rank: int, topology: Topology, shapes: Shapes, profile: Profile, choices: Choices) -> Plan:
    size, workers = num_ranks(topology), choices.workers
    row_bytes = shapes.hidden * shapes.dtype.itemsize
    # Enough for the padded layout, and for the packed one with gaps.
    most_rows = size * shapes.max_tokens * (shapes.most_local_experts(size) + shapes.top_k)
    mapper = profile.mapper if choices.mapper == "auto" else choices.mapper
    parts, band_tokens = choices.bands or (_header_parts(size, shapes, profile), 0)
    if choices.protocol == "bsp":
        block_bytes, roles = 0, Roles(num_metadata=workers, first_sender=0, num_reorderers=workers)
    else:
        slots = shapes.max_tokens * shapes.top_k
        load = Load(size, shapes.num_experts, slots, row_bytes, parts, by_token=mapper == "by_token")
        block_bytes, roles = profile.atomic_bytes, split_roles(workers, load, profile.costs)
    roles = choices.roles or roles
    overlaps = size > 1 and choices.protocol != "bsp"
    mapping = map_destinations(mapper, topology, rank, workers - roles.first_sender)
    return Plan(
        rank=rank,
        shapes=shapes,
        protocol=choices.protocol,
        line_bytes=profile.line_bytes,
        flag_bytes=profile.flag_bytes,
        block_bytes=block_bytes,
        atomic_blocks=block_bytes > 0,
        unmaps_dead_peers=profile.unmaps_dead_peers,
        lent_rows=min(most_rows, choices.lendable_bytes // row_bytes) if size > 1 else 0,
        header_parts=parts,
        band_tokens=band_tokens,
        choice_words=0
        if choices.bands
        else most_choice_words(shapes.num_ids or shapes.num_experts, shapes.num_ids and shapes.num_experts),
        num_workers=workers,
        roles=roles,
        num_reducers=math.ceil(workers * profile.reducing) if overlaps else workers,
        first_expert=shapes.placement(size),
        rank_of_key=mapping.rank_of_key,
        by_token=mapper == "by_token",
        segment_ends=mapping.segment_ends,
        timeout=choices.timeout,
    )
