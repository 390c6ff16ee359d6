#!/usr/bin/env python3
"""Time all-to-all, dispatch and combine between two servers of two ranks, on rate-limited links.

Each rank is a network namespace with its own link to a switch, and an unlimited one to its neighbour.
Needs Linux, root and iproute2. docs/performance.md has the method.
"""

import argparse
import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib import resources
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

import ubep
from ubep._cli.arguments import number
from ubep._cli.bench.baseline import Baseline, over_default_group
from ubep._cli.bench.device import Cpu

SERVERS, LANES, RANKS = 2, 2, 4
MBITS, BOUND_SECONDS, ROW_BYTES = 200, 0.2, 4096
TOKENS, HIDDEN, EXPERTS, TOP_K = 128, 16384, 32, 8
Matrix = NDArray[np.int64]


def run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        sys.exit(
            f"`{command}` failed: {done.stderr.strip()}\n"
            "The benchmark needs CAP_SYS_ADMIN, CAP_NET_ADMIN and a kernel with veth, bridge and tbf."
        )


def wire(switch: str, spaces: list[str]) -> None:
    limit = f"root tbf rate {MBITS}mbit burst 64kb latency 100ms"
    for bridge in ["network", *(f"server{server}" for server in range(SERVERS))]:
        run(f"ip -n {switch} link add name {bridge} up type bridge")
    for rank, space in enumerate(spaces):
        address, neighbour = f"10.77.0.{rank + 1}", f"10.77.0.{(rank ^ 1) + 1}"
        for device, bridge in (("eth0", "network"), ("inner0", f"server{rank // LANES}")):
            run(f"ip -n {space} link add name {device} up type veth peer name {device}-{rank} netns {switch}")
            run(f"ip -n {switch} link set dev {device}-{rank} master {bridge} up")
        run(f"ip -n {space} link set dev lo up")
        run(f"ip -n {space} address add {address}/24 dev eth0")
        run(f"ip -n {space} route add {neighbour}/32 dev inner0 src {address}")
        run(f"tc -n {space} qdisc add dev eth0 {limit}")
        run(f"tc -n {switch} qdisc add dev eth0-{rank} {limit}")


@contextlib.contextmanager
def network() -> Iterator[list[str]]:
    """The ranks' namespaces. Deleting a namespace takes its devices with it."""
    name = f"ubep-{uuid.uuid4().hex[:8]}"
    switch, spaces = f"{name}-switch", [f"{name}-{rank}" for rank in range(RANKS)]
    with contextlib.ExitStack() as made:
        for space in (switch, *spaces):
            made.callback(subprocess.run, ["ip", "netns", "delete", space], capture_output=True)
            run(f"ip netns add {space}")
        wire(switch, spaces)
        yield spaces


def run_ranks(spaces: list[str], repeats: int) -> int:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as started:
        command = [sys.executable, __file__, "--repeats", str(repeats), "--store", f"{folder}/store"]
        ranks = []
        for rank, space in enumerate(spaces):
            inside = ["ip", "netns", "exec", space, *command, "--rank", str(rank)]
            ranks.append(started.enter_context(subprocess.Popen(inside, env=environment)))
            started.callback(ranks[-1].kill)
        while None in (codes := [each.poll() for each in ranks]) and not any(codes):
            time.sleep(0.2)
        return int(any(codes))


def bound_seconds(matrix: Matrix) -> float:
    """The busiest server's payload, spread evenly over its links."""
    tiles = matrix.reshape(SERVERS, LANES, SERVERS, LANES).sum((1, 3))
    np.fill_diagonal(tiles, 0)
    return int(max(tiles.sum(0).max(), tiles.sum(1).max())) * ROW_BYTES * 8 / (LANES * MBITS * 1e6)


def matrices() -> Iterator[tuple[str, Matrix]]:
    sizes = np.arange(1, 10_000)
    zipf = np.random.default_rng(0).choice(sizes, (RANKS, RANKS), p=sizes**-0.8 / (sizes**-0.8).sum())
    for name, weights in {
        "one pair": [[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]],
        "hot sender": [[12, 12, 12, 12], [1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]],
        "hot receiver": [[1, 1, 1, 12]] * RANKS,
        "hot pair, both ways": [[1, 1, 24, 1], [1, 1, 1, 1], [24, 1, 1, 1], [1, 1, 1, 1]],
        "Zipf 0.8": zipf,
        "balanced": [[1] * RANKS] * RANKS,
        # `auto` leaves this one to TCP: one message each way on every link.
        "counterparts": np.roll(np.eye(RANKS), LANES, 1),
    }.items():
        matrix = np.array(weights, np.int64)
        yield name, np.rint(matrix * BOUND_SECONDS / bound_seconds(matrix)).astype(np.int64)


def rows_between(matrix: Matrix, source: int, destination: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(source * RANKS + destination)
    shape = (int(matrix[source, destination]), ROW_BYTES // 4)
    return torch.randint(1, 2**31, shape, dtype=torch.int32, generator=generator)


def measure(calls: list[Callable[[], Any]], check: Callable[[int, Any], bool], repeats: int) -> list[float]:
    """For each call, the median over the repeats of the slowest rank's seconds."""
    seconds = torch.zeros(1 + repeats, len(calls))
    for repeat, (index, call) in itertools.product(range(1 + repeats), enumerate(calls)):
        dist.barrier()
        start = time.perf_counter()
        result = call()
        seconds[repeat, index] = time.perf_counter() - start
        # Checking would take a core from a rank that is still being timed.
        dist.barrier()
        if not check(index, result):
            raise AssertionError(f"rank {dist.get_rank()} got the wrong result from call {index}")
        del result
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds[1:].quantile(0.5, dim=0).tolist()


def time_all_to_all(matrix: Matrix, topology: ubep.Topology, repeats: int) -> list[float]:
    rank = dist.get_rank()
    rows = torch.cat([rows_between(matrix, rank, peer) for peer in range(RANKS)])
    expected = torch.cat([rows_between(matrix, peer, rank) for peer in range(RANKS)])
    output = torch.zeros_like(expected)
    given = output, rows, matrix[:, rank].tolist(), matrix[rank].tolist()
    calls: list[Callable[[], Any]] = [
        *(
            functools.partial(ubep.all_to_all_single, *given, topology=topology, route=r)
            for r in ("fast", "auto")
        ),
        functools.partial(dist.all_to_all_single, *given),
    ]
    return measure(calls, lambda *_: (output.equal(expected), output.zero_())[0], repeats)


def routings() -> Iterator[tuple[str, list[torch.Tensor]]]:
    with (resources.files("ubep._cli") / "granite-routing.npz").open("rb") as file:
        recorded = torch.from_numpy(np.load(file)["expert_ids"][1, : RANKS * TOKENS]).long()
    yield "recorded", list(recorded.split(TOKENS))
    yield "all tokens on one rank", [recorded[:TOKENS], *[recorded[:0]] * (RANKS - 1)]
    hot = recorded.clone()
    hot[(hot != 0).all(1), -1] = 0
    yield "one hot expert", list(hot.split(TOKENS))


def crossing_tokens(ids: list[torch.Tensor]) -> Matrix:
    """In rows of the all-to-all, from each rank to the first of the other server."""
    matrix = np.zeros((RANKS, RANKS), np.int64)
    for rank, own in enumerate(ids):
        other = 1 - rank // LANES
        matrix[rank, other * LANES] = (own // (EXPERTS // SERVERS) == other).any(1).sum()
    return matrix * (2 * HIDDEN // ROW_BYTES)


def time_buffer(
    ep: ubep.Buffer, ids: list[torch.Tensor], topology: ubep.Topology, repeats: int
) -> list[float]:
    rank, random = dist.get_rank(), torch.Generator().manual_seed(0)
    xs = [torch.randn(len(each), HIDDEN, generator=random).bfloat16() for each in ids]
    x, own, weights = xs[rank], ids[rank], torch.rand(ids[rank].shape, generator=random)
    baseline = Baseline(over_default_group(), RANKS, EXPERTS, Cpu())
    got, theirs = ep.dispatch(x, own, weights=weights), baseline.dispatch(x, own)
    rows = ubep.reference.dispatch(xs, ids, EXPERTS, rank).x
    terms = x[:, None].expand(-1, TOP_K, -1), own >= 0, weights
    presum = ubep.reference.combine(*terms, ranks=own // (EXPERTS // RANKS), topology=topology)
    sums = ubep.reference.combine(*terms)
    calls: list[tuple[Callable[[], Any], Callable[[Any], bool]]] = [
        (lambda: ep.dispatch(x, own, weights=weights), lambda it: it.x[: len(rows)].equal(rows)),
        (lambda: ep.combine(got.x, got.handle, got.weights, presum=True), presum.equal),
        (lambda: ep.combine(got.x, got.handle, weights), sums.equal),
        (lambda: baseline.dispatch(x, own), lambda it: it.x.equal(rows)),
        (lambda: baseline.combine(theirs.x, theirs.handle, weights), lambda it: it.allclose(sums, 0.05, 0.1)),
    ]
    return measure([call for call, _ in calls], lambda index, result: calls[index][1](result), repeats)


def show(*cells: str) -> None:
    if dist.get_rank() == 0:
        print(f"| {' | '.join(cells)} |", flush=True)


def show_head(*names: str) -> None:
    show(*names)
    show(*["---"] * len(names))


def show_times(name: str, bound: float, seconds: list[float]) -> None:
    show(name, f"{bound:.3f} s", *(f"{each:.3f} s ({each / bound:.2f})" for each in seconds))


def serve(rank: int, store: str, repeats: int) -> None:
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), RANKS, rank)
    topology = ubep.Topology.cluster(SERVERS, LANES, network_gbps=MBITS / 1000)
    show_head("Traffic", "Lower bound", '`route="fast"`', '`route="auto"`', "torch")
    for name, matrix in matrices():
        show_times(name, bound_seconds(matrix), time_all_to_all(matrix, topology, repeats))
    if rank == 0:
        print()
    show_head(
        "Routing", "Lower bound", "Dispatch", "Presum", "Plain combine", "torch, dispatch", "torch, combine"
    )
    with ubep.Buffer(ubep.init(), EXPERTS, HIDDEN, TOP_K, TOKENS, topology=topology) as ep:
        for name, ids in routings():
            show_times(name, bound_seconds(crossing_tokens(ids)), time_buffer(ep, ids, topology, repeats))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=number(int, 1), default=9, help="timed calls of each (default: 9)")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank is not None:
        return serve(options.rank, options.store, options.repeats)
    if sys.platform != "linux" or os.geteuid() != 0:
        sys.exit(f"Making network namespaces needs root on Linux; run `sudo {sys.executable} {sys.argv[0]}`.")
    if missing := [tool for tool in ("ip", "tc") if shutil.which(tool) is None]:
        sys.exit(f"Cannot find {' or '.join(missing)} on PATH; install iproute2.")
    # By default these end the process without deleting the namespaces.
    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda received, _: sys.exit(128 + received))
    with network() as spaces:
        sys.exit(run_ranks(spaces, options.repeats))


if __name__ == "__main__":
    main()
