"""Keeps the ranks of a sharded model in step, whatever each of them is running.

A round is dispatch, experts, combine, for one layer and one autocast state on all ranks. Every rank expects
the same round next: the layer that followed the last layer before, in the last round's autocast state.
While that suits everybody, rounds are all that happens.

Each rank has one extra expert, the bell. A rank that the expected round does not suit (it is at another
layer or model, has too many tokens, has finished or has raised) sends a token to every bell in place of its
own tokens. All ranks see that in their counts, drop the round, and tell each other on the host what they
need. So ranks wait for each other only in the buffer, which notices a peer that has gone.

The backward pass has no bell. So a round with gradients is never expected, and runs only when all ranks have
said that they need just that round.
"""

from __future__ import annotations

import itertools
import operator
import os
import threading
import uuid
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ubep import Buffer, CommError, Dispatched, Group, Topology, reference
from ubep._environment import with_defaults
from ubep.hf._layers import DTYPES, Layer
from ubep.hf._tables import places

# Longer inputs take several rounds, so a buffer's size does not depend on the prompts.
ROUND_TOKENS = 512
# After so many forward passes a model's turn ends, so that ranks which wait for another model get theirs.
TURN_PASSES = 16

_AUTOCASTS = {str(dtype): dtype for dtype in DTYPES}
_IMPORT_ID = uuid.uuid4().hex  # tells apart processes that have the same number on two hosts
_exchanges: weakref.WeakValueDictionary[str, Exchange] = weakref.WeakValueDictionary()


class Tokens(NamedTuple):
    x: Tensor
    expert_ids: Tensor
    weights: Tensor


class _Need(NamedTuple):
    """What a rank tells the others after the bell. Without a model, it has finished."""

    model: str = ""  # an exchange's key; the next seven are for this exchange only
    layer: int = 0
    num_tokens: int = 0
    top_k: int = 1
    autocast: str = ""
    mixed: bool = False  # under autocast, with values that the experts' dtype may not hold
    moved: bool = False
    gradients: bool = False
    error: str | None = None
    refused: str = ""  # the key of a model whose ranks must hear of the error too


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class Exchange:
    """One rank's end of a sharded model: one buffer, wide enough for every layer, and what comes next.

    It must be made and called under `neutral`.
    """

    def __init__(self, name: str, layers: list[Layer], group: Group, options: dict[str, Any]) -> None:
        self.name, self.layers = name, layers
        self.rounds_per_turn = TURN_PASSES * len(layers)
        self.lock = threading.RLock()
        self._options = dict(options)
        self._quant: str | None = self._options.pop("quant")
        self._hidden = max(layer.hidden for layer in layers)
        self.topology: Topology | None = options["topology"]
        self._max_tokens = max(ROUND_TOKENS, group.size)
        self._successor = [*range(1, len(layers)), 0]
        self._last = len(layers) - 1
        self._autocast = ""
        self._failure: CommError | None = None
        self._recorded: set[Buffer] = set()  # a backward pass may still need them
        # Only the routers know top_k, and each architecture's differently: the first layer to run tells.
        self._open(group, top_k=1, mixed=False, slots=max(len(layer.table[0]) for layer in layers))
        self.timeout: float = with_defaults(options | {"sms": None, "device": None})[0]["timeout"]
        # Messages in calls must not meet those of a model that another thread runs on the same group.
        self.group = group.duplicate()
        identities = self.group.share([uuid.uuid4().hex, f"{_IMPORT_ID}/{os.getpid()}"])
        self.key: str = identities[0][0]
        self.processes = {process for _, process in identities}
        self._last_model = self.key
        if self._quant is not None:
            self._ring()  # the buffer refuses a format that it lacks
        _exchanges[self.key] = self

    def route(self, layer: int, tokens: Tokens, autocast: torch.dtype | None, gradients: bool) -> Tensor:
        """Gives each token the weighted sum of its experts, computed under this rank's autocast."""
        x, top_k, dtype = tokens.x, tokens.expert_ids.shape[1], self.layers[0].dtype
        mixed = autocast is not None and dtype != torch.float32 and {x.dtype, autocast} != {dtype}
        moved = (dtype, self.layers[0].weight.device) != self._made_for
        need = _Need(self.key, layer, len(x), top_k, str(autocast or ""), mixed, moved, gradients)
        if turns := self.layers[layer].turns:  # here, since a round that is dropped must not use up a turn
            tokens = tokens._replace(expert_ids=turns.choose(tokens.expert_ids, repeatable=gradients))
        out = self._take_part(need, tokens)
        assert out is not None
        with torch.set_grad_enabled(gradients):
            return out[:, : x.shape[1]].to(x.dtype).contiguous()

    def make_slots(self, slots: int) -> None:
        """Lets a rank hold so many of a layer's experts. Collective."""
        if slots > self._bell:
            self._reopen(self._top_k, self._mixed, slots)

    def follow_table(self, moved: Layer) -> None:
        self._buffer_ids[self.layers.index(moved)] = self._ids_for(moved)

    def await_turn(self, inner: Exchange) -> None:
        """Returns when all ranks of `inner` are going over to its buffer."""
        self._take_part(_Need(inner.key))

    def serve_turn(self, inner: Exchange, error: str | None = None) -> None:
        """Serves `inner` until its turn ends. If it fails, the ranks that wait here must not wait on."""
        try:
            inner.finish()
        except Exception as failure:
            self.stop(error or describe(failure))
            raise

    def finish(self, error: str | None = None) -> None:
        """Serves the other ranks until they have finished too, or tells them of `error`."""
        with self.lock:
            try:
                self._take_part(_Need(error=error))
            except Exception as failure:
                if not isinstance(failure, CommError):  # this rank's experts raised, on the others' rows
                    self.stop(describe(failure))
                raise
            finally:
                self._failure = None
                self._last = len(self.layers) - 1

    def stop(self, error: str, refused: str = "") -> None:
        """Makes the rest of the block raise on every rank."""
        with suppress(Exception):
            self._take_part(_Need(error=error, refused=refused))

    def _take_part(self, need: _Need, tokens: Tokens | None = None) -> Tensor | None:
        """Does what the ranks agree on until `need` is met."""
        with self.lock:
            if self._failure:
                raise self._failure
            expected = (need.layer, need.autocast) == (self._successor[self._last], self._autocast)
            fits = need.num_tokens <= self._max_tokens and self._holds(need)
            if tokens and expected and fits and not need.gradients:
                out = self._round(need.layer, self._pack(need.layer, tokens))
            else:
                out = self._ring()
            while out is None:
                needs = self._gather(need)
                model = self._next_model(needs)
                if model == self.key:
                    out = self._run_earliest_layer(need, needs, tokens)
                    if out is None:
                        self._follow(need)
                elif model == need.model:
                    break
                else:
                    if inner := _exchanges.get(model):
                        self.serve_turn(inner)
                    self._ring()
            return out

    def _next_model(self, needs: list[_Need]) -> str:
        """The models that ranks need take turns. Gives no model once all ranks have finished."""
        models = sorted({other.model for other in needs if other.model})
        if not models:
            return ""
        self._last_model = next((model for model in models if model > self._last_model), models[0])
        return self._last_model

    def _follow(self, need: _Need) -> None:
        """Serves the expected rounds up to the next bell, and rings it when `need` has waited enough."""
        rounds = 0 if need.model == self.key else self.rounds_per_turn
        for _ in range(rounds) if need.model else itertools.count():
            if self._round(self._successor[self._last], self._no_tokens) is None:
                return
        self._ring()

    def _round(self, layer: int, tokens: Tokens, bound: int | None = None) -> Tensor | None:
        """Gives None, on every rank, if any rank rang the bell."""
        got = self.buffer.dispatch(tokens.x, tokens.expert_ids, quant=self._quant, max_tokens=bound)
        counts = got.counts.tolist()
        if counts[self._bell]:
            return None
        experts = self.layers[layer]
        experts.rows = list(map(operator.add, experts.rows, counts))
        rows, shares = self._rows(got, sum(counts)), got.counts[: len(experts.held)]
        if len(rows):
            rows = self._compute(experts, rows, shares)
        elif torch.is_grad_enabled():
            # Experts without rows get a gradient of zeros, as in the whole model, from a row that is dropped.
            shares = pad(shares.new_ones(1), (0, len(shares) - 1))
            rows = self._compute(experts, pad(rows, (0, 0, 0, 1)), shares)[:0]
        self._last, self._last_model = layer, self.key
        return self.buffer.combine(rows, got.handle, tokens.weights)

    def _rows(self, got: Dispatched, count: int) -> Tensor:
        dtype = self._no_tokens.x.dtype
        if got.scales is None:
            return got.x[:count]
        if torch.is_grad_enabled():  # it has a gradient, but converts the unused rows too
            return got.dequantize(dtype)[:count]
        return reference.dequantize(got.x[:count], got.scales[:count], dtype)

    def _compute(self, layer: Layer, rows: Tensor, counts: Tensor) -> Tensor:
        rows = rows[:, : layer.hidden]
        if not self._autocast:
            return self._widen(layer.compute(rows.to(layer.dtype), counts))
        # The cache of cast weights is the caller's, and does not tell one dtype from another.
        with torch.autocast(rows.device.type, _AUTOCASTS[self._autocast], cache_enabled=False):
            return self._widen(layer.compute(rows, counts))

    def _ring(self) -> Tensor | None:
        return self._round(self._last, self._bell_tokens)

    def _gather(self, need: _Need) -> list[_Need]:
        needs = list(map(_Need._make, self.group.share([*need], self.timeout)))
        if ranks := [rank for rank, other in enumerate(needs) if other.error]:
            errors = "; ".join(f"rank {rank} raised {needs[rank].error}" for rank in ranks)
            self._failure = CommError(f"the sharded model stopped because {errors}", ranks=ranks)
            for key, error in sorted({other.refused: other.error for other in needs}.items()):
                if refused := _exchanges.get(key):
                    with suppress(CommError):
                        refused.finish(error)
            raise self._failure
        rounds = [self._describe(other) for other in needs]
        if any(other.gradients for other in needs) and len(set(rounds)) > 1:
            rank = next(rank for rank, other in enumerate(rounds) if other != rounds[0])
            self._failure = CommError(
                f"rank 0 {rounds[0]} where rank {rank} {rounds[rank]}; to train, make the same calls on "
                "every rank, and otherwise call the model under torch.no_grad()",
                ranks=[0, rank],
            )
            raise self._failure
        return needs

    def _describe(self, need: _Need) -> str:
        if need.model != self.key:
            return "is in another model" if need.model else "has finished"
        autocast = need.autocast and f" under autocast to {need.autocast}"
        return f"runs {self.layers[need.layer].name} with{'out' * (not need.gradients)} gradients{autocast}"

    def _run_earliest_layer(self, need: _Need, needs: list[_Need], tokens: Tokens | None) -> Tensor | None:
        """Runs the earliest layer that any rank needs, so that it catches up. Gives None if ours is later."""
        needs = [other for other in needs if other.model == self.key]
        layer = min(other.layer for other in needs)
        self._successor[self._last] = layer
        if not all(map(self._holds, needs)):
            top_k = max(self._top_k, *(other.top_k for other in needs))
            mixed = any(other.mixed for other in needs) or (self._mixed and not any(n.moved for n in needs))
            self._reopen(top_k, mixed, self._bell)
        if need.gradients:
            self._recorded.add(self.buffer)
        needs = [other for other in needs if other.layer == layer]
        out = None
        for autocast in sorted({other.autocast for other in needs}):
            self._autocast = autocast
            most = max(other.num_tokens for other in needs if other.autocast == autocast)
            if tokens and (need.layer, need.autocast) == (layer, autocast):
                with torch.set_grad_enabled(need.gradients):
                    out = self._run_layer(need, layer, self._pack(layer, tokens), most)
            else:
                self._run_layer(need, layer, self._no_tokens, most)
        return out

    def _run_layer(self, need: _Need, layer: int, tokens: Tokens, most_tokens: int) -> Tensor:
        outs = []
        # With gradients, unused rows take time. A bell must still fit.
        bound = min(max(most_tokens, self.group.size), self._max_tokens) if need.gradients else None
        for start in range(0, max(1, most_tokens), self._max_tokens):
            out = self._round(layer, Tokens(*(t[start : start + self._max_tokens] for t in tokens)), bound)
            if out is None:
                self._gather(need)  # raises with the other rank's reason
                raise CommError(f"a rank broke off in the middle of {self.layers[layer].name}")
            outs.append(out)
        return torch.cat(outs)

    def _pack(self, layer: int, tokens: Tokens) -> Tokens:
        """Turns a layer's tokens into the buffer's dtype, width, slots and expert numbers."""
        expert_ids, weights = self._buffer_ids[layer][tokens.expert_ids], tokens.weights
        if spare := self._top_k - expert_ids.shape[1]:
            expert_ids, weights = pad(expert_ids, (0, spare), value=-1), pad(weights, (0, spare))
        return Tokens(self._widen(tokens.x), expert_ids, weights)

    def _widen(self, x: Tensor) -> Tensor:
        spare = self._hidden - x.shape[1]
        return (pad(x, (0, spare)) if spare else x).to(self._no_tokens.x.dtype)

    def _holds(self, need: _Need) -> bool:
        """Whether the buffer suits `need`. It does not once `model.to` has moved the experts."""
        return need.top_k <= self._top_k and (self._mixed or not need.mixed) and not need.moved

    def _ids_for(self, layer: Layer) -> Tensor:
        # The last entry serves routers that mark an unused slot with num_experts or -1.
        return torch.tensor([*places(layer.table, self._bell + 1), -1], device=self._made_for[1])

    def _reopen(self, top_k: int, mixed: bool, slots: int) -> None:
        outgrown = self.buffer
        self._open(self.group, top_k, mixed, slots)
        if outgrown not in self._recorded:
            outgrown.close()

    def _open(self, group: Group, top_k: int, mixed: bool, slots: int) -> None:
        ranks, stride = group.size, slots + 1
        made_for = own_dtype, device = self.layers[0].dtype, self.layers[0].weight.device
        dtype = torch.float32 if mixed else own_dtype
        self.buffer = Buffer(
            group,
            num_experts=ranks * stride,
            hidden=self._hidden,
            top_k=top_k,
            max_tokens=self._max_tokens,
            dtype=dtype,
            device=device,
            capacity=ranks * self._max_tokens * top_k,  # some routers repeat an expert within a token
            **self._options,
        )
        self._top_k, self._mixed, self._made_for, self._bell = top_k, mixed, made_for, slots
        self._buffer_ids = [self._ids_for(layer) for layer in self.layers]
        ids = torch.arange(ranks * stride, device=device).view(ranks, stride)
        bells = pad(ids[:, -1:], (0, top_k - 1), value=-1)
        x = ids.new_zeros(ranks, self._hidden, dtype=dtype)
        self._bell_tokens = Tokens(x, bells, x.new_zeros(bells.shape))
        self._no_tokens = Tokens(*(t[:0] for t in self._bell_tokens))
