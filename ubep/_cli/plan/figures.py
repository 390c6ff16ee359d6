"""The figures of `ubep plan` for a traffic matrix, from the cost model."""

import argparse

from ubep._cli.output import Results
from ubep._cli.plan import traffic
from ubep.scheduler import _cost, fast_plan

LINK_OPTIONS = ("row_bytes", "network_gbps", "fabric_gbps", "network_latency_us", "fabric_latency_us")


def links(options: argparse.Namespace) -> tuple[_cost.Link, _cost.Link]:
    row_bits = 8 * options.row_bytes
    network = _cost.Link(options.network_latency_us, row_bits / (1e3 * options.network_gbps))
    fabric = _cost.Link(options.fabric_latency_us, row_bits / (1e3 * options.fabric_gbps))
    return network, fabric


def figures(options: argparse.Namespace) -> Results:
    name, matrix, lanes = traffic.from_file(options) if options.file else traffic.generated(options)
    plan = fast_plan(matrix, lanes)
    network, fabric = links(options)
    parts = _cost.pipeline(plan, network, fabric)
    planning = _cost.measure_planning(matrix, lanes) if options.with_planning else None
    stages = [
        {
            "length": length,
            "transfers": len(transfers),
            "rows": int(transfers[:, 2].sum()),
            "network_us": float(network_us),
            "redistribution_us": float(inside_us),
        }
        for (length, transfers), network_us, inside_us in zip(
            plan.stages, parts.network, parts.inside[1:], strict=True
        )
    ]
    return {
        "traffic": name,
        "servers": len(matrix) // lanes,
        "ranks_per_server": lanes,
        **{option: getattr(options, option) for option in LINK_OPTIONS},
        "lower_bound_rows": plan.lower_bound,
        "modelled_us": {
            "lower_bound": plan.lower_bound * network.row_us,
            "fast": parts.total + (planning or 0),
            "spread_out": _cost.spread_out_time(matrix, lanes, network, fabric),
            "direct": _cost.ideal_direct_time(matrix, lanes, network, fabric),
        },
        "planning_us": planning,
        "balancing_us": parts.balancing,
        "local_us": float(parts.inside[0]),
        "stages": stages,
    }
