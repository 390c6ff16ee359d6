"""Tables that even the ranks' load. Loads are integers and sorts are stable, so no machine differs."""

import heapq

import numpy as np

from ubep.scheduler._fast import Ints
from ubep.scheduler._spread import distinct, replicas

_MOST_SWEEPS = 32
_MOST_PAIRS = 2**16  # that one search for a swap looks at


def shares(table: Ints, load: Ints) -> Ints:
    """Each slot's load."""
    each: Ints = np.append(load // replicas(table, len(load)).clip(1), 0)[table]
    return each


def peak(table: Ints, load: Ints) -> int:
    return int(shares(table, load).sum(1).max())


def balanced(load: Ints, ranks: int, slots: int, goal: int) -> Ints:
    return evened(_filled(np.full((ranks, slots), -1), load, _best_counts(load, ranks, slots)), load, goal)


def refilled(old: Ints, load: Ints, slots: int, goal: int) -> Ints:
    """`old` with every expert. Its replicas stay if swaps alone can bring it to `goal`."""
    kept = -np.sort(-distinct(np.pad(old, ((0, 0), (0, slots)), constant_values=-1)))[:, :slots]
    tables = []
    for counts in (replicas(kept, len(load)).clip(1), _best_counts(load, len(old), slots)):
        if counts.sum() <= kept.size:
            tables.append(_filled(kept, load, counts))
    return min(tables, key=lambda table: max(goal, peak(evened(table, load, goal), load)))


def _best_counts(load: Ints, ranks: int, slots: int) -> Ints:
    """Each spare slot goes to the expert whose replicas are busiest."""
    rows, counts = load.tolist(), [1] * len(load)
    busiest = sorted((-each, expert) for expert, each in enumerate(rows))
    for _ in range(ranks * min(slots, len(load)) - len(load)):
        _, expert = heapq.heappop(busiest)
        counts[expert] += 1
        if counts[expert] < ranks:
            heapq.heappush(busiest, (-(rows[expert] // counts[expert]), expert))
    return np.array(counts, np.int64)


def _filled(start: Ints, load: Ints, counts: Ints) -> Ints:
    """`start` with that many replicas of each expert, or fewer where only its own ranks have room."""
    table, share = start.copy(), np.append(load // counts, 0)
    lacking = counts - replicas(table, len(load))
    totals = share[table].sum(1)
    for expert in np.flatnonzero(lacking < 0):
        ranks, slots = np.nonzero(table == expert)
        busiest = np.argsort(-totals[ranks], kind="stable")[: -lacking[expert]]
        table[ranks[busiest], slots[busiest]] = -1
        totals[ranks[busiest]] -= share[expert]
    room = (table < 0).sum(1)
    for expert in sorted(np.flatnonzero(lacking > 0), key=lambda each: -share[each]):
        free = np.flatnonzero((room > 0) & (table != expert).all(1))
        ranks = free[np.argsort(totals[free], kind="stable")[: lacking[expert]]]
        table[ranks, (table[ranks] < 0).argmax(1)] = expert
        totals[ranks] += share[expert]
        room[ranks] -= 1
    return table


def evened(start: Ints, load: Ints, goal: int) -> Ints:
    """Swap experts until no rank's load is over `goal`, or no swap helps."""
    table, share = start.copy(), shares(start, load)
    totals = share.sum(1)
    # The last column stands for the empty slots, of which a rank may have many.
    holds = np.zeros((len(table), len(load) + 1), bool)
    holds[np.arange(len(table))[:, None], table] = table >= 0
    for _ in range(_MOST_SWEEPS):
        before = totals.copy()
        for rank in np.argsort(-totals, kind="stable"):
            if totals[rank] > goal and (swap := _best_swap(table, share, totals, holds, rank)):
                pair, slots = [rank, swap[1]], [swap[0], swap[2]]
                holds[pair, table[pair, slots]] = False
                for each in (table, share):
                    each[pair, slots] = each[pair, slots][::-1]
                holds[pair, table[pair, slots]] = table[pair, slots] >= 0
                totals[pair] = share[pair].sum(1)
        if (totals == before).all():
            break
    return table


def _best_swap(table: Ints, share: Ints, totals: Ints, holds: np.ndarray, rank: int) -> tuple[int, ...]:
    """The rank's slot, and another rank and its slot, that most lower the sum of the loads' squares."""
    lightest = np.argsort(totals, kind="stable")[: max(1, _MOST_PAIRS // table.shape[1] ** 2)]
    lightest = lightest[totals[lightest] < totals[rank]]
    moved = share[rank, :, None, None] - share[lightest]
    gain = moved * ((totals[rank] - totals[lightest])[:, None] - moved)
    gain *= ~(holds[lightest[:, None], table[rank]].T[..., None] | holds[rank, table[lightest]])
    if gain.max(initial=0) <= 0:
        return ()
    slot, other, other_slot = np.unravel_index(gain.argmax(), gain.shape)
    return int(slot), int(lightest[other]), int(other_slot)
