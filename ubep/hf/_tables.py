"""Which of a layer's experts each rank holds, and which copy of an expert a token goes to."""

import collections
import itertools

import torch
from torch import Tensor

Table = list[list[int]]
"""Each rank's experts, in rising order. Every expert has a rank, and every rank has an expert."""


def contiguous(experts: int, ranks: int) -> Table:
    if experts < ranks:
        return [[rank % experts] for rank in range(ranks)]
    size, longer = divmod(experts, ranks)
    starts = [rank * size + min(rank, longer) for rank in range(ranks + 1)]
    return [list(range(start, end)) for start, end in itertools.pairwise(starts)]


def end_to_end(table: Table) -> list[int]:
    return list(itertools.chain.from_iterable(table))


def replicas(table: Table) -> list[int]:
    """How many ranks hold each expert."""
    counts = collections.Counter(end_to_end(table))
    return [counts[expert] for expert in range(len(counts))]


def places(table: Table, stride: int) -> list[int]:
    """`rank * stride + slot` of every copy, by expert and then by rank."""
    found = ((e, rank * stride + slot) for rank, held in enumerate(table) for slot, e in enumerate(held))
    return [place for _, place in sorted(found)]


class Turns:
    """Gives an expert's tokens to its replicas in turn, going on from one batch to the next."""

    def __init__(self, table: Table, rank: int) -> None:
        # One more expert stands for the unused slots.
        self._replicas = torch.tensor([*replicas(table), 1])
        self._rank, self._sent = rank, torch.zeros_like(self._replicas)

    def choose(self, expert_ids: Tensor, repeatable: bool) -> Tensor:
        """Turns experts into indices of `places`. Activation checkpointing needs a `repeatable` choice."""
        device, experts = expert_ids.device, len(self._replicas)
        self._replicas, self._sent = self._replicas.to(device), self._sent.to(device)
        numbers = torch.arange(experts + 1, device=device)
        ids, order = numbers[:-1][expert_ids].flatten().sort(stable=True)
        starts = torch.searchsorted(ids, numbers)
        turns = torch.arange(self._rank, self._rank + len(ids), device=device) - starts[ids]
        if not repeatable:
            turns += self._sent[ids]
            self._sent += starts.diff()
        firsts = self._replicas.cumsum(0) - self._replicas
        chosen = firsts[ids] + turns % self._replicas[ids]
        return torch.empty_like(chosen).index_copy_(0, order, chosen).view(expert_ids.shape)
