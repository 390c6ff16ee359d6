"""Set-up steps that either succeed on every rank or raise on every rank."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ubep._group import Group

T = TypeVar("T")

# Ranks reach set-up far apart, after loading weights, so a short timeout for calls does not apply to it.
_LEAST_TIMEOUT = 60.0


def on_every_rank(group: Group, timeout: float, step: Callable[[], T]) -> list[T]:
    """Run `step` here and return every rank's result; if it raises anywhere, raise everywhere."""
    # The step may be the one that rejects this timeout.
    usable = isinstance(timeout, int | float) and _LEAST_TIMEOUT < timeout < math.inf
    timeout = timeout if usable else _LEAST_TIMEOUT
    try:
        result = step()
    except Exception as error:
        kind = next((kind for kind in (TypeError, ValueError) if isinstance(error, kind)), RuntimeError)
        group.all_gather(kind(f"rank {group.rank}: {error}"), timeout)
        raise
    results = group.all_gather(result, timeout)
    for each in results:
        if isinstance(each, Exception):
            raise each
    return results


def require_equal(settings: Sequence[Mapping[str, object]]) -> None:
    """Raise unless every rank's settings, given in rank order, are the same."""
    for field, first in settings[0].items():
        for rank, theirs in enumerate(settings):
            if theirs.get(field) != first:
                raise ValueError(
                    f"rank 0 has {field}={first!r} but rank {rank} has {field}={theirs.get(field)!r}; "
                    "use the same on every rank"
                )
