"""The text of a user's file, and its cells if it is a table."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

_MOST_FILE_BYTES = 32 << 20
# Commas come last, since they also occur inside the numbers of the others' files.
_DELIMITERS = "\t;|,"
_SAMPLE_LINES = 50
_NUMERIC = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,'\N{RIGHT SINGLE QUOTATION MARK}\s]*([eE][-+]?\d+)?")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("# ")


def read_text(path: Path) -> str:
    # Only labels can hold other than ASCII, so a byte that is not UTF-8 changes no number.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MOST_FILE_BYTES + 1)
    if len(text) > _MOST_FILE_BYTES:
        raise ValueError(f"the file is over the limit of {_MOST_FILE_BYTES >> 20} MiB; save it as .npy")
    if "\0" in text:
        raise ValueError("the file is not UTF-8 text; save it as CSV UTF-8, JSON or .npy")
    return text


def find_delimiter(text: str) -> str:
    sample = "\n".join(text.lstrip().split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES])
    found = {each: sum(holds_numbers(row) for row in split_rows(sample, each)) for each in _DELIMITERS}
    return max(found, key=found.__getitem__) if any(found.values()) else " "


def split_rows(text: str, delimiter: str) -> list[Row]:
    """Without blank rows, or the empty cells that end a row."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(reader.line_num, cells))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}; close each quote, and save it as CSV") from None
    return rows


def is_numeric(cell: str) -> bool:
    return cell.isdecimal() or bool(_NUMERIC.fullmatch(cell))


def holds_numbers(row: Row) -> bool:
    rest = [cell for cell in row.cells[1:] if cell]
    return not row.is_comment and 2 * sum(map(is_numeric, rest)) >= max(len(rest), 1)
