"""The ubep buffers behind one DeepEP buffer: made on first use, and grown on all ranks together."""

import enum
import socket
from typing import Any, NamedTuple

import torch

from ubep._buffer import Buffer
from ubep._environment import AUTO, TEN_MINUTES, variables
from ubep._group import Group, init
from ubep._log import logger
from ubep._settings import MAX_TOKENS, accelerator

_MASKED_AFTER = 100.0  # seconds of silence, as in DeepEP


class Use(enum.Enum):
    """Calls of different uses never share a window."""

    COUNTS = enum.auto()
    COUNTED = enum.auto()  # the host has read every rank's counts, so no graph has captured the dispatch
    TOKENS = enum.auto()
    PACKED = enum.auto()
    DECODE = enum.auto()  # packed; this and the lanes are the low-latency mode, which graphs capture
    FIRST_LANE = enum.auto()
    SECOND_LANE = enum.auto()
    SHRINKING = enum.auto()


class Shapes(NamedTuple):
    device: torch.device
    num_experts: int
    hidden: int
    top_k: int
    dtype: torch.dtype


class Window(NamedTuple):
    ep: Buffer
    max_tokens: int


class Windows:
    """Making one is collective."""

    def __init__(self, group: Any) -> None:
        self.group = group if isinstance(group, Group) else init(group)
        hosts = self.group.share(socket.gethostname())
        self.servers = [
            [rank for rank, its in enumerate(hosts) if its == host] for host in dict.fromkeys(hosts)
        ]
        self._kept: dict[tuple[Use, Shapes], list[Window]] = {}
        self._is_closed = self.is_shrunk = False

    def get(self, use: Use, shapes: Shapes, tokens: int, own_tokens: int = 0) -> Window:
        """One for at least `tokens`, which all ranks pass alike. A new one also holds each `own_tokens`."""
        kept = self._kept.setdefault((use, shapes), [])
        # The first that fits, so that a rank that runs a step eagerly meets the peers that replay it.
        if window := next((each for each in kept if tokens <= each.max_tokens), None):
            return window
        self._check_growth(shapes.device, tokens)
        if kept:
            # This fails, where set-up would hang, if a peer's call still fits and is waiting there.
            kept[-1].ep.meet()
        size = max(1, *self.group.share(max(tokens, own_tokens)))
        if use is Use.COUNTED:
            size = 1 << (size - 1).bit_length()
            kept.clear()  # a handle keeps its own window alive
        elif kept:
            size = max(size, min(2 * kept[-1].max_tokens, MAX_TOKENS))
        # Set-up tries to allocate the capacity, which only the packed layout needs.
        capacity = None if use in (Use.PACKED, Use.DECODE, Use.COUNTS) else 1
        is_fixed = use in (Use.DECODE, Use.FIRST_LANE, Use.SECOND_LANE) and "route" not in variables()
        route = "fixed" if is_fixed else AUTO
        timeout = _MASKED_AFTER if use is Use.SHRINKING and "timeout" not in variables() else TEN_MINUTES
        ep = Buffer(
            self.group,
            max_tokens=size,
            capacity=capacity,
            route=route,
            timeout=timeout,
            name=use.name,
            **shapes._asdict(),
        )
        ep.on_failure(
            lambda text: logger().error("ubep's results are invalid from here on: %s", text),
            lambda _: "make a new deep_ep buffer on every rank, and capture any graphs again",
        )
        kept.append(Window(ep, size))
        return kept[-1]

    def close(self) -> None:
        self._is_closed = True
        for kept in self._kept.values():
            while kept:
                kept.pop().ep.close()

    def _check_growth(self, device: torch.device, tokens: int) -> None:
        if self._is_closed:
            raise ValueError("this deep_ep buffer is destroyed; make a new one")
        if self.is_shrunk:
            raise RuntimeError(
                "no window can be made once a rank is masked; run every shape once with all ranks"
            )
        if tokens > MAX_TOKENS:
            raise ValueError(f"a call for {tokens} tokens a rank is over the limit of {MAX_TOKENS}; split it")
        _, is_capturing = accelerator(variables().get("backend", "auto"), device) or (None, bool)
        if is_capturing():
            raise RuntimeError(
                f"a captured call needs a new window for {tokens} tokens a rank, and none can be made during "
                "graph capture; run the same call once before the capture"
            )
