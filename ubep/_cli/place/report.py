"""The forms of `ubep place`'s figures: a table and a plot."""

from typing import Any

import numpy as np

from ubep._cli.output import Results, counted, number_table, show

_MEASURES = {
    "load": "Load",
    "ranks_per_token": "Ranks per token",
    "crossings_per_token": "Crossings per token",
}
_WHEN = ("before", "after")


def _title(results: Results) -> str:
    servers = results["ranks"] // results["ranks_per_server"]
    return (
        f"{results['routing']}: {counted(results['tokens'], 'token')}, top-{results['top_k']} of "
        f"{counted(results['experts'], 'expert')}, on {counted(results['ranks'], 'rank')} of "
        f"{counted(results['slots'], 'slot')} in {counted(servers, 'server')}"
    )


def _measures(results: Results) -> list[str]:
    return list(_MEASURES)[: 2 + (results["ranks"] > results["ranks_per_server"])]


def print_table(results: Results) -> None:
    measures, layers = _measures(results), results["layers"]
    table = number_table("Layer", *(_MEASURES[key] for key in measures))
    for each in layers + [{"layer": "mean", **results["mean"]}] * (len(layers) > 1):
        cells = (" -> ".join(f"{each[when][key]:.3f}" for when in _WHEN) for key in measures)
        table.add_row(str(each["layer"]), *cells, end_section=each is layers[-1])
    show(_title(results), wrap=False)
    show(
        table,
        "Contiguous -> placed. Load is the busiest rank's over the mean.",
        "Planned on every second token, and judged on the others."
        if results["hold_out"]
        else "Judged on the tokens that it was planned for; --hold-out judges on others.",
    )


def draw(figure: Any, results: Results) -> None:
    measures, layers = _measures(results), results["layers"]
    figure.set_size_inches(9, 1 + 2.2 * len(measures))
    figure.suptitle(_title(results), parse_math=False)
    numbers = np.array([layer["layer"] for layer in layers])
    for axes, key in zip(figure.subplots(len(measures), sharex=True), measures, strict=True):
        for when, name, shift, color in zip(
            _WHEN, ("Contiguous", "Placed"), (-0.2, 0.2), ("#999999", "#0072b2"), strict=True
        ):
            axes.bar(numbers + shift, [layer[when][key] for layer in layers], 0.4, color=color, label=name)
        axes.set_ylabel(_MEASURES[key])
    axes.set_xlabel("layer")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
