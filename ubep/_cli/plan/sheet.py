"""A traffic matrix in CSV, as people and spreadsheets save it."""

import re
import statistics
from decimal import Decimal

import numpy as np

from ubep._cli.cells import Row, find_delimiter, holds_numbers, is_numeric, split_rows
from ubep._cli.plan import labels
from ubep.scheduler._fast import ENTRY_BITS, Ints

_PLAIN = re.compile(r"\+?\d+([.,]\d*)?([eE][-+]?\d{1,3})?")
_AMBIGUOUS = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\N{RIGHT SINGLE QUOTATION MARK}\s])\d{3}(\1\d{3})*")
_SQUARE = "give one row and one column for each rank"


def parse_sheet(text: str) -> Ints:
    header, body = _table(split_rows(text, find_delimiter(text)))
    if _is_numeric_header(header, body):
        header, body = body[0].cells, body[1:]
    _check_not_pairs(header, body)
    summaries = labels.summaries([row.cells[0] for row in body])
    body = [row for at, row in enumerate(body) if at not in summaries]
    skip = int(_has_row_labels(header, body))
    width = _width(header, body, skip)
    # A header may lack its corner, or have one over no labels.
    columns = header[len(header) >= width :][: width - 1] if skip else header[-width:]
    columns = columns if len(columns) == width - skip else []
    kept = sorted(set(range(width - skip)) - labels.summaries(columns))
    matrix = np.array([[_number(cells[skip + at], line) for at in kept] for line, cells in body], np.int64)
    if len(body) != len(kept):
        raise ValueError(
            f"lines {body[0].line} to {body[-1].line} hold {len(body)} rows of {len(kept)} numbers; "
            f"{_SQUARE}, with 0 on the diagonal, and no totals, thousands separators or list of pairs"
        )
    rows, columns = [row.cells[0] for row in body if skip], [columns[at] for at in kept if columns]
    labels.check_direction(header[0] if skip and len(header) == width else "", rows, columns)
    if not (labels.numbers(rows) or labels.numbers(columns)):
        _check_only_ranks(matrix, body)
    return matrix[np.ix_(*labels.rank_order(rows, columns, len(matrix)))]


def _table(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The header, and the rows of numbers, without titles, comments, footnotes and an empty margin."""
    found = [index for index, row in enumerate(rows) if holds_numbers(row) or is_numeric(row.cells[0])]
    if not found:
        raise ValueError("found no rows of numbers; give a line for each rank, as in 0,5 and then 7,0")
    # A line such as "Ranks,8" is a title.
    width = statistics.mode(len(rows[index].cells) for index in reversed(found))
    found = [i for i in found if not len(rows[i].cells) == 2 < width or is_numeric(rows[i].cells[0])]
    body = [row for row in rows[found[0] : found[-1] + 1] if not row.is_comment]
    margin = min(next(at for at, cell in enumerate(cells) if cell) for _, cells in body)
    # Titles are shorter than the header, and a row of units or servers repeats itself.
    above = [row.cells[margin:] for row in rows[: found[0]] if len(row.cells) >= width - 1]
    header = max(reversed(above), key=lambda cells: min(len({*cells[1:]} - {""}), width - 1), default=[])
    for line, cells in rows[found[-1] + 1 :]:
        if len(cells) == margin + 1 and cells[-1] in header[1:] and not labels.summaries([cells[-1], ""]):
            raise ValueError(f"line {line} has no numbers for {cells[-1]!r}; write 0 where no rows are sent")
    # numpy.savetxt writes its header as a comment.
    header = [cell.removeprefix("# ") for cell in header]
    return header, [Row(line, cells[margin:]) for line, cells in body]


def _counts_ranks(cells: list[str]) -> bool:
    """In any order, from 0 or 1."""
    found = sorted(labels.numbers(cells)) if all(cell.isdecimal() for cell in cells) else []
    return bool(found) and found[0] <= 1 and found[-1] - found[0] == len(found) - 1


def _is_numeric_header(header: list[str], body: list[Row]) -> bool:
    """Numbers pass for a header only if they name ranks, and the table cannot be a matrix with them."""
    top, below = (
        labels.without_summaries(cells) for cells in (body[0].cells, [r.cells[0] for r in body[1:]])
    )
    corner = body[0].cells[0]
    if is_numeric(corner):
        return len(below) == len(top) and _counts_ranks(top) and all(map(is_numeric, below))
    across, down = ([cell for cell in cells if cell.isdecimal()] for cells in (top, below))
    if down:
        return _counts_ranks(across) or _counts_ranks(down) or len({*across} & {*down}) == len(down) > 2
    is_a_rank = corner in header[1:] or bool(labels.numbers([corner, *below]))
    is_spare = len(below) >= len(across) or (0 in labels.numbers(below) and not labels.numbers([corner]))
    return bool(below) and _counts_ranks(across) and (not corner or (is_spare and not is_a_rank))


def _has_row_labels(header: list[str], body: list[Row]) -> bool:
    firsts = [row.cells[0] for row in body]
    if 2 * sum(not is_numeric(cell) for cell in firsts) > len(body):
        return True
    firsts = [cell for cell in firsts if cell.isdecimal()]
    columns = 1 + len(labels.without_summaries(header[1:]))
    has_corner = header[:1] == [""] or (bool(labels.numbers(header[1:])) and not re.search(r"\d", header[0]))
    is_wide = len(header) >= len(body[0].cells) and (
        min(columns, len(body[0].cells)) > len(body) or (has_corner and len(body) > 2)
    )
    same_ranks = labels.numbers(firsts) and sorted(labels.numbers(firsts)) == sorted(
        labels.numbers(header[1:])
    )
    return is_wide and bool(_counts_ranks(firsts) or same_ranks) and not labels.numbers(header)


def _width(header: list[str], body: list[Row], skip: int) -> int:
    for line, cells in body:
        if "" in cells[skip:]:
            raise ValueError(
                f"line {line} has an empty cell; write 0 where no rows are sent, on the diagonal too"
            )
    width = statistics.mode(len(row.cells) for row in reversed(body))
    for line, cells in body:
        if len(cells) != width:
            raise ValueError(
                f"line {line} ({' | '.join(cells):.60}) has {len(cells)} cells, but others have {width}; "
                "give every rank a number, with 0 for none, and no totals or thousands separators"
            )
    if len(header) > width + 1 - skip and labels.numbers(header[1:]):
        raise ValueError(f"the column {header[-1]!r} is empty; write 0 where no rows are sent")
    return width


def _check_not_pairs(header: list[str], body: list[Row]) -> None:
    """A short list of pairs has the shape of a matrix. Under any header, its ranks and diagonal betray it."""
    if any(len(row.cells) != len(header) for row in body) or labels.numbers(header[1:]):
        return
    pairs = {tuple(row.cells[:2]) for row in body}
    ranks = {str(rank) for rank in range(2 * len(body) + 1)}
    diagonal = (row.cells[at + (len(body) == 2)] for at, row in enumerate(body[:3]))
    if labels.names_pairs(header) or (
        len(header) == 3
        and 1 < len(pairs) == len(body)
        and all(ranks.issuperset(pair) for pair in pairs)
        and any(cell != "0" for cell in diagonal)
    ):
        raise ValueError(
            f"{','.join(header)!r} heads a list of pairs, it seems, and not a matrix; {_SQUARE}, "
            "labelled with its number"
        )


def _check_only_ranks(matrix: Ints, body: list[Row]) -> None:
    """Totals or labels that nothing marks as such make a square too."""
    if len(matrix) < 3:
        return
    for at in (-1, 0):
        if matrix[at, at] and all((2 * each[at] == each.sum(0)).all() for each in (matrix, matrix.T)):
            raise ValueError(
                f"line {body[at].line} and its column hold the totals of the others; leave them out, or if "
                "they are a rank's, label the rows and the columns with the ranks' numbers"
            )
    if len(matrix) > 3 and matrix[0, 1:].tolist() == matrix[1:, 0].tolist() == list(range(len(matrix) - 1)):
        raise ValueError(
            f"line {body[0].line} and the first column count from 0, as labels do; empty their corner, or "
            "if they are a rank's, label the rows and the columns with the ranks' numbers"
        )


def _number(cell: str, line: int) -> int:
    if cell.isdecimal() and len(cell) < 12:
        return int(cell)
    if _AMBIGUOUS.fullmatch(cell):
        raise ValueError(
            f"line {line}: {cell!r} could be thousands or a decimal; "
            f"write {re.sub('[.,]', '', cell)} for thousands, or else a whole number with no decimals"
        )
    digits = re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell
    if _PLAIN.fullmatch(digits):
        number = Decimal(digits.replace(",", "."))
        if number < 2**ENTRY_BITS and number == int(number):
            return int(number)
    raise ValueError(
        f"line {line}: {cell[:40]!r} is not a number of rows; "
        f"write a whole number from 0 to under 2**{ENTRY_BITS}, and keep text to the first column"
    )
