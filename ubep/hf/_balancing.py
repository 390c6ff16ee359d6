"""Plans each layer's table from the rows that its experts have had."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ubep import Topology
from ubep._checks import whole_number
from ubep.hf import _state, _training
from ubep.hf._exchange import Exchange
from ubep.hf._layers import Layer, check_loaded
from ubep.hf._moving import move
from ubep.hf._tables import Table, replicas
from ubep.scheduler import place_experts

_Rows = list[list[int]]  # of each rank's slots


class Placement(NamedTuple):
    """What `rebalance` did to a layer. A load is the busiest rank's rows over the mean."""

    table: Tensor  # int64 [ranks, slots] of expert ids, with -1 for an empty slot
    before: float  # as counted
    after: float  # had the same tokens met the new table
    moved: int  # experts that were copied to a rank


def rebalance(exchange: Exchange, slots: int | None) -> dict[str, Placement]:
    group, layers, families = exchange.group, exchange.layers, _families(exchange.layers)
    _state.agree(
        group, lambda: _check(families, slots), "make the same calls on every rank", exchange.timeout
    )
    counted = group.share([layer.rows for layer in layers], exchange.timeout)
    rows = {layer: [each[index] for each in counted] for index, layer in enumerate(layers)}
    tables = []
    for family in families:
        load = torch.stack([_load(layer, rows[layer]) for layer in family]).sum(0)
        tables.append(_plan(family[0].table, load, slots, exchange.topology))
    exchange.make_slots(max(len(held) for table in tables for held in table))
    done: dict[Layer, Placement] = {}
    for family, table in zip(families, tables, strict=True):
        done |= {layer: _report(layer, rows[layer], table) for layer in family}
        if table != family[0].table:
            move(exchange, family, table)
    for layer in layers:
        layer.rows = [0] * len(layer.held)
    return {layer.name: done[layer] for layer in layers}


def _families(layers: list[Layer]) -> list[list[Layer]]:
    """Layers that are tied by a parameter need the same table."""
    families: list[list[Layer]] = []
    for layer in layers:
        own = set(layer.stacks())
        tied = [family for family in families if any(own.intersection(each.stacks()) for each in family)]
        families = [family for family in families if family not in tied]
        families.append([*(each for family in tied for each in family), layer])
    return families


def _check(families: list[list[Layer]], slots: int | None) -> list[str]:
    layers = [layer for family in families for layer in family]
    check_loaded(layers)
    for layer in layers:
        layer.check()
        _training.refuse_to_move(layer)
    lines = [f"called rebalance with slots={slots if slots is None else whole_number('slots', slots)}"]
    lines += (f"one table for {' and '.join(layer.name for layer in family)}" for family in families)
    return lines + [f"{layer.name} in {layer.dtypes()} on {layer.weight.device.type}" for layer in layers]


def _load(layer: Layer, rows: _Rows) -> Tensor:
    load = [0] * layer.num_experts
    for held, counts in zip(layer.table, rows, strict=True):
        for expert, count in zip(held, counts, strict=True):
            load[expert] += count
    return torch.tensor(load)


def _plan(old: Table, load: Tensor, slots: int | None, topology: Topology | None) -> Table:
    ranks, experts = len(old), len(load)
    least = -(-experts // ranks)
    slots = least if slots is None else whole_number("slots", slots)
    if slots == least and experts >= ranks:
        # Idle stand-ins take the spare slots, since experts with replicas cannot be trained.
        load = torch.cat([load if load.any() else load + 1, load.new_zeros(ranks * slots - experts)])
    elif not load.any() and max(map(len, old)) <= slots:
        return old
    placed = place_experts(load, ranks, slots, topology=topology, previous=_padded(old))
    table = [sorted(expert for expert in held if 0 <= expert < experts) for held in placed.tolist()]
    for held in table:
        if not held:
            held.append(max(table, key=len).pop())
    return table


def _padded(table: Table) -> Tensor:
    slots = max(map(len, table))
    return torch.tensor([held + [-1] * (slots - len(held)) for held in table])


def _report(layer: Layer, rows: _Rows, table: Table) -> Placement:
    shares = (_load(layer, rows).double() / torch.tensor(replicas(table))).tolist()
    expected = [sum(shares[expert] for expert in held) for held in table]
    moved = sum(len(set(new) - set(old)) for old, new in zip(layer.table, table, strict=True))
    return Placement(_padded(table), _busiest([sum(each) for each in rows]), _busiest(expected), moved)


def _busiest(rows: Sequence[float]) -> float:
    return max(rows) * len(rows) / sum(rows) if any(rows) else 1.0
