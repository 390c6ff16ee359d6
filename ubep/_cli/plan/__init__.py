"""Model one all-to-all between servers with FAST, for a traffic matrix or for a model's routing."""

import argparse

from ubep._cli import ids, presets
from ubep._cli.arguments import check_plot, flag, number, path
from ubep._cli.output import publish
from ubep._cli.plan import crossings, crossings_report, report
from ubep._cli.plan.figures import figures
from ubep._cli.plan.tokens import DEFAULT_EXPERTS, DEFAULT_TOKENS
from ubep._cli.plan.traffic import GENERATED, RANKS_PER_SERVER
from ubep._cli.routing import DEFAULT_TOP_K
from ubep._cli.words import DEFAULT_HIDDEN
from ubep._settings import MAX_EXPERTS, MAX_HIDDEN, MAX_TOKENS, MAX_TOP_K
from ubep.scheduler import _fast

_ROUTING_ONLY = ("routing", "preset", "experts", "top_k", "tokens", "layer")
_MATRIX_ONLY = ("traffic", "most_rows", "exponent")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ranks, speed, latency = number(int, 1, 1024), number(float, 0.001, 10**6), number(float, 0, 10**6)
    add = parser.add_argument
    add("file", nargs="?", type=path, help="rows from each rank to each rank, as .npy, .json or CSV")
    about = f"needed with a file (default without one: {RANKS_PER_SERVER})"
    add("--ranks-per-server", type=ranks, metavar="N", help=about)
    add("--with-planning", action="store_true", help="measure the planning here, and add it to FAST's time")

    add = parser.add_argument_group("generated traffic, in place of a file").add_argument
    add("--traffic", choices=("uniform", "zipf"), help=f"the pairs' sizes (default: {GENERATED['traffic']})")
    for name, kind, about in (
        ("servers", ranks, "how many"),
        ("most_rows", number(int, 1, 10**6), "of a pair of ranks"),
        ("exponent", number(float, 0, 10), "of Zipf's law"),
        ("seed", number(int, 0, 2**64 - 1), "of the random numbers"),
    ):
        add(flag(name), type=kind, metavar="N", help=f"{about} (default: {GENERATED[name]})")

    _add_routing(parser)

    add = parser.add_argument_group("the cost model").add_argument
    add("--hidden", type=number(int, 1, MAX_HIDDEN), metavar="N", help=f"(default: {DEFAULT_HIDDEN})")
    about = "the size of a row (default: twice --hidden, as in bf16)"
    add("--row-bytes", type=number(int, 1, 2**40), metavar="N", help=about)
    for name, kind, default, about in (
        ("network_gbps", speed, 400.0, "a rank's Gbit/s between servers"),
        ("fabric_gbps", speed, 3600.0, "a rank's Gbit/s inside a server"),
        ("network_latency_us", latency, 0.7, "a transfer's latency between servers"),
        ("fabric_latency_us", latency, 0.1, "a transfer's latency inside a server"),
    ):
        add(flag(name), type=kind, default=default, metavar="N", help=f"{about} (default: {default:g})")


def _add_routing(parser: argparse.ArgumentParser) -> None:
    presets.add_arguments(parser)
    add = parser.add_argument_group("routing in place of traffic, on --servers").add_argument
    add("--routing", metavar="FILE", help=f"uniform (the default with --preset), {ids.FORMS}")
    for name, kind, about in (
        ("experts", number(int, 1, MAX_EXPERTS), f"in all (default: the file's, or {DEFAULT_EXPERTS})"),
        ("top_k", number(int, 1, MAX_TOP_K), f"of a token (default: the file's, or {DEFAULT_TOP_K})"),
        ("tokens", number(int, 1, MAX_TOKENS), f"of a rank (default: {DEFAULT_TOKENS})"),
        ("layer", number(int, 0), "its place in the file, from 0 (default: 0)"),
    ):
        add(flag(name), type=kind, metavar="N", help=about)


def _is_for_routing(options: argparse.Namespace) -> bool:
    routed, plain = (
        [flag(name) for name in names if getattr(options, name) is not None]
        for names in (_ROUTING_ONLY, _MATRIX_ONLY)
    )
    if routed and options.file:
        raise ValueError(
            f"{routed[0]} is for routing, but {options.file} stands for a traffic matrix; "
            f"leave one out, or for expert ids write --routing {options.file}"
        )
    if routed and plain:
        raise ValueError(f"{routed[0]} is for routing and {plain[0]} for generated traffic; leave one out")
    return bool(routed)


def run(options: argparse.Namespace) -> None:
    check_plot(options.plot)
    if not _fast.is_built():
        raise OSError(_fast.NOT_BUILT)
    with presets.applied(options) as sized:
        sized.row_bytes = sized.row_bytes or 2 * (sized.hidden or DEFAULT_HIDDEN)
        if _is_for_routing(options):
            publish(crossings.figures(sized), options, crossings_report.print_table, crossings_report.draw)
        else:
            publish(figures(sized), options, report.print_tables, report.draw)
