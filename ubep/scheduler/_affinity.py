"""Annealing over swaps, which brings together the experts that fire together.

A *group* is a rank or a fabric, and costs its weight for each token that has a slot in it. A set of tokens
is a Python integer with a bit for each, so that a swap's exact cost takes a few operations.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ubep.scheduler._balance import peak, shares
from ubep.scheduler._fast import Ints
from ubep.scheduler._spread import slots_taken

# What it costs to copy an expert's weights, in the tokens of an average slot.
_MOVE_COST = Fraction(1, 10)
_LEAST_TRIES, _MOST_TRIES = 800, 50_000  # in a round
_SLOTS_COOLED, _MOST_COOLINGS = 512, 16
_FINE = 2**24  # steps to a token, so that a price for each unit of load is a whole number


class Problem(NamedTuple):
    load: Ints
    routing: Ints  # [tokens, top_k]
    cap: int  # of a rank's load
    previous: Ints | None


class Groups(NamedTuple):
    """The lists are by rank."""

    group: list[int]
    weight: list[int]
    zone: list[int]  # which no expert leaves
    tries_per_slot: int


class _Round(NamedTuple):
    """Both count the tokens of an average slot."""

    temperature: Fraction
    price: Fraction  # of an average slot's load over the cap


# Overload grows dearer as the search cools: the experts pass through uneven tables, and end under the cap.
_STRICT = [_Round(Fraction(0), Fraction(10**9))] * 2
_COOLING = [_Round(Fraction(20 - step, 200), Fraction(13, 11) ** step) for step in range(16)] + _STRICT
_COLD = [each._replace(temperature=Fraction(0)) for each in _COOLING]


def annealed(start: Ints, problem: Problem, groups: Groups) -> Ints:
    """The cheapest table found under the cap, or else the least over it."""
    search = _Search(start, problem, groups)
    found = [(search.cost(), start)]
    tries = min(max(_LEAST_TRIES, groups.tries_per_slot * start.size), start.size**2, _MOST_TRIES)
    # A small table does better cooled often than slowly.
    coolings = [_COOLING] * min(_MOST_COOLINGS, max(1, _SLOTS_COOLED // start.size))
    for rounds in [_STRICT if problem.previous is None else _COLD, *coolings]:
        for each in rounds:
            search.run(each, tries)
        found.append((search.cost(), search.table()))
    return min(found, key=lambda each: (max(problem.cap, peak(each[1], problem.load)), each[0]))[1]


class _Reach:
    """How many of a group's slots each token has, as one set of tokens for each binary digit."""

    def __init__(self) -> None:
        self._digits = [0]
        self.some = self.once = self.size = 0

    def change(self, leaving: int, coming: int) -> None:
        for at, digit in enumerate(self._digits):
            less = digit ^ leaving
            self._digits[at], leaving, coming = less ^ coming, leaving & less, coming & less
        if coming:
            self._digits.append(coming)
        several = 0
        for digit in self._digits[1:]:
            several |= digit
        self.some = several | self._digits[0]
        self.once, self.size = self.some ^ several, self.some.bit_count()

    def growth(self, leaving: int, coming: int) -> int:
        return ((self.some ^ (self.once & leaving)) | coming).bit_count() - self.size


class _Search:
    """A replica is numbered by the slot that it starts in. An empty slot is a replica with no tokens."""

    def __init__(self, start: Ints, problem: Problem, groups: Groups) -> None:
        self._start, self._cap, self._groups = start, problem.cap, groups
        self._taken = slots_taken(start, problem.routing)
        self._slot_cost = Fraction(int((self._taken >= 0).sum()) * max(groups.weight) * _FINE, start.size)
        share = shares(start, problem.load)
        self._share: list[int] = share.ravel().tolist()
        self._totals: list[int] = share.sum(1).tolist()
        self._expert, self._holds = start.ravel().tolist(), [set(row) - {-1} for row in start.tolist()]
        self._held = [] if problem.previous is None else [{*row, -1} for row in problem.previous.tolist()]
        self._rank = [slot // start.shape[1] for slot in range(start.size)]
        self._members = [list(range(at, at + start.shape[1])) for at in range(0, start.size, start.shape[1])]
        self._tokens = [0] * (start.size + 1)
        for token, row in enumerate(self._taken.tolist()):
            for replica in row:
                self._tokens[replica] |= 1 << token
        reaches = {group: _Reach() for group in groups.group}
        self._reach = [reaches[group] for group in groups.group]
        for replica, rank in enumerate(self._rank):
            self._reach[rank].change(0, self._tokens[replica])
        # numpy promises that this generator's stream never changes.
        self._random = np.random.RandomState(0)

    def table(self) -> Ints:
        return self._start.take(self._members)

    def cost(self) -> Fraction:
        weights = dict(zip(self._reach, self._groups.weight, strict=True))
        moves = sum(
            self._expert[each] not in held
            for row, held in zip(self._members, self._held, strict=False)
            for each in row
        )
        tokens = sum(reach.size * weight for reach, weight in weights.items())
        return _FINE * tokens + moves * _MOVE_COST * self._slot_cost

    def run(self, settings: _Round, tries: int) -> None:
        rank, members, zone = self._rank, self._members, self._groups.zone
        expert, holds = self._expert, self._holds
        temperature, move = (int(each * self._slot_cost) for each in (settings.temperature, _MOVE_COST))
        price = int(settings.price * self._slot_cost * len(rank) / sum(self._totals))
        for a, host, slot, luck in self._proposals(tries):
            here, there = rank[a], rank[host]
            b = members[there][slot]
            if zone[here] != zone[there] or expert[a] in holds[there] or expert[b] in holds[here]:
                continue
            cost = _FINE * self._tokens_added(a, b, here, there) + price * self._overload(a, b, here, there)
            if self._held:
                cost += move * (self._moves(a, here, there) + self._moves(b, there, here))
            if cost < temperature * luck:
                self._swap(a, b, here, there)

    def _proposals(self, count: int) -> Iterator[tuple[int, int, int, int]]:
        """A replica, one whose rank it might join, the slot there, and a run of a coin's heads."""
        (tokens, top_k), (ranks, slots) = self._taken.shape, self._start.shape
        bounds = [tokens, top_k, top_k, ranks * slots, ranks * slots, slots, 2**20, 2]
        draws = [self._random.randint(0, bound, count, np.int64) for bound in bounds]
        token, slot, coins, guided = draws[0], *draws[5:]
        # Among many ranks, few swaps that are chosen blindly join two experts of one token.
        pair = self._taken[token, draws[1:3]]
        mover, host = np.where(guided & (pair >= 0).all(0) & (pair[0] != pair[1]), pair, draws[3:5])
        return zip(*(each.tolist() for each in (mover, host, slot, 20 - np.frexp(coins)[1])), strict=True)

    def _tokens_added(self, a: int, b: int, here: int, there: int) -> int:
        ours, theirs, weight = self._reach[here], self._reach[there], self._groups.weight
        if ours is theirs:
            return 0
        going, coming = self._tokens[a], self._tokens[b]
        return weight[here] * ours.growth(going, coming) + weight[there] * theirs.growth(coming, going)

    def _overload(self, a: int, b: int, here: int, there: int) -> int:
        moved = self._share[a] - self._share[b]
        ours, theirs = self._totals[here] - self._cap, self._totals[there] - self._cap
        # max(x, 0) is (abs(x) + x) / 2, and quicker so.
        return (abs(ours - moved) + abs(theirs + moved) - abs(ours) - abs(theirs)) // 2

    def _moves(self, replica: int, source: int, destination: int) -> int:
        expert = self._expert[replica]
        return (expert in self._held[source]) - (expert in self._held[destination])

    def _swap(self, a: int, b: int, here: int, there: int) -> None:
        for going, coming, rank in ((a, b, here), (b, a, there)):
            self._members[rank][self._members[rank].index(going)] = coming
            self._rank[coming] = rank
            self._totals[rank] += self._share[coming] - self._share[going]
            self._holds[rank].discard(self._expert[going])
            if self._expert[coming] >= 0:
                self._holds[rank].add(self._expert[coming])
            if self._reach[here] is not self._reach[there]:
                self._reach[rank].change(self._tokens[going], self._tokens[coming])
