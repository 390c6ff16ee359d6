"""Over which ranks and fabrics a placement spreads the tokens."""

import numpy as np

from ubep.scheduler._fast import Ints
from ubep.scheduler._topology import Topology, fabrics, num_ranks


def home_ranks(experts: int, ranks: int) -> Ints:
    """Each expert's rank, in order and evenly. With fewer experts than ranks, the idle ranks lie between."""
    if experts < ranks:
        return np.arange(experts) * ranks // experts
    return np.arange(ranks).repeat(experts // ranks + (np.arange(ranks) < experts % ranks))


def distinct(places: Ints) -> Ints:
    """Each token's places once, with -1 for the repeats."""
    places = np.sort(places)
    places[..., 1:][places[..., 1:] == places[..., :-1]] = -1
    return places


def replicas(table: Ints, experts: int) -> Ints:
    return np.bincount(table[table >= 0], minlength=experts)


def slots_taken(table: Ints, expert_ids: Ints) -> Ints:
    """The place in the flat table that serves each id, or -1. An expert's replicas take turns."""
    held, ids = table.ravel(), expert_ids.ravel()
    # In the tokens' order, two experts that always fire together would take their turns in step.
    order = np.random.RandomState(0).permutation(len(ids))
    by_expert, order = np.argsort(held, kind="stable"), order[np.argsort(ids[order], kind="stable")]
    named = order[ids[order] >= 0]
    turn = np.arange(len(named)) - np.searchsorted(ids[named], ids[named])
    first, end = (np.searchsorted(held[by_expert], ids[named], side) for side in ("left", "right"))
    taken = np.full(len(ids), -1)
    taken[named] = by_expert[first + turn % (end - first)]
    return taken.reshape(expert_ids.shape)


def fabric_of_ranks(topology: Topology) -> Ints:
    fabric = np.empty(num_ranks(topology), np.int64)
    for number, members in enumerate(fabrics(topology)):
        fabric[members] = number
    return fabric
