"""The mapper's plans: the order of a rank's destinations, and its segments."""

import itertools
from typing import NamedTuple

from ubep.scheduler._topology import Topology, hop, num_ranks

MAPPERS = ("segments", "transposed", "natural")


class Mapping(NamedTuple):
    """The kernel cuts the rows of each segment of the order into one slice per sender."""

    rank_of_key: tuple[int, ...]  # the rank itself comes last, outside every segment
    segment_ends: tuple[int, ...]


def map_destinations(mapper: str, topology: Topology, rank: int, senders: int) -> Mapping:
    size = num_ranks(topology)
    # Each rank starts with the next one, so that they do not all write to the same peer at once.
    peers = [(rank + step) % size for step in range(1, size)]
    if mapper == "natural":
        return Mapping((*peers, rank), (len(peers),))
    # The longest round trips start first.
    peers.sort(key=lambda peer: -hop(topology, rank, peer))
    if mapper == "transposed":
        columns = (peers[sender::senders] for sender in range(senders))
        return Mapping((*itertools.chain(*columns), rank), (len(peers),))
    classes = itertools.groupby(peers, key=lambda peer: hop(topology, rank, peer))
    ends = tuple(itertools.accumulate(len(list(members)) for _, members in classes))
    return Mapping((*peers, rank), ends or (0,))
