#!/usr/bin/env python3
"""Print the figures of docs/placement.md: load, crossings, moves and planning time of `place_experts`."""

import argparse
import functools
import statistics
import timeit
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ubep._cli import ids
from ubep._cli.place.figures import imbalance, judge, rows
from ubep.scheduler import Topology, place_experts
from ubep.scheduler._fast import Ints
from ubep.scheduler._placement import contiguous

Row = list[object]
GRANITE = ids.load("recorded").expert_ids
SPLITS = {
    "Even, odd": (slice(0, None, 2), slice(1, None, 2)),
    "First half, second": (slice(1024), slice(1024, None)),
    "Second half, first": (slice(1024, None), slice(1024)),
}


def place(*arguments: Any, **options: Any) -> Ints:
    return np.asarray(place_experts(*arguments, **options))


def topical(experts: int, tokens: int) -> Ints:
    """Top-8 routing in which each token favours one hidden set of 16 experts."""
    random, topics = np.random.default_rng(0), experts // 16
    favoured = random.permutation(experts) % topics == random.integers(0, topics, (tokens, 1))
    scores = random.normal(0, 0.5, experts) + random.gumbel(size=(tokens, experts)) + 4 * favoured
    return np.argsort(-scores)[:, :8]


def loads() -> Iterator[Row]:
    for ranks, slots in ((8, 4), (8, 5), (16, 3), (32, 2)):
        pairs = [
            [imbalance(table, load) for table in (contiguous(32, ranks), place(load, ranks, slots))]
            for load in (rows(layer, 32) for layer in GRANITE)
        ]
        yield [f"{ranks} x {slots}", *np.mean(pairs, 0)]


def unseen() -> Iterator[Row]:
    for name, (seen, other) in SPLITS.items():
        found = []
        for layer in GRANITE:
            load = rows(layer[seen], 32)
            table = place(load, 8, 4, routing=layer[seen])
            before, after, even = (
                judge(t, layer[other], 8) for t in (contiguous(32, 8), table, place(load, 8, 4))
            )
            reached = before["ranks_per_token"], after["ranks_per_token"]
            found.append([*reached, imbalance(table, load), after["load"], even["load"]])
        mean = np.mean(found, 0)
        yield [name, *mean[:2], f"{1 - mean[1] / mean[0]:.1%}", *mean[2:]]


def crossings() -> Iterator[Row]:
    for name, layers, servers, lanes in (
        ("Granite", GRANITE, 2, 4),
        ("Generated", [topical(256, 8192)], 8, 8),
    ):
        found, ranks = [], servers * lanes
        for layer in layers:
            load = rows(layer[::2], 4 * ranks)
            placed = (
                place(load, ranks, 4, routing=layer[::2], topology=topology)
                for topology in (None, Topology.cluster(servers, lanes))
            )
            tables = [contiguous(len(load), ranks), *placed]
            found.append([judge(table, layer[1::2], lanes)["crossings_per_token"] for table in tables])
        yield [f"{name}, {servers} servers of {lanes}", *np.mean(found, 0)]


def moves() -> Iterator[Row]:
    sample = topical(256, 4096)
    load = rows(sample, 256)
    for name, routing in (("Load", None), ("Load and `routing`", sample)):
        old = place(load, 64, 5, routing=routing)
        for change in (0.02, 0.1):
            new = load * np.random.default_rng(1).uniform(1 - change, 1 + change, 256)
            row: Row = [name, f"{change:.0%}"]
            for previous in (None, old):
                table = place(new, 64, 5, routing=routing, previous=previous)
                copied = sum(len({*now} - {*before, -1}) for now, before in zip(table, old, strict=True))
                row += [copied, imbalance(table, new)]
            yield row


def times() -> Iterator[Row]:
    for experts, ranks, slots in ((32, 8, 4), (256, 64, 5), (2048, 1024, 3)):
        sample, row = topical(experts, 4096), list[object]([f"{experts:,} on {ranks:,} x {slots}"])
        for routing, topology in ((None, None), (sample, None), (sample, Topology.cluster(ranks // 4, 4))):
            call = functools.partial(
                place, rows(sample, experts), ranks, slots, routing=routing, topology=topology
            )
            row.append(statistics.median(timeit.repeat(call, number=1, repeat=3)))
        yield row


def print_table(headings: str, table: Iterable[Row]) -> None:
    print(f"| {headings} |\n|---|{'--:|' * headings.count('|')}")
    for row in table:
        print(f"| {' | '.join(f'{each:.3f}' if isinstance(each, float) else str(each) for each in row)} |")
    print()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_table("Ranks x slots | Contiguous | `place_experts`", loads())
    print_table(
        "Seen, unseen | Contiguous | Placed | Cut | Load, seen | Load, unseen | With no `routing`",
        unseen(),
    )
    print_table("Routing | Contiguous | With `routing` | And `topology`", crossings())
    print_table("Given | Change | Copied | Load | Copied with `previous` | Load", moves())
    print_table("Experts on ranks x slots | Load, s | With `routing`, s | And `topology`, s", times())


if __name__ == "__main__":
    main()
