"""The forms of `ubep plan`'s figures for routing: a table and a plot."""

from typing import Any

import numpy as np

from ubep._cli.output import Results, counted, number_table, show
from ubep._cli.plan.report import DIRECT, NAMES, title

_WAYS = {"per_slot": "slot", "per_rank": "rank", "per_fabric": "fabric"}
_BYTES = {"network_bytes": "All servers", "busiest_server_bytes": "Busiest server"}
_UNITS = ("bytes", "kB", "MB", "GB")


def _sizes(results: Results) -> str:
    ranks, experts = results["servers"] * results["ranks_per_server"], results["experts"]
    each, rest = divmod(experts, ranks)
    held = f"{each}{f' or {each + 1}' if rest else ''} on a rank"
    held = held if each else f"1 on a rank, with {counted(ranks - experts, 'idle rank')} spread between them"
    return (
        f"{counted(results['tokens'], 'token')} a rank, top-{results['top_k']} of {experts} experts, {held}"
    )


def _unit(ways: Results) -> tuple[str, int]:
    power = min((len(str(ways["per_fabric"]["busiest_server_bytes"])) - 1) // 3, len(_UNITS) - 1)
    return _UNITS[power], 1000**power


def print_table(results: Results) -> None:
    ways, (unit, size) = results["crossings"], _unit(results["crossings"])
    table = number_table("A token crosses once per", *_WAYS.values())
    for key, label in _BYTES.items():
        table.add_row(f"{label}, network {unit}", *(f"{way[key] / size:,.1f}" for way in ways.values()))
    table.add_section()
    for key in ways["per_slot"]["modelled_us"]:
        times = (f"{way['modelled_us'][key]:,.1f}" for way in ways.values())
        table.add_row(f"{NAMES[key]}, modelled us", *times)
    show(title(results), _sizes(results), wrap=False)
    planning = "no" if ways["per_fabric"]["planning_us"] is None else "its measured"
    show(
        table,
        "Buffer crosses per fabric in dispatch and in combine with presum, and per slot in plain combine.",
        f"Per fabric, FAST and Direct include {ways['per_fabric']['fan_out_us']:,.1f} us of fan-out inside "
        f"the servers. FAST's time includes {planning} planning.",
        DIRECT,
    )


def _draw_bars(axes: Any, series: dict[str, list[float]], label: str) -> None:
    height = 0.8 / len(series)
    for at, (name, values) in enumerate(series.items()):
        bars = axes.barh(np.arange(len(values)) - 0.4 + (at + 0.5) * height, values, height, label=name)
        axes.bar_label(bars, fmt="{:,.1f}", padding=3, fontsize="small")
    axes.set_yticks(range(len(_WAYS)), [f"Once per {way}" for way in _WAYS.values()])
    axes.set_xlabel(label)
    axes.margins(x=0.3)
    axes.set_xlim(left=0)
    axes.invert_yaxis()
    axes.legend(frameon=False, fontsize="small", loc="lower right")


def draw(figure: Any, results: Results) -> None:
    ways, (unit, size) = results["crossings"].values(), _unit(results["crossings"])
    figure.set_size_inches(9, 7)
    figure.suptitle(f"{title(results)}\n{_sizes(results)}", parse_math=False)
    figure.supxlabel(DIRECT, fontsize="small")
    sizes = {label: [way[key] / size for way in ways] for key, label in _BYTES.items()}
    times = {
        NAMES[key]: [way["modelled_us"][key] for way in ways] for key in ("lower_bound", "fast", "direct")
    }
    above, below = figure.subplots(2)
    _draw_bars(above, sizes, f"{unit} on the network")
    _draw_bars(below, times, "modelled microseconds, less is better")
