"""Moves experts between ranks. The old weights are never written, and go once every rank has its new ones."""

import collections
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ubep import Group, all_to_all_single
from ubep.hf._exchange import Exchange
from ubep.hf._layers import Layer, Room
from ubep.hf._tables import Table


class _Copy(NamedTuple):
    expert: int
    source: int
    target: int


def move(exchange: Exchange, family: list[Layer], table: Table) -> None:
    """Gives `table` to layers that have the same one now. If it raises, they are as they were."""
    group, rounds = exchange.group, _rounds(family[0].table, table)
    rooms: list[Room] = []

    def make_room() -> None:
        done: set[nn.Parameter] = set()
        rooms.extend(layer.make_room(table[group.rank], done) for layer in family)

    group.on_every_rank(make_room, exchange.timeout)
    group.on_every_rank(lambda: _fill(group, rooms, rounds), exchange.timeout)
    for layer, room in zip(family, rooms, strict=True):
        for parameter in layer.own_parameters():
            parameter.grad = None
            # The backward pass of an earlier call would take the new experts for the old.
            torch.autograd.graph.increment_version(parameter)
        room.move_in()
        layer.hold(table, group.rank)
        layer.experts.num_experts = len(layer.held)
        exchange.follow_table(layer)


def _rounds(old: Table, new: Table) -> list[list[_Copy]]:
    """In a round a rank sends at most one expert and gets at most one, so nothing needs packing."""
    holders = collections.defaultdict(list)
    for rank, held in enumerate(old):
        for expert in held:
            holders[expert].append(rank)
    rounds = collections.defaultdict(list)
    sends: list[set[int]] = [set() for _ in old]
    for target, held in enumerate(new):
        gets: set[int] = set()
        for expert in sorted(set(held) - set(old[target])):
            source = min(holders[expert], key=lambda rank: len(sends[rank]))
            busy = gets | sends[source]
            free = min(set(range(len(busy) + 1)) - busy)
            rounds[free].append(_Copy(expert, source, target))
            gets.add(free)
            sends[source].add(free)
    return list(rounds.values())


@torch.inference_mode()  # in which any tensor can be written
def _fill(group: Group, rooms: list[Room], rounds: list[list[_Copy]]) -> None:
    for old, new in (weight for room in rooms for weight in room.weights):
        for copies in rounds:
            _swap(group, copies, old, new)


def _swap(group: Group, copies: list[_Copy], old: dict[int, Tensor], new: dict[int, Tensor]) -> None:
    sample = next(iter(old.values()))
    leaving, arriving = (sample.new_empty(0, *sample.shape[1:]) for _ in range(2))
    sent, received = [0] * group.size, [0] * group.size
    for expert, source, target in copies:
        if source == group.rank:
            leaving, sent[target] = old[expert], len(sample)
        if target == group.rank:
            arriving, received[source] = new[expert], len(sample)
    all_to_all_single(arriving, leaving, received, sent, group, route="direct")
