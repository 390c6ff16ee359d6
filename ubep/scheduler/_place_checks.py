"""The arguments of `place_experts`, as arrays that it can trust."""

from typing import Any

import numpy as np
import torch

from ubep._checks import plain, whole_number
from ubep.scheduler._fast import MOST_RANKS, Ints

MOST_EXPERTS, MOST_SLOTS = 2048, 2**16
_MOST_TOP_K = 32


def _array(name: str, given: Any, form: str) -> Any:
    if isinstance(given, torch.Tensor):
        given = plain(name, given).detach().cpu()
        given = given.double() if given.is_floating_point() else given
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths; it must be {form}") from None
    if array.dtype.kind not in "iuf" or array.ndim == 0:
        what = f"holds {array.dtype}" if array.ndim else f"is {given!r:.40}"
        raise TypeError(f"{name} {what}; pass a list, array or tensor of numbers, {form}")
    return array


def check_load(given: Any) -> np.ndarray:
    load = _array("load", given, "[experts]")
    if load.ndim != 1 or not load.size:
        raise ValueError(
            f"load has shape {list(load.shape)}; give one layer's rows for each expert, [experts]"
        )
    if len(load) > MOST_EXPERTS:
        raise ValueError(f"load has {len(load)} experts, which is over the limit; use at most {MOST_EXPERTS}")
    if (odd := np.flatnonzero(~np.isfinite(load) | (load < 0))).size:
        raise ValueError(f"load[{odd[0]}] is {load[odd[0]]}; give finite numbers of rows, from 0")
    return np.array(load, np.float64)


def check_sizes(experts: int, ranks: Any, slots: Any) -> tuple[int, int]:
    ranks = whole_number("ranks", ranks, most=MOST_RANKS)
    slots = whole_number("slots", slots, most=min(MOST_EXPERTS, MOST_SLOTS // ranks))
    if ranks * slots < experts:
        raise ValueError(
            f"{ranks} ranks with slots={slots} cannot hold {experts} experts; "
            f"use at least {-(-experts // ranks)} slots"
        )
    return ranks, slots


def _ids(name: str, given: Any, experts: int, form: str) -> Ints:
    ids = _array(name, given, form)
    if ids.ndim != 2:
        raise ValueError(f"{name} has shape {list(ids.shape)}; it must be one layer's, {form}")
    if ids.size and ids.dtype.kind == "f":
        raise TypeError(f"{name} holds floating-point numbers; pass the experts' ids, as integers")
    if ids.size and not -1 <= int(ids.min()) <= int(ids.max()) < experts:
        raise ValueError(
            f"{name} runs from {ids.min()} to {ids.max()}, but load has {experts} experts; "
            f"use ids from 0 to {experts - 1}, or -1 for none"
        )
    return np.array(ids, np.int64)


def check_routing(given: Any, experts: int) -> Ints:
    ids = _ids("routing", given, experts, "[tokens, top_k]")
    if ids.shape[1] > _MOST_TOP_K:
        raise ValueError(
            f"routing has shape {list(ids.shape)}; "
            f"it must be [tokens, top_k], with a top_k of at most {_MOST_TOP_K}"
        )
    return ids


def check_previous(given: Any, experts: int, ranks: int) -> Ints:
    table = _ids("previous", given, experts, "[ranks, slots]")
    if len(table) != ranks:
        raise ValueError(
            f"previous has {len(table)} rows, but ranks={ranks}; give a row to each rank, of -1 for a new one"
        )
    return table
