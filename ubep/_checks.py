"""Checks on single arguments, with errors that give the value and the remedy."""

import operator
from collections.abc import Collection
from typing import Any, TypeVar

T = TypeVar("T")


def whole_number(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}={value!r} must be an integer")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name}={number} must be at least {least}")
    if most is not None and number > most:
        raise ValueError(f"{name}={number} is over the limit; use at most {most}")
    return number


def one_of(name: str, value: T, choices: Collection[T]) -> T:
    if value not in tuple(choices):
        raise ValueError(f"{name}={value!r} must be one of {', '.join(map(repr, choices))}")
    return value
