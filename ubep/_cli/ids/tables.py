"""Expert ids in a table with a line for each token, as people, spreadsheets and pandas save it."""

import itertools
import re
import statistics

from ubep._cli.cells import Row, find_delimiter, is_numeric, split_rows
from ubep._cli.ids import names

_LIST = re.compile(r'"?(?:tensor\(|array\()?\[([^\[\]\n]*)\]\)?"?')
_COMMENT = re.compile(r'^# +([^\s"]+)', re.MULTILINE)
_NUMBER = re.compile(r"[-+]?\d{1,9}([.,]\d*)?([eE][-+]?\d{1,2})?")
_SUMMARY = re.compile(r"(grand |sub)?total|sum|mean|average", re.IGNORECASE)
_NAME_THEM = "add a header that names the columns of ids expert0, expert1 and so on"
_LEAST_COUNTED = 4  # lines in a row that count up, before chance is ruled out

Layers = list[list[list[int]]]


def parse_table(text: str) -> Layers:
    # The commas inside a list must not pass for the table's.
    delimiter = find_delimiter(_LIST.sub("0", text))
    if delimiter == " ":
        text = _COMMENT.sub(r'"# \1"', text)
    rows = split_rows(_LIST.sub(r'"[\1]"', text), delimiter)
    header, body = _header_and_body(rows)
    if not header:
        header, body = _numbered_header(body)
    return from_rows(header, body, "line")


def from_rows(header: list[str], body: list[Row], unit: str) -> Layers:
    columns = names.of_ids(header)
    if not columns:
        raise ValueError(f"cannot tell which of {header!s:.100} hold expert ids; {_NAME_THEM}")
    layer_at = [at for at, name in enumerate(header) if names.LAYER.search(name) and at not in columns]
    layers: dict[str, list[list[int]]] = {}
    tokens = [_token(row, columns, len(header), unit) for row in body]
    top_k = statistics.mode(map(len, tokens))
    for row, ids in zip(body, tokens, strict=True):
        if len(ids) != top_k:
            raise ValueError(
                f"{unit} {row.line} has {len(ids)} ids, but others have {top_k}; fill up with -1"
            )
        layers.setdefault("".join(_cells(row, layer_at[:1])), []).append(ids)
    if top_k == 1:
        _check_a_line_is_a_token(header, body, columns[0])
    if "" in layers and layer_at:
        raise ValueError(f"some cells under {header[layer_at[0]]!r} are empty; give every token its layer")
    return [layers[name] for name in sorted(layers, key=lambda name: names.number_in(name) or 0)]


def _cells(row: Row, columns: list[int]) -> list[str]:
    return [row.cells[at] if at < len(row.cells) else "" for at in columns]


def _holds_ids(row: Row) -> bool:
    return not row.is_comment and any(is_numeric(cell.strip("[]")) for cell in row.cells)


def _header_and_body(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Without titles, comments, footnotes, totals, repeated headers and an empty margin."""
    filled = [row for row in rows if _holds_ids(row)]
    if not filled:
        raise ValueError("found no expert ids; give a line for each token, as in 0,5 and then 7,2")
    margin = min(next(at for at, cell in enumerate(row.cells) if cell) for row in filled)
    width = statistics.mode(len(row.cells) for row in reversed(filled)) - margin
    rows = [Row(line, cells[margin:] or [""]) for line, cells in rows]
    # A line such as "Experts,32" is a title.
    found = [
        at
        for at, row in enumerate(rows)
        if _holds_ids(row if len(row.cells) >= width else Row(row.line, row.cells[:1]))
    ]
    last = max(found[-1:] + [at for at, row in enumerate(rows) if len(row.cells) >= max(2, width)])
    header = _header(rows[: found[0]], width)
    body = [row for row in rows[found[0] : last + 1] if not row.is_comment and row.cells != header]
    if len(body) > 1 and _SUMMARY.fullmatch(body[-1].cells[0]) and is_numeric(body[-2].cells[0]):
        body.pop()
    return header, body


def _header(above: list[Row], width: int) -> list[str]:
    # Titles are shorter than the header, and a row of units repeats itself. R leaves out the corner.
    wide = [row.cells for row in reversed(above) if len(row.cells) >= width - (width > 2)]
    cells = max(wide, key=lambda cells: min(len({*cells}), width), default=[])
    # numpy.savetxt writes its header as a comment.
    return [""] * (width - len(cells)) + [cell.removeprefix("# ") for cell in cells] if cells else []


def _counts(cells: list[str]) -> bool:
    return any(cells == [str(start + at) for at in range(len(cells))] for start in (0, 1))


def _numbered_header(body: list[Row]) -> tuple[list[str], list[Row]]:
    """pandas numbers the columns, and leaves the corner over its index empty."""
    line, cells = body[0]
    if len(body) > 1 and not cells[0] and _counts(cells[1:]):
        return cells, body[1:]
    if len(cells) > 1 and cells[0] == "0" and _counts(cells):
        raise ValueError(
            f"line {line} ({','.join(cells):.40}) could be a token or the columns' numbers; "
            f"delete it, or if it is a token, {_NAME_THEM}"
        )
    width = statistics.mode(len(row.cells) for row in body)
    for at in range(min(2, width - 1) if len(body) >= _LEAST_COUNTED else 0):
        if _counts([_cells(row, [at])[0] for row in body[: 4 * _LEAST_COUNTED]]):
            raise ValueError(
                f"column {at + 1} counts up, as the tokens' numbers do; delete it, or {_NAME_THEM}"
            )
    return ["expert"] * width, body


def _token(row: Row, columns: list[int], width: int, unit: str) -> list[int]:
    if len(row.cells) > width:
        raise ValueError(
            f"{unit} {row.line} has {len(row.cells)} cells for {width} columns; "
            "give every token the same number of ids, with -1 for a skipped slot"
        )
    ids = []
    for cell in _cells(row, columns):
        for word in (cell.strip("[]").replace(",", " ") if cell[:1] == "[" else cell).split() or [""]:
            if not _NUMBER.fullmatch(word) or (number := float(word.replace(",", "."))) % 1:
                raise ValueError(
                    f"{unit} {row.line}: {repr(word[:40]) if word else 'an empty cell'} is no expert id; "
                    f"write a whole number, or -1 for a skipped slot, or if it is no id, {_NAME_THEM}"
                )
            ids.append(int(number))
    return ids


def _check_a_line_is_a_token(header: list[str], body: list[Row], column: int) -> None:
    """A list of (token, expert) pairs, or of the experts' loads, would pass for top-1 routing."""
    remedy = "give a line to each token, with its experts side by side"
    others = [at for at in range(len(header)) if at != column]
    if unknown := [header[at] for at in others if not names.is_label(header[at])]:
        raise ValueError(f"the column {unknown[0]!r} suggests that a line is not a token; {remedy}")
    keys = [at for at in others if names.TOKEN.search(header[at]) or names.LAYER.search(header[at])]
    if any(names.TOKEN.search(header[at]) for at in keys):
        for before, row in itertools.pairwise(sorted(body, key=lambda row: _cells(row, keys))):
            if _cells(before, keys) == _cells(row, keys):
                raise ValueError(f"lines {before.line} and {row.line} are for the same token; {remedy}")
