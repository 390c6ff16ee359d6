"""What the names of columns, keys and arrays say: which of them hold expert ids."""

import re
from collections.abc import Sequence

_EXPERTS = re.compile(r"expert|top[\W_]?k[\W_]?(id|ind)", re.IGNORECASE)
_NOT_IDS = re.compile(
    r"weight|score|prob|logit|count|load|num_|^n_|_per_|^(w|p|gate)[\W_]?\d*$", re.IGNORECASE
)
LAYER = re.compile(r"layer", re.IGNORECASE)
TOKEN = re.compile(r"token|^pos", re.IGNORECASE)
_LABEL = re.compile(r"^(|#|i|id|idx|index|row|text|rank|batch|step|seq\w*|unnamed.*)$", re.IGNORECASE)
_WEIGHT = re.compile(r"weight|score|prob|gate", re.IGNORECASE)


def of_ids(names: Sequence[str]) -> list[int]:
    """The places of one name, or of several that differ only in a number. Empty if that is in doubt."""
    left = [at for at, name in enumerate(names) if not _NOT_IDS.search(name)]
    unknown = [at for at in left if not is_label(names[at])]
    numbered = [at for at in unknown if number_in(names[at]) is not None]
    found = [at for at in left if _EXPERTS.search(names[at])] or numbered or unknown
    return found if len({re.sub(r"[\W\d_]", "", names[at].casefold()) for at in found}) == 1 else []


def is_label(name: str) -> bool:
    """It says which token a line is for, or how much an expert counts."""
    return any(pattern.search(name) for pattern in (LAYER, TOKEN, _LABEL, _WEIGHT))


def number_in(name: str) -> int | None:
    return int(found[0]) if (found := re.search(r"\d{1,9}", name)) else None
