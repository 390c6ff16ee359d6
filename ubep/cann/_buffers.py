"""The buffers behind the ops: made on first use, grown on all ranks together, kept while a graph may run.

Every choice here follows from arguments that are the same on all ranks, so the ranks make it alike.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ubep._buffer import Buffer
from ubep._environment import AUTO
from ubep._errors import CommError
from ubep._group import Group
from ubep._log import logger
from ubep._settings import MAX_TOKENS, accelerator
from ubep._version import __version__
from ubep.cann import _groups

BACKEND: str | None = None  # in place of UBEP_BACKEND
_SAME_BATCH = "with global_bs=0 every rank must pass as many tokens, and otherwise the same global_bs"


class UnusableError(RuntimeError):
    """A group's first buffer could not be made. Every rank raises this, before any row has moved."""


@dataclass(slots=True)
class _Kept:
    buffer: Buffer
    max_tokens: int
    # None where there are no graphs, and once a graph has captured the buffer.
    is_capturing: Callable[[], bool] | None
    captured: bool = False


# For each group and set of shapes, by size: the buffers that graphs have captured, then the largest.
_kept: dict[tuple[Any, ...], list[_Kept]] = {}
# A graph may outlive its group, and nothing tells when a graph is gone.
_orphans: list[Buffer] = []


class Shapes(NamedTuple):
    """Buffer's arguments that the ops decide."""

    device: torch.device
    num_experts: int
    hidden: int
    top_k: int
    dtype: torch.dtype
    placement: tuple[range, ...] | None = None


def buffer_for(group: Group, tokens: int, *shapes: Any) -> Buffer:
    """A buffer for `tokens` tokens a rank and the fields of `Shapes`. Collective when it makes one."""
    key = (group, shapes, BACKEND)
    # The first that fits, so that a rank that runs a step eagerly meets the peers that replay it.
    for kept in _kept.get(key, ()):
        if tokens <= kept.max_tokens:
            if kept.is_capturing is not None and kept.is_capturing():
                kept.captured, kept.is_capturing = True, None
            return kept.buffer
    return _grow(key, tokens)


def first_of(group: Group) -> Buffer | None:
    return next((kept[0].buffer for key, kept in _kept.items() if key[0] is group), None)


def least_tokens() -> int:
    """The size that UBEP_MAX_TOKENS asks for."""
    text = os.environ.get("UBEP_MAX_TOKENS", "").strip() or "1"
    if not (text.isdecimal() and 1 <= int(text) <= MAX_TOKENS):
        raise ValueError(
            f"UBEP_MAX_TOKENS={text!r} must be a whole number from 1 to {MAX_TOKENS}; "
            "set it to the most tokens that a rank sends in one call, or unset it"
        )
    return int(text)


def release(group: Group) -> None:
    """Free a group's buffers, except those that a graph may still use. Collective."""
    for key in [key for key in _kept if key[0] is group]:
        for kept in _kept.pop(key):
            if kept.captured:
                _orphans.append(kept.buffer)
            else:
                kept.buffer.close()


def reset() -> None:
    """Drop every group's buffers, so that the ops work again after a `CommError`. Collective.

    Call it between steps. A graph that was captured before keeps the old buffer, so capture it again.
    """
    for group in dict.fromkeys(key[0] for key in _kept):
        release(group)


def _grow(key: tuple[Any, ...], tokens: int) -> Buffer:
    group, shapes = key[0], Shapes(*key[1])
    last = _kept[key][-1] if key in _kept else None
    asked_for = BACKEND or os.environ.get("UBEP_BACKEND", "").strip().lower() or "auto"
    native, is_capturing = accelerator(asked_for, shapes.device) or (None, None)
    if is_capturing is not None and is_capturing():
        have = f"holds {last.max_tokens}" if last else "is not made yet"
        raise RuntimeError(
            f"a captured call needs a buffer for {tokens} tokens a rank, but this one {have}, and none can "
            f"be made during graph capture; set UBEP_MAX_TOKENS={tokens} or more, and run the ops once "
            "before the capture"
        )
    for destroyed in _groups.take_destroyed():
        release(destroyed)

    if last is not None:
        # A rank whose batch still fits is waiting in that buffer. And a new one must not hide its failure.
        last.buffer.meet()
    states = group.on_every_rank(lambda: (least_tokens(), tokens, last is not None and last.captured))
    asked, batches, captured = zip(*states, strict=True)
    least = max(min(2 * last.max_tokens, MAX_TOKENS) if last else 1, *asked)
    if (size := max(least, *batches)) != max(least, min(batches)):
        raise ValueError(f"the ranks ask for room for {list(batches)} tokens; {_SAME_BATCH}")
    # On an accelerator the device's own ops serve better than `collective`, to which `auto` would fall back.
    backend = (asked_for == "auto" and native) or BACKEND or AUTO
    needs_graphs = native is not None and asked_for != "collective"
    buffer = _make(group, needs_graphs, max_tokens=size, backend=backend, **shapes._asdict())
    buffer.on_failure(
        lambda text: logger().error("ubep's results are invalid from here on: %s", text), _remedy
    )
    _kept.setdefault(key, []).append(_Kept(buffer, size, is_capturing))
    if last is not None:
        last.captured = any(captured)
        if not last.captured:
            del _kept[key][-2]
            last.buffer.close()
    return buffer


def _remedy(error: CommError) -> str:
    may_be_uneven = error.phase in ("headers", "sums") and " is gone" not in str(error)
    return (
        f"{_SAME_BATCH}; " * may_be_uneven
        + "call ubep.cann.reset() on every rank, and capture any graphs again"
    )


def _make(group: Group, needs_graphs: bool, **settings: Any) -> Buffer:
    is_first = not any(key[0] is group for key in _kept)
    try:
        buffer = Buffer(group, capacity=1, **settings)  # each call brings its own
    except Exception as error:
        # The first two are the caller's mistakes. After the third, the peers' state is unknown.
        if isinstance(error, TypeError | ValueError | CommError) or not is_first:
            raise
        raise UnusableError(f"ubep cannot serve this group of {group.size} ranks: {error}") from error
    if needs_graphs and not buffer.can_be_captured:
        buffer.close()
        raise (UnusableError if is_first else RuntimeError)(
            f"ubep cannot serve this group of {group.size} ranks: they span several fabrics, and a graph "
            "cannot capture calls between those; keep the group within one superpod, or set UBEP_ROUTE=fixed"
        )
    if is_first and group.rank == 0:
        logger().info(
            "ubep %s serves the MoE dispatch and combine ops on %d ranks (back end %s, protocol %s)",
            __version__, group.size, buffer.backend, buffer.protocol,
        )  # fmt: skip
    return buffer
