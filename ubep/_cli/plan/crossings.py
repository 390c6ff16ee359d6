"""The figures of `ubep plan` for routing: a token crosses once per slot, per rank or per fabric."""

import argparse

import numpy as np

from ubep._cli.output import Results
from ubep._cli.plan import tokens, traffic
from ubep._cli.plan.figures import LINK_OPTIONS, links
from ubep.scheduler import Topology, _cost, fast_plan
from ubep.scheduler._fast import Ints
from ubep.scheduler._relays import Relays
from ubep.scheduler._spread import distinct, home_ranks


def figures(options: argparse.Namespace) -> Results:
    servers = options.servers or traffic.SERVERS
    lanes = options.ranks_per_server or traffic.RANKS_PER_SERVER
    traffic.check_ranks(servers, lanes)
    ranks = servers * lanes
    name, experts, ids = tokens.chosen(options, ranks)
    per_slot = np.append(home_ranks(experts, ranks), -1)[ids]
    per_rank = distinct(per_slot)
    relayed, fan_out = _through_relays(per_rank, servers, lanes)
    return {
        "traffic": name,
        "servers": servers,
        "ranks_per_server": lanes,
        "experts": experts,
        "top_k": ids.shape[2],
        "tokens": ids.shape[1],
        **{option: getattr(options, option) for option in LINK_OPTIONS},
        "crossings": {
            "per_slot": _way(_rows(per_slot, ranks), lanes, options),
            "per_rank": _way(_rows(per_rank, ranks), lanes, options),
            "per_fabric": _way(
                relayed, lanes, options, _cost.ideal_direct_time(fan_out, lanes, *links(options))
            ),
        },
    }


def _rows(destinations: Ints, count: int) -> Ints:
    """From each rank to each destination, where -1 is none."""
    return np.stack([np.bincount(each[each >= 0], minlength=count) for each in destinations])


def _through_relays(per_rank: Ints, servers: int, lanes: int) -> tuple[Ints, Ints]:
    """The rows from each rank to each relay, and from each relay to the ranks of its server."""
    ranks, per_server = servers * lanes, per_rank // lanes
    relayed = Relays(Topology.cluster(servers, lanes)).balanced(_rows(distinct(per_server), servers))
    fan_out = np.zeros((ranks, ranks), np.int64)
    for source, destinations in enumerate(per_rank):
        token, slot = np.nonzero(destinations >= 0)
        # A source's tokens for a server go to its relays in order.
        _, place = np.unique(per_server[source, token, slot] * len(destinations) + token, return_inverse=True)
        relay = np.repeat(np.arange(ranks), relayed[source])[place]
        np.add.at(fan_out, (relay, destinations[token, slot]), 1)
    return relayed, fan_out


def _way(matrix: Ints, lanes: int, options: argparse.Namespace, fan_out_us: float = 0.0) -> Results:
    servers, (network, fabric) = len(matrix) // lanes, links(options)
    crossing = matrix.reshape(servers, lanes, servers, lanes).sum((1, 3))
    np.fill_diagonal(crossing, 0)
    plan = fast_plan(matrix, lanes)
    planning = _cost.measure_planning(matrix, lanes) if options.with_planning else None
    return {
        "network_bytes": int(crossing.sum()) * options.row_bytes,
        "busiest_server_bytes": int(max(crossing.sum(0).max(), crossing.sum(1).max())) * options.row_bytes,
        "modelled_us": {
            "lower_bound": plan.lower_bound * network.row_us,
            "fast": _cost.pipeline(plan, network, fabric).total + fan_out_us + (planning or 0),
            "direct": _cost.ideal_direct_time(matrix, lanes, network, fabric) + fan_out_us,
        },
        "fan_out_us": fan_out_us,
        "planning_us": planning,
    }
