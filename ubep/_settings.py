"""A buffer's settings, checked on every rank, and the engine that they give."""

import dataclasses
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ubep import _log
from ubep._checks import one_of, whole_number
from ubep._environment import naming, variables, with_defaults
from ubep._group import Group
from ubep._version import __version__
from ubep.backends._abi import DTYPES, constants
from ubep.backends._choice import Settings, make_engine
from ubep.backends._engine import Engine
from ubep.backends._registry import BACKENDS, COLLECTIVE, NO_PROTOCOL, backend_for, every_backend
from ubep.backends._runtimes import refuse_in_capture, runtime
from ubep.scheduler._fast import Ints
from ubep.scheduler._mapper import MAPPERS
from ubep.scheduler._placement import check_table, contiguous
from ubep.scheduler._plan import PROTOCOLS, Shapes
from ubep.scheduler._route import FIXED, ROUTES
from ubep.scheduler._split import Split
from ubep.scheduler._topology import check_topology

MAX_EXPERTS, MAX_HIDDEN = constants.UBEP_MAX_EXPERTS, constants.UBEP_MAX_HIDDEN
MAX_TOKENS, MAX_TOP_K = constants.UBEP_MAX_TOKENS, constants.UBEP_MAX_TOP_K
ROW_DTYPES = tuple(DTYPES)
# Twice this many nanoseconds still fit in 63 bits.
_LONGEST_TIMEOUT = 1e9
# Kernels count rows in 32-bit integers, with room to step past the last.
MOST_ROWS = 2**30


def set_up(
    group: Group, name: Any, sizes: tuple[Any, ...], given: dict[str, Any]
) -> tuple[Settings, Engine, Ints | None]:
    """From `Buffer`'s arguments, of which `sizes` are those of `check_shapes`. Collective.

    The table is None where each rank has its share of the experts, in order.
    """
    checked: list[Settings] = []
    from_environment: list[str] = []

    def check() -> dict[str, Any]:
        _log.obey_environment()
        options, from_environment[:] = with_defaults(given)
        with naming(from_environment):
            checked.append(check_settings(group.size, check_shapes(group.size, *sizes), **options))
        if not isinstance(name, str | None):
            raise TypeError(f"name={name!r} must be a string, or None")
        return {"name": name, **_shared(checked[0]), "table": _table(group.size, sizes[0], sizes[-1])}

    with naming(from_environment):
        shared = group.on_every_rank(check, given["timeout"])
        tables = [each.pop("table") for each in shared]
        require_equal(shared)
        require_same_table(tables, range(group.size))
        engine = make_engine(group, settings := checked[0])
    try:
        group.on_every_rank(lambda: _check_room(settings), settings.timeout)
    except BaseException:
        engine.close()
        raise
    _log.decision(group.rank, "%s", engine.summary())
    return settings, engine, tables[0]


def _shared(settings: Settings) -> dict[str, object]:
    """What all ranks must agree on."""
    same = {name: getattr(settings, name) for name in ("backend", "protocol", "topology", "route")}
    return {
        "version": __version__,
        "num_experts": (shapes := dataclasses.asdict(settings.shapes)).pop("num_ids")
        or shapes["num_experts"],
        "placement": "a table" if settings.shapes.num_ids else None,
        "the placement's slots": shapes.pop("num_experts"),
        **shapes,
        "device": settings.device.type,
        **same,
    }


def check_shapes(
    ranks: int,
    num_experts: Any,
    hidden: Any,
    top_k: Any,
    max_tokens: Any,
    dtype: Any,
    placement: Any = None,
) -> Shapes:
    whole_number("group.size", ranks, most=constants.UBEP_MAX_RANKS)
    num_experts = whole_number("num_experts", num_experts, most=MAX_EXPERTS)
    table = _table(ranks, num_experts, placement)
    if table is not None and table.size > MAX_EXPERTS:
        raise ValueError(
            f"{ranks} ranks of {table.shape[1]} slots are over the limit; "
            f"use at most {MAX_EXPERTS} slots in all"
        )
    return Shapes(
        num_experts=num_experts if table is None else table.size,
        num_ids=None if table is None else num_experts,
        hidden=whole_number("hidden", hidden, most=MAX_HIDDEN),
        top_k=whole_number("top_k", top_k, most=MAX_TOP_K),
        max_tokens=whole_number("max_tokens", max_tokens, most=MAX_TOKENS),
        dtype=one_of("dtype", dtype, DTYPES),
        first_expert=_first_experts(placement, ranks, num_experts) if _is_ragged(placement) else None,
    )


def _is_ragged(placement: Any) -> bool:
    """CANN's shared experts have ranks of their own, with smaller outputs. Its adapter passes ranges."""
    return (
        isinstance(placement, tuple)
        and {*map(type, placement)} == {range}
        and len({*map(len, placement)}) > 1
    )


def _table(ranks: int, num_experts: Any, placement: Any) -> Ints | None:
    if placement is None:
        return contiguous(int(num_experts), ranks) if num_experts % ranks else None
    return None if _is_ragged(placement) else check_table(placement, int(num_experts), ranks)


def require_same_table(tables: Sequence[Any], ranks: Sequence[int]) -> None:
    for rank, table in zip(ranks, tables, strict=True):
        for holder, slot in np.argwhere(table != tables[0])[:1] if table is not None else ():
            raise ValueError(
                f"rank {ranks[0]} has placement[{holder}][{slot}]={tables[0][holder, slot]} but "
                f"rank {rank} has {table[holder, slot]}; use the same table on every rank"
            )


def _first_experts(placement: Sequence[Sequence[int]], ranks: int, num_experts: int) -> tuple[int, ...]:
    in_order = list(itertools.chain(*placement)) == list(range(num_experts))
    if len(placement) != ranks or not all(map(len, placement)) or not in_order:
        raise ValueError(
            f"placement={placement} must divide the {num_experts} experts among {ranks} ranks, in order"
        )
    return (*(experts[0] for experts in placement), num_experts)


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "backend": lambda value: one_of("backend", value, ("auto", *every_backend())),
    "protocol": lambda value: one_of("protocol", value, ("auto", *PROTOCOLS)),
    "route": lambda value: one_of("route", value, (*ROUTES, FIXED)),
    "mapper": lambda value: one_of("mapper", value, ("auto", *MAPPERS)),
    "timeout": lambda value: _timeout(value),
    "workers": lambda value: None if value is None else whole_number("workers", value),
    "sms": lambda value: None if value is None else whole_number("sms", value),
    "roles": lambda value: _roles(value),
}


def check_settings(ranks: int, shapes: Shapes, **given: Any) -> Settings:
    workers, sms, capacity = given["workers"], given["sms"], given["capacity"]
    if workers is not None and sms is not None:
        raise ValueError(f"sms={sms!r} and workers={workers!r} both set the number of workers; pass only one")
    if capacity is None:
        capacity = shapes.usual_capacity(ranks, shapes.max_tokens)
    if (given["backend"], given["protocol"]) == (COLLECTIVE.name, NO_PROTOCOL):  # as such a buffer reports it
        given["protocol"] = "auto"
    return Settings(
        **{name: check(given[name]) for name, check in _CHECKS.items()},
        shapes=shapes,
        device=_device(given["device"], given["backend"]),
        topology=check_topology(given["topology"], ranks),
        capacity=whole_number("capacity", capacity, most=MOST_ROWS),
    )


def _check_room(settings: Settings) -> None:
    """An output that one rank cannot allocate would fail there in dispatch, while the others wait."""
    size = settings.capacity * (settings.shapes.hidden * settings.shapes.dtype.itemsize + 4)
    try:
        torch.UntypedStorage(size, device=settings.device)
    except RuntimeError as error:
        raise ValueError(
            f"capacity={settings.capacity} makes each dispatch's output {size / 2**30:.1f} GiB, which "
            f"{settings.device} cannot allocate; lower capacity, or max_tokens"
        ) from error


def check_variables() -> None:
    """Refuse what is wrong with the environment's defaults on any device."""
    with naming(list(found := variables())):
        for name, value in found.items():
            _CHECKS[name](value)


def _device(given: Any, backend: str) -> torch.device:
    served = {
        each.device_type for each in BACKENDS.values() if backend in ("auto", COLLECTIVE.name, each.name)
    }
    kind = str(given).partition(":")[0]
    if kind not in served or (chosen := backend_for(backend, kind)) is None:
        choices = " or ".join(map(repr, sorted(served)))
        raise ValueError(f"backend={backend!r} does not serve device={given!r}; use device={choices}")
    if chosen.runtime is not None:
        # Until its runtime has loaded, torch does not know the device's name.
        refuse_in_capture(runtime(chosen.runtime), "Buffer()")
    return torch.empty(0, device=given).device


def accelerator(backend: str, device: torch.device) -> tuple[str, Callable[[], bool]] | None:
    """The back end that would queue calls on that device, and what tells whether a graph is capturing."""
    chosen = backend_for(backend, device.type)
    if chosen is None or chosen.runtime is None:
        return None
    return chosen.name, runtime(chosen.runtime).is_current_stream_capturing


def _timeout(given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(f"timeout={given!r} must be a number of seconds")
    if not 0 < float(given) <= _LONGEST_TIMEOUT:
        raise ValueError(f"timeout={given!r} must be above 0 and at most {_LONGEST_TIMEOUT:g} seconds")
    return float(given)


def _roles(given: Any) -> Split | None:
    if given is None or (isinstance(given, str) and given == "auto"):
        return None
    wanted = f"roles={given!r} must be 'auto', or the counts (metadata, senders, reorderers), each at least 1"
    if not isinstance(given, tuple | list) or len(given) != len(Split._fields):
        raise (ValueError if isinstance(given, tuple | list | str) else TypeError)(wanted)
    try:
        return Split(*(whole_number("roles", count) for count in given))
    except (TypeError, ValueError) as error:
        raise type(error)(wanted) from None


def require_equal(settings: Sequence[Mapping[str, object]]) -> None:
    """Raise unless every rank's settings, given in rank order, are the same."""
    for field, first in settings[0].items():
        for rank, theirs in enumerate(settings):
            if theirs.get(field) != first:
                raise ValueError(
                    f"rank 0 has {field}={first!r} but rank {rank} has {field}={theirs.get(field)!r}; "
                    "use the same on every rank"
                )
