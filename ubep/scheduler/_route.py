"""The choice between a direct exchange and FAST, by a cost model quick enough for every call."""

import math
from typing import NamedTuple

import numpy as np

from ubep.scheduler import _fast
from ubep.scheduler._cost import Link, ideal_direct_time
from ubep.scheduler._fast import FastPlan, Ints
from ubep.scheduler._steps import Step, direct_steps, steps_for
from ubep.scheduler._topology import Topology, fabrics

ROUTES = ("auto", "direct", "fast")
FIXED = "fixed"  # a buffer's only

# A stage is cut into parts of at most this much on each lane, which bounds the staging memory.
_MOST_PART_BYTES = 4 << 20
# The first part's balancing and the last one's redistribution overlap nothing, so there are at least two,
# unless that would make them smaller than this.
_LEAST_PART_BYTES, _PARTS = 256 << 10, 2


class Links(NamedTuple):
    """One rank's costs, in microseconds."""

    network_per_byte: float
    fabric_per_byte: float
    per_step: float


# Estimates, not measurements: 10 Gbit/s Ethernet under Gloo, and 400 Gbit/s beside a 200 GB/s fabric.
_HOST_LINKS = Links(network_per_byte=8e-4, fabric_per_byte=2e-4, per_step=200.0)
_ACCELERATOR_LINKS = Links(network_per_byte=2e-5, fabric_per_byte=5e-6, per_step=100.0)
# A link that several flows share loses this much more than one in a stage, on scripts/bench's slow network.
_SHARING = 1.04
# Planning, and listing the steps in Python.
_PLANNING_US, _PLANNING_US_PER_RANK = 200.0, 20.0


def links_for(device_type: str, topology: Topology) -> Links:
    links = _HOST_LINKS if device_type == "cpu" else _ACCELERATOR_LINKS
    gbps = topology._network_gbps
    return links if gbps is None else links._replace(network_per_byte=8e-3 / gbps)


def check_route(route: str, topology: Topology) -> None:
    sizes = sorted({len(members) for members in fabrics(topology)})
    if route == "fast" and len(sizes) > 1:
        raise ValueError(
            f"route='fast' needs servers of one size, but these have {sizes} ranks; use route='auto'"
        )


def part_rows(plan: FastPlan, row_bytes: int) -> int:
    wanted = max(-(-int(plan._lengths.sum()) // _PARTS), _LEAST_PART_BYTES // row_bytes)
    return max(1, min(wanted, _MOST_PART_BYTES // row_bytes))


def direct_time(matrix: Ints, lanes: int, row_bytes: int, links: Links) -> float:
    """At best: the busiest rank's link is never idle, however many ranks send to it at once."""
    network, fabric = (Link(0, row_bytes * each) for each in (links.network_per_byte, links.fabric_per_byte))
    return links.per_step + ideal_direct_time(matrix, lanes, network, fabric)


def fast_time(plan: FastPlan, row_bytes: int, links: Links) -> float:
    """Planning included. Traffic inside the servers hides behind the network's, but at the two ends."""
    lengths, part, summary = plan._lengths, part_rows(plan, row_bytes), plan._summary
    steps = int((-(-lengths // part)).sum()) + 2
    network = int(lengths.sum()) * row_bytes * links.network_per_byte
    inside_rows = summary.most_balanced + summary.most_local + summary.most_received
    inside = inside_rows * row_bytes * links.fabric_per_byte
    ends = 2 * (plan._lanes - 1) * min(part, int(lengths.max(initial=0))) * row_bytes * links.fabric_per_byte
    return _planning_time(len(plan._matrix)) + steps * links.per_step + float(max(network + ends, inside))


def _planning_time(ranks: int) -> float:
    return _PLANNING_US + _PLANNING_US_PER_RANK * ranks


def choose_steps(
    matrix: Ints, topology: Topology, rank: int, row_bytes: int, route: str, links: Links
) -> list[Step] | None:
    """This rank's steps of FAST, or None for a direct exchange. Every rank decides alike."""
    servers = fabrics(topology)
    lanes = len(servers[0])
    is_even = all(len(each) == lanes for each in servers)
    if route == "direct" or len(servers) == 1 or row_bytes == 0 or not is_even:
        return None
    order = np.concatenate(servers)
    by_server = matrix[np.ix_(order, order)]
    direct = direct_time(by_server, lanes, row_bytes, links)
    server = np.arange(len(matrix)) // lanes
    if ((by_server > 0) & (server[:, None] != server)).sum(0).max() > 1:
        direct *= _SHARING
    # Planning that could not pay even if it made the transfers free is not begun.
    if route == "auto" and direct < _planning_time(len(matrix)) + 3 * links.per_step:
        return None
    plan = _fast.fast_plan(by_server, lanes)
    if route == "auto" and direct <= fast_time(plan, row_bytes, links):
        return None
    return steps_for(plan, order, matrix, rank, part_rows(plan, row_bytes))


def in_parts(matrix: Ints, rank: int, row_bytes: int) -> list[Step] | None:
    """A direct exchange's steps, if it is so large that its first rows are worth passing on early."""
    crossing = matrix - np.diag(matrix.diagonal())
    parts = int(max(crossing.sum(0).max(), crossing.sum(1).max())) * row_bytes / _MOST_PART_BYTES
    return direct_steps(matrix, rank, math.ceil(crossing.max() / math.ceil(parts))) if parts > 1 else None
