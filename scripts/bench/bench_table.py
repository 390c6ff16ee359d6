#!/usr/bin/env python3
"""What a table of replicas costs a round trip: measured on the CPU under `mpirun -n 2`, or else modelled.

The table is the default placement, so both sides move the same rows.
"""

import dataclasses
import os
import statistics
import time

import torch

import ubep
from ubep._cli.simulate.round_trip import Variant, time_round_trip
from ubep._cli.simulate.workload import Case, Workload
from ubep.scheduler._plan import Shapes

TOP_K, SECONDS = 8, 6.0


def measure(group: ubep.Group, tokens: int, hidden: int, experts: int) -> list[float]:
    """Median microseconds of the slowest rank. Buffers' memory differs in speed, so each side has several."""
    x, weights = torch.randn(tokens, hidden).bfloat16(), torch.rand(tokens, TOP_K)
    ids, table = torch.rand(tokens, experts).topk(TOP_K).indices, torch.arange(experts).view(group.size, -1)
    buffers = [
        ubep.Buffer(group, experts, hidden, TOP_K, tokens, placement=each) for each in [None, table] * 3
    ]
    seconds: list[list[float]] = [[], []]
    end = time.monotonic() + SECONDS
    while all(group.all_gather(time.monotonic() < end)):
        for index, ep in enumerate(buffers):
            turn = []
            for _ in range(4 + 2048 // tokens):
                start = time.perf_counter()
                got = ep.dispatch(x, ids)
                ep.combine(got.x, got.handle, weights)
                turn.append(time.perf_counter() - start)
            seconds[index % 2] += turn[2:]
    return [1e6 * max(group.all_gather(statistics.median(each))) for each in seconds]


def model(tokens: int) -> list[float]:
    workload = Workload(Case(16, Shapes(256, 7168, TOP_K, tokens, torch.bfloat16), "int8", "uniform", 0))
    variants = (dataclasses.replace(Variant("sp", "by_token"), has_table=each) for each in (False, True))
    return [float(time_round_trip(workload, each).dispatch[0].ended_us.max()) for each in variants]


def main() -> None:
    group = ubep.init()
    if group.size == 1:
        print("| Tokens | Modelled dispatch, us | With a table |\n|--:|--:|--:|")
        for tokens in (1, 8, 32, 128):
            print("| {} | {:.2f} | {:.2f} |".format(tokens, *model(tokens)), flush=True)
        return
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[group.rank % len(cores)]})
    lines = ["| Shape | Round trip, us | With a table |\n|---|--:|--:|"]
    for shape in ((8, 2048, 128), (32, 7168, 256), (128, 7168, 256)):
        plain, placed = measure(group, *shape)
        lines.append(f"| {shape[0]} x {shape[1]} | {plain:,.1f} | {placed / plain - 1:+.1%} |")
    if group.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
