"""Expert ids in JSON, and among the named arrays of an .npz file."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ubep._cli.cells import Row
from ubep._cli.ids import names
from ubep._cli.ids.tables import from_rows

_LAYER_KEY = re.compile(r"\d+|.*layers?[\W_]?\d+.*", re.IGNORECASE)


def parse_json(text: str) -> Any:
    """One document, or one on each line."""
    try:
        try:
            return _ids(json.loads(text))
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
        return _ids([json.loads(line) for line in text.splitlines() if line.strip()])
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not JSON ({error}); write a list for each token, as in [[0, 5], [7, 2]]") from None


def pick(named: Mapping[str, Any]) -> Any:
    """The entry that holds the ids, or the list of those that hold a layer each."""
    keys = list(named)
    if "expert_ids" in keys:
        return named["expert_ids"]
    layers = {names.number_in(key) or 0: key for key in keys if _LAYER_KEY.fullmatch(key)}
    if keys and len(layers) == len(keys):
        return [named[layers[number]] for number in sorted(layers)]
    found = [0] if len(keys) == 1 else names.of_ids(keys)
    if len(found) != 1:
        raise ValueError(f"cannot tell which of {keys!s:.100} holds the ids, as none is named expert_ids")
    return named[keys[found[0]]]


def _ids(document: Any) -> Any:
    if isinstance(document, dict):
        # A number or a text beside the ids only describes them.
        return _ids(pick({key: each for key, each in document.items() if isinstance(each, list | dict)}))
    if isinstance(document, list) and document and all(isinstance(each, dict) for each in document):
        return _from_records(document)
    _check_numbers(document)
    return document


def _from_records(records: list[dict[str, Any]]) -> Any:
    header = list(records[0])
    if (found := names.of_ids(header)) and re.match(r"\[\s*[\[{]", json.dumps(records[0][header[found[0]]])):
        return [_ids(layer) for layer in records]
    rows = [Row(at, [str(each.get(key, "")) for key in header]) for at, each in enumerate(records, 1)]
    return from_rows(header, rows, "record")


def _check_numbers(nested: Any) -> None:
    """numpy would take `true` for 1."""
    if isinstance(nested, list):
        for each in nested:
            if type(each) is not int:
                _check_numbers(each)
    elif type(nested) not in (int, float):
        raise ValueError(f"{json.dumps(nested):.40} is no expert id; write a number, or -1 to skip a slot")
