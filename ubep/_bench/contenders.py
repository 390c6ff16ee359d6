"""What the benchmark times, and the checks on what each contender returns."""

from collections.abc import Sequence
from typing import Any

import torch

from ubep import reference
from ubep._bench import workload
from ubep._bench.baseline import Baseline
from ubep._bench.workload import NUM_BATCHES, Batch, Shape


class Case:
    """One shape's batches in one row format, with the results that this rank should get."""

    def __init__(
        self, everyone: Sequence[Sequence[Batch]], shape: Shape, rank: int, quant: str | None
    ) -> None:
        self.quant = quant
        self.shape = shape
        self.rank = rank
        self.everyone = everyone
        self.batches = [batches[rank] for batches in everyone]
        self.combined = [workload.combined(batch, quant, with_gain=False) for batch in self.batches]
        # Dequantising is the experts' work and is not timed, so their output is made beforehand.
        self.dequantized: list[torch.Tensor] = []

    def check(self, contenders: Sequence["RoundTrip"]) -> None:
        """Run every batch through each contender, with experts that differ. Collective."""
        for index, batches in enumerate(self.everyone):
            xs, ids = [batch.x for batch in batches], [batch.expert_ids for batch in batches]
            want = reference.dispatch(xs, ids, self.shape.num_experts, self.rank, quant=self.quant)
            rows = workload.dequantize(want.x, want.scales, self.shape.dtype)
            local = len(want.counts)
            experts = (torch.arange(local) + self.rank * local).repeat_interleave(want.counts)
            y = rows * workload.gain(experts, rows.dtype)
            batch = self.batches[index]
            combined = workload.combined(batch, self.quant, with_gain=True)
            for contender in contenders:
                got = contender.ep.dispatch(batch.x, batch.expert_ids, quant=self.quant)
                out = contender.ep.combine(y, got.handle, batch.weights)
                contender.right &= _same_dispatch(got, want) and contender.matches(out, combined, batch)
            if self.quant:
                self.dequantized.append(rows)


class RoundTrip:
    """Dispatch, then combine, through a Buffer or a Baseline."""

    def __init__(self, name: str, ep: Any, case: Case) -> None:
        self.name = name
        self.ep = ep
        self.case = case
        self.quant = case.quant
        self.right = True
        self._is_baseline = isinstance(ep, Baseline)
        self.protocol: str | None = None if self._is_baseline else ep.protocol

    def call(self, index: int) -> torch.Tensor:
        x, expert_ids, weights = self.case.batches[index]
        got = self.ep.dispatch(x, expert_ids, quant=self.quant)
        y = self.case.dequantized[index] if self.quant else got.x
        out: torch.Tensor = self.ep.combine(y, got.handle, weights)
        return out

    def check(self, index: int, out: torch.Tensor) -> None:
        self.right &= self.matches(out, self.case.combined[index], self.case.batches[index])

    def matches(self, out: torch.Tensor, want: torch.Tensor, batch: Batch) -> bool:
        if not self._is_baseline:
            return _same_bits(out, want)
        # embedding_bag rounds the weights to the rows' type and adds in its own way. No row exceeds 1.
        limits = torch.finfo(out.dtype)
        slack = (batch.weights.abs() + limits.tiny).sum(1) * limits.eps * (2 + batch.weights.shape[1] / 8)
        return out.shape == want.shape and bool(((out - want).abs_().amax(1) <= slack).all())


class PlainCopy:
    """The yardstick: `tokens * top_k` rows copied once, between tensors that already exist."""

    name = "copy"
    protocol = quant = None

    def __init__(self, shape: Shape) -> None:
        self._source = torch.ones(shape.tokens * shape.top_k, shape.hidden, dtype=shape.dtype)
        self._target = torch.zeros_like(self._source)
        self.right = True

    def call(self, index: int) -> torch.Tensor:
        return self._target.copy_(self._source)

    def check(self, index: int, out: torch.Tensor) -> None:
        self.right &= _same_bits(out[-1], self._source[-1])


def rows_needed(everyone: Sequence[Sequence[Batch]], shape: Shape) -> torch.Tensor:
    """Return the rows that each rank receives in each batch, as `[batches, ranks]`."""
    ranks = len(everyone[0])
    ids = [torch.cat([batch.expert_ids for batch in everyone[index]]) for index in range(NUM_BATCHES)]
    return torch.stack([(i.view(-1) // (shape.num_experts // ranks)).bincount(minlength=ranks) for i in ids])


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[b.itemsize]
    return a.dtype == b.dtype and torch.equal(a.view(bits), b.view(bits))


def _same_dispatch(got: Any, want: Any) -> bool:
    rows = len(want.x)
    return (
        _same_bits(got.counts, want.counts)
        and _same_bits(got.x[:rows], want.x)
        and (want.scales is None or _same_bits(got.scales[:rows], want.scales))
    )
