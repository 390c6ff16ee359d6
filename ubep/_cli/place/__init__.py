"""Place the experts for a file of expert ids, and show load and crossings before and after."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from ubep._cli import ids
from ubep._cli.arguments import check_plot, check_writable, number, path
from ubep._cli.output import publish
from ubep._cli.place import report
from ubep._cli.place.figures import figures
from ubep._settings import MAX_EXPERTS
from ubep.scheduler._fast import MOST_RANKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ranks, experts = number(int, 1, MOST_RANKS), number(int, 1, MAX_EXPERTS)
    add = parser.add_argument
    add("routing", help=ids.FORMS)
    add("--ranks", type=ranks, default=8, metavar="N", help="in all (default: 8)")
    add("--ranks-per-server", type=ranks, metavar="N", help="cut crossings between servers first")
    add("--slots", type=experts, metavar="N", help="of a rank (default: the fewest that hold the experts)")
    add("--experts", type=experts, metavar="N", help="in all (default: the file's)")
    add("--layer", type=number(int, 0), metavar="N", help="its place in the file, from 0 (default: all)")
    add("--load-only", action="store_true", help="even the load, whichever experts fire together")
    add("--hold-out", action="store_true", help="plan on every second token, and judge on the others")
    add("--save", type=path, metavar="FILE", help="write the tables, as .npy or .json")


def _save(file: Path, tables: list[Any]) -> None:
    array = np.array(tables[0] if len(tables) == 1 else tables, np.int64)
    if file.suffix == ".npy":
        np.save(file, array)
    else:
        file.write_text(json.dumps(array.tolist()) + "\n")


def run(options: argparse.Namespace) -> None:
    check_plot(options.plot)
    if options.save:
        if options.save.suffix not in (".npy", ".json"):
            raise ValueError(f"--save {options.save}: the name must end in .npy or .json")
        if options.save.resolve() == path(options.routing).resolve():
            raise ValueError(f"--save {options.save} would overwrite the routing; choose another name")
        check_writable("--save", options.save)
    results = figures(options)
    if options.save:
        _save(options.save, [layer["table"] for layer in results["layers"]])
    publish(results, options, report.print_table, report.draw)
