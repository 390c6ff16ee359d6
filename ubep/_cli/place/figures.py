"""The figures of `ubep place`, counted on the file's tokens."""

import argparse

import numpy as np

from ubep._cli import ids
from ubep._cli.output import Results
from ubep.scheduler import Topology, place_experts
from ubep.scheduler._fast import Ints
from ubep.scheduler._placement import contiguous
from ubep.scheduler._spread import distinct, replicas, slots_taken


def figures(options: argparse.Namespace) -> Results:
    ranks, lanes = options.ranks, options.ranks_per_server or options.ranks
    if ranks % lanes:
        raise ValueError(f"--ranks-per-server {lanes} does not divide --ranks {ranks}; give a divisor")
    recording = ids.load(options.routing)
    experts, topology = ids.count_experts(options.experts, recording), Topology.cluster(ranks // lanes, lanes)
    slots, layers = options.slots or -(-experts // ranks), []
    for layer in range(len(recording.expert_ids)) if options.layer is None else [options.layer]:
        seen, judged = _split(recording.expert_ids[ids.check_layer(layer, recording)], options.hold_out)
        sample = None if options.load_only else seen
        table = place_experts(rows(seen, experts), ranks, slots, routing=sample, topology=topology).numpy()
        before, after = (judge(each, judged, lanes) for each in (contiguous(experts, ranks), table))
        layers.append({"layer": layer, "before": before, "after": after, "table": table.tolist()})
    return {
        "routing": options.routing,
        "experts": experts,
        "top_k": recording.top_k,
        "tokens": recording.expert_ids.shape[1],
        "ranks": ranks,
        "ranks_per_server": lanes,
        "slots": slots,
        "load_only": options.load_only,
        "hold_out": options.hold_out,
        "mean": {
            when: {key: float(np.mean([layer[when][key] for layer in layers])) for key in layers[0][when]}
            for when in ("before", "after")
        },
        "layers": layers,
    }


def _split(expert_ids: Ints, hold_out: bool) -> tuple[Ints, Ints]:
    if not hold_out:
        return expert_ids, expert_ids
    routed = expert_ids[expert_ids.max(1) >= 0]
    if len(routed) < 2:
        raise ValueError("--hold-out needs two tokens or more in each layer; leave it out")
    return routed[::2], routed[1::2]


def rows(expert_ids: Ints, experts: int) -> Ints:
    return np.bincount(expert_ids[expert_ids >= 0], minlength=experts)


def imbalance(table: Ints, load: np.ndarray) -> float:
    """The busiest rank over the mean."""
    totals = np.append(load / replicas(table, len(load)), 0)[table].sum(1)
    return float(totals.max() / totals.mean())


def judge(table: Ints, expert_ids: Ints, lanes: int) -> dict[str, float]:
    """A token starts on any server alike, and crosses the network to each other one that it needs."""
    reached = slots_taken(table, expert_ids[expert_ids.max(1) >= 0]) // table.shape[1]
    ranks, servers = (float((distinct(each) >= 0).sum(1).mean()) for each in (reached, reached // lanes))
    return {
        "load": imbalance(table, rows(expert_ids, table.max() + 1)),
        "ranks_per_token": ranks,
        "crossings_per_token": servers * (1 - lanes / len(table)),
    }
