"""`place_experts`: even the load, then bring together the experts that fire together."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from ubep.scheduler import _place_checks as checks
from ubep.scheduler._affinity import Groups, Problem, annealed
from ubep.scheduler._balance import balanced, evened, peak, refilled
from ubep.scheduler._fast import Ints
from ubep.scheduler._spread import distinct, fabric_of_ranks
from ubep.scheduler._topology import Topology, check_topology, num_ranks

_MEAN = 2**20  # a rank's load, once scaled
_EVEN = _MEAN + _MEAN // 2000
_CAP = _MEAN * 109 // 100  # up to which a rank is loaded for the sake of fewer crossings
_MOST_TOKENS = 4096


def place_experts(
    load: Any,
    ranks: int,
    slots: int,
    *,
    routing: Any = None,
    topology: Topology | None = None,
    previous: Any = None,
) -> torch.Tensor:
    """An int64 `[ranks, slots]` table of expert ids that evens `load`, the rows of each expert.

    -1 is an empty slot. Spare slots hold replicas, which are taken to share their expert's load evenly.
    `routing`, a `[tokens, top_k]` sample of expert ids, trades some evenness for fewer ranks per token, and
    with `topology` for fewer fabrics first. `previous` is the table in use, from which few experts move.
    The same arguments give the same table on every machine.
    """
    rows = checks.check_load(load)
    ranks, slots = checks.check_sizes(len(rows), ranks, slots)
    if isinstance(topology, Topology) and num_ranks(topology) != ranks:
        raise ValueError(f"topology has {num_ranks(topology)} ranks, but ranks={ranks}; make them equal")
    check_topology(topology, ranks)
    sample = _sample(checks.check_routing(np.empty((0, 0)) if routing is None else routing, len(rows)))
    old = None if previous is None else checks.check_previous(previous, len(rows), ranks)

    scaled = _scaled(rows, ranks)
    table = balanced(scaled, ranks, slots, _EVEN)
    # The slack with `previous` lets a table stand while the load drifts.
    cap = peak(table, scaled) + (0 if old is None else _MEAN // 50)
    if len(sample):
        cap = max(cap, _CAP + (0 if old is None else _MEAN // 128))
    if old is not None:
        table = refilled(old, scaled, slots, cap)
    problem = Problem(scaled, sample, cap, old)
    for groups in _levels(ranks, topology) if len(sample) else []:
        table = annealed(table, problem, groups)
    table = evened(table, scaled, cap)
    return torch.from_numpy(table if old is None else _in_old_slots(table, old))


def _scaled(load: np.ndarray, ranks: int) -> Ints:
    """Each step rounds once, as IEEE 754 defines it. No load at all counts as an even one."""
    load = load / load.max() if load.any() else np.ones(len(load))
    return np.rint(load * (ranks * _MEAN / math.fsum(load))).astype(np.int64)


def _sample(routing: Ints) -> Ints:
    """Tokens with two experts or more, drawn from all over, since a stride could follow a pattern."""
    ids = distinct(routing)
    ids = ids[(ids >= 0).sum(1) > 1]
    return np.random.RandomState(0).permutation(ids)[:_MOST_TOKENS]


def _levels(ranks: int, topology: Topology | None) -> list[Groups]:
    """Fabrics, then the ranks inside each. A token crosses to a fabric unless it starts there."""
    fabric = fabric_of_ranks(topology) if topology else np.zeros(ranks, np.int64)
    outsiders = ranks - np.bincount(fabric)[fabric]
    between = Groups(fabric.tolist(), outsiders.tolist(), [0] * ranks, tries_per_slot=25)
    inside = Groups(list(range(ranks)), [1] * ranks, fabric.tolist(), tries_per_slot=8)
    return [between] * bool(outsiders.any()) + [inside] * bool(outsiders.min() < ranks - 1)


def _in_old_slots(table: Ints, old: Ints) -> Ints:
    """An expert that stays on its rank keeps its slot, so that its weights are not copied."""
    rows = table.tolist()
    for row, before in zip(rows, old[:, : table.shape[1]].tolist(), strict=True):
        for slot, expert in enumerate(before):
            if expert >= 0 and expert in row:
                now = row.index(expert)
                row[now], row[slot] = row[slot], expert
    return np.array(rows, np.int64)
