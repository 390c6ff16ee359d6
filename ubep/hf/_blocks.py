"""Collective blocks, and the turns that other sharded models take inside them.

A rank can wait in one buffer only. So in a block the ranks meet in the buffer of the outer model, which
opened it. A rank that reaches a layer of an inner model asks there for that model's turn, and all of its
ranks go over to its buffer. They return when each needs something else or has used the turn up.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ubep._checks import plain
from ubep._torch_state import neutral
from ubep.hf import _training
from ubep.hf._exchange import Exchange, Tokens, describe

_Function = TypeVar("_Function", bound=Callable[..., object])


def _untraced(function: _Function) -> _Function:
    """torch.compile must not trace into the buffer."""
    return cast(_Function, torch.compiler.disable(function))


class _Block:
    """The outermost call or `serving` block, with everything that is called inside it."""

    def __init__(self, outer: Exchange) -> None:
        self.outer = outer
        self._inner: Exchange | None = None  # whose turn it is
        self._rounds_left = 0

    def route(
        self, exchange: Exchange, layer: int, tokens: Tokens, gradients: bool, autocast: torch.dtype | None
    ) -> Tensor:
        if exchange is not self._inner or not self._rounds_left:
            self._end_turn()
            if exchange is not self.outer:
                self.outer.await_turn(exchange)
                self._inner, self._rounds_left = exchange, exchange.rounds_per_turn
        self._rounds_left -= 1
        return exchange.route(layer, tokens, autocast, gradients)

    def refuse(self, inner: Exchange) -> NoReturn:
        """Its ranks outside this block could not tell a turn from a whole call."""
        error = ValueError(
            f"a sharded {inner.name} was called inside a call or serving block of a sharded "
            f"{self.outer.name} (as its assistant_model, for instance), whose group lacks "
            f"{len(inner.processes - self.outer.processes)} of its {len(inner.processes)} ranks; shard both "
            "on one group, or put the calls in ubep.hf.serving of a model that is on all of their ranks"
        )
        self._end_turn()
        self.outer.stop(describe(error), refused=inner.key)
        raise error

    def end(self, error: str | None) -> None:
        try:
            self._end_turn(error)
        finally:
            self.outer.finish(error)

    def _end_turn(self, error: str | None = None) -> None:
        inner, self._inner = self._inner, None
        if inner:
            self.outer.serve_turn(inner, error)


class _Entry(NamedTuple):
    thread: int
    exchange: Exchange
    block: _Block


_entries: list[_Entry] = []  # the calls and serving blocks that this process is in


@contextmanager
def serving(*exchanges: Exchange) -> Iterator[None]:
    """Leaving the outermost block serves the other ranks until they have left theirs."""
    with ExitStack() as stack:
        for exchange in exchanges:
            stack.enter_context(_inside(exchange))
        yield


def meet_outside_calls(exchange: Exchange, what: str) -> None:
    """A rank that is in a block cannot tell whether the others are, so they hear of it through the buffer."""
    thread = threading.get_ident()
    is_inside = any(entry.thread == thread or entry.exchange is exchange for entry in _entries.copy())
    with _inside(exchange):
        if is_inside:
            raise ValueError(f"{what} was called inside a call or serving block; call it between them")


@_untraced
def route(exchange: Exchange, index: int, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """Gives each token the weighted sum of its experts, wherever they are."""
    layer = exchange.layers[index]
    with _inside(exchange) as block:
        if any(unpack_dual(t).tangent is not None for t in (x, weights)):
            raise ValueError(f"{layer.name} is sharded and gives no gradients in forward mode; use backward")
        gradients = torch.is_grad_enabled() and any(
            t.requires_grad for t in (x, weights, *layer.experts.parameters())
        )
        device = layer.weight.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        with block.outer.lock, neutral():
            given = {"the input": x, "the choice of experts": expert_ids, "the routing weight": weights}
            with torch.set_grad_enabled(gradients):
                tokens = Tokens(*(_plain(f"{what} of {layer.name}", t) for what, t in given.items()))
            if gradients:
                tokens = _training.prepare(layer, tokens, exchange.group.size)
            return block.route(exchange, index, tokens, gradients, autocast)


@contextmanager
def _inside(exchange: Exchange) -> Iterator[_Block]:
    entry = _enter(exchange)
    try:
        yield entry.block
    except BaseException as error:
        # The caller's own exception says more than a failure to report it.
        with suppress(Exception):
            _leave(entry, describe(error))
        raise
    _leave(entry, None)


@_untraced
def _enter(exchange: Exchange) -> _Entry:
    """Joins this thread's block, or else the one in which another thread has this model."""
    thread, entries = threading.get_ident(), _entries.copy()
    joined = [e for e in entries if e.thread == thread] or [e for e in entries if e.exchange is exchange]
    block = joined[0].block if joined else _Block(exchange)
    if not exchange.processes <= block.outer.processes:
        with block.outer.lock, neutral():
            block.refuse(exchange)
    _entries.append(entry := _Entry(thread, exchange, block))
    return entry


@_untraced
def _leave(entry: _Entry, error: str | None) -> None:
    with entry.block.outer.lock:
        _entries.remove(entry)
        if all(other.block is not entry.block for other in _entries.copy()):
            with neutral():
                entry.block.end(error)


def _plain(name: str, tensor: Tensor) -> Tensor:
    if (tensor := plain(name, tensor)).is_meta:
        raise TypeError(f"{name} is a meta tensor, without plain storage; pass one that has values")
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
