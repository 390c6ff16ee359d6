"""Traffic matrices, generated or read from a file."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from ubep._cli.arguments import flag
from ubep._cli.cells import read_text
from ubep._cli.plan.sheet import parse_sheet
from ubep.scheduler._fast import MOST_RANKS, Ints, check_entries, traffic_matrix

SERVERS, RANKS_PER_SERVER = 4, 8
# Their options default to None, so that one given beside a file can be refused.
GENERATED = {"traffic": "uniform", "servers": SERVERS, "most_rows": 9999, "exponent": 0.8, "seed": 0}


def from_file(options: argparse.Namespace) -> tuple[str, Ints, int]:
    for name in GENERATED:
        if getattr(options, name) is not None:
            raise ValueError(f"{flag(name)} is for generated traffic; leave out either it or {options.file}")
    matrix = read(options.file)
    lanes = options.ranks_per_server
    if lanes is None or len(matrix) % lanes:
        divisors = ", ".join(str(n) for n in range(1, len(matrix) + 1) if len(matrix) % n == 0)
        raise ValueError(
            f"{options.file} has {len(matrix)} ranks{f', which {lanes} does not divide' if lanes else ''}; "
            f"give --ranks-per-server as one of {divisors}"
        )
    return options.file.name, matrix, lanes


def generated(options: argparse.Namespace) -> tuple[str, Ints, int]:
    given = {name: value for name in GENERATED if (value := getattr(options, name)) is not None}
    chosen, lanes = argparse.Namespace(**GENERATED | given), options.ranks_per_server or RANKS_PER_SERVER
    zipf = chosen.traffic == "zipf"
    if "exponent" in given and not zipf:
        raise ValueError(f"--exponent {chosen.exponent:g} is for Zipf traffic; add --traffic zipf")
    check_ranks(chosen.servers, lanes)
    exponent = chosen.exponent if zipf else None
    matrix = generate(chosen.servers * lanes, chosen.most_rows, exponent, chosen.seed)
    kind = f"Zipf {exponent:g}" if zipf else "Uniform"
    return f"{kind} traffic, up to {chosen.most_rows:,} rows a pair, seed {chosen.seed}", matrix, lanes


def check_ranks(servers: int, lanes: int) -> None:
    if servers * lanes > MOST_RANKS:
        raise ValueError(
            f"{servers} servers of {lanes} ranks are over the limit; use at most {MOST_RANKS} ranks in all"
        )


def generate(ranks: int, most_rows: int, exponent: float | None, seed: int) -> Ints:
    """Independent sizes: uniform from 0, or with a probability in proportion to size ** -exponent from 1."""
    random = np.random.default_rng(seed)
    if exponent is None:
        matrix = random.integers(0, most_rows + 1, (ranks, ranks))
    else:
        sizes = np.arange(1, most_rows + 1)
        weights = sizes ** -float(exponent)
        matrix = random.choice(sizes, (ranks, ranks), p=weights / weights.sum())
    np.fill_diagonal(matrix, 0)
    return matrix


def read(path: Path) -> Ints:
    try:
        matrix = traffic_matrix(_load(path))
        check_entries(matrix)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}; name a .npy, .json or CSV file") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None
    return matrix


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".npy":
        try:
            # Mapping never unpickles, and trusts no size in the header.
            return np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise ValueError(f"not an array of numbers ({error}); write one with numpy.save") from None
    text = read_text(path)
    return _parse_json(text) if path.suffix.lower() == ".json" else parse_sheet(text)


def _parse_json(text: str) -> Any:
    remedy = "write a list of lists of whole numbers, as in [[0, 5], [7, 0]]"
    try:
        rows = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not JSON ({error}); {remedy}") from None
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        raise ValueError(f"this JSON is not a matrix; {remedy}")
    for a, row in enumerate(rows):
        for b, entry in enumerate(row):
            if type(entry) not in (int, float):
                raise ValueError(f"matrix[{a}][{b}] is {json.dumps(entry):.40}; {remedy}")
    return rows
