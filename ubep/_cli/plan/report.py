"""The forms of `ubep plan`'s figures: tables and a plot."""

from typing import Any

import numpy as np
from rich.table import Table

from ubep._cli.output import Results, counted, number_table, show

NAMES = {"lower_bound": "Lower bound", "fast": "FAST", "spread_out": "SpreadOut", "direct": "Direct, ideal"}
_MOST_STAGES = 24
DIRECT = "Direct is a best case: all transfers start at once, no link idles, and incast costs nothing."


def title(results: Results) -> str:
    return (
        f"{results['traffic']}: {counted(results['servers'], 'server')} of "
        f"{counted(results['ranks_per_server'], 'rank')}\n"
        f"Modelled for rows of {counted(results['row_bytes'], 'byte')}, {results['network_gbps']:g} Gbit/s "
        f"between servers and {results['fabric_gbps']:g} inside"
    )


def _stage_table(stages: list[dict[str, Any]]) -> Table:
    table = number_table("Stage", "Length", "Transfers", "Rows", "Network (us)", "Redistribution (us)")
    rows = [(str(number), [stage]) for number, stage in enumerate(stages, 1)]
    if len(rows) > _MOST_STAGES:
        rows[_MOST_STAGES - 1 :] = [(f"{_MOST_STAGES}-{len(stages)}", stages[_MOST_STAGES - 1 :])]
    for name, group in rows:
        counts = (f"{sum(stage[key] for stage in group):,}" for key in ("length", "transfers", "rows"))
        times = (f"{sum(stage[key] for stage in group):,.1f}" for key in ("network_us", "redistribution_us"))
        table.add_row(name, *counts, *times)
    return table


def print_tables(results: Results) -> None:
    show(title(results), wrap=False)
    if stages := results["stages"]:
        length, rows = sum(stage["length"] for stage in stages), results["lower_bound_rows"]
        summary = f"{counted(len(stages), 'stage')}, {length:,} rows long in all"
        show(_stage_table(stages), f"{summary}; the lower bound is {rows:,.1f}.")
    else:
        show("No rows cross between servers, so there are no stages.")
    table, bound = number_table("Schedule", "Time (us)", "vs bound"), results["modelled_us"]["lower_bound"]
    for name, us in results["modelled_us"].items():
        table.add_row(NAMES[name], f"{us:,.1f}", f"{us / bound:.3f}x" if bound else "")
    planning = results["planning_us"]
    show(
        table,
        f"FAST's time includes {results['balancing_us']:,.1f} us of balancing"
        + (", but no planning." if planning is None else f" and {planning:,.1f} us of measured planning."),
        DIRECT,
    )


def _draw_pipeline(axes: Any, results: Results) -> None:
    stages, planning, balancing = results["stages"], results["planning_us"] or 0, results["balancing_us"]
    network = [stage["network_us"] for stage in stages]
    inside = [results["local_us"], *(stage["redistribution_us"] for stage in stages)]
    starts = np.cumsum([planning + balancing, *np.maximum(network, inside[:-1])])
    for label, row, spans, colors in (
        ("planning", 1, [(0, planning)], ["#999999"]),
        ("balancing", 1, [(planning, balancing)], ["#e69f00"]),
        ("local traffic", 1, [(starts[0], inside[0])], ["#cc79a7"]),
        ("stages", 0, list(zip(starts[:-1], network, strict=True)), ["#0072b2", "#56b4e9"]),
        ("redistribution", 1, list(zip(starts[1:], inside[1:], strict=True)), ["#009e73"]),
    ):
        if any(us for _, us in spans):
            axes.broken_barh(spans, (row - 0.4, 0.8), facecolors=colors, label=label)
    axes.axvline(results["modelled_us"]["lower_bound"], color="black", linestyle="--", label="lower bound")
    axes.set_yticks([0, 1], ["Between servers", "Inside servers"])
    axes.set_title(f"FAST's pipeline: {counted(len(stages), 'stage')}")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.35), ncols=6, frameon=False, fontsize="small")
    axes.set_xlabel("modelled microseconds")


def _draw_times(axes: Any, times: dict[str, float]) -> None:
    bound, colors = times["lower_bound"], ["#999999", "#0072b2", "#d55e00", "#e69f00"]
    bars = axes.barh([NAMES[name] for name in times], list(times.values()), color=colors)
    labels = [f"{us:,.1f}" + (f" ({us / bound:.2f}x)" if bound else "") for us in times.values()]
    axes.bar_label(bars, labels, padding=3)
    axes.set_xlabel("modelled microseconds, less is better")
    axes.margins(x=0.25)


def draw(figure: Any, results: Results) -> None:
    figure.set_size_inches(9, 6)
    figure.suptitle(title(results), parse_math=False)
    figure.supxlabel(DIRECT, fontsize="small")
    times, pipeline = figure.subplots(2, height_ratios=(3, 2))
    _draw_times(times, results["modelled_us"])
    _draw_pipeline(pipeline, results)
    for axes in (times, pipeline):
        axes.set_xlim(left=0)
        axes.locator_params(axis="x", nbins=6)
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.invert_yaxis()
