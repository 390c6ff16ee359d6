"""Which expert stands in each slot of each rank, and how a sender chooses among an expert's replicas."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ubep._checks import plain
from ubep.scheduler._fast import Ints
from ubep.scheduler._spread import fabric_of_ranks, home_ranks
from ubep.scheduler._topology import Topology

Array = TypeVar("Array", Ints, Tensor)

# As in common/replicas.h, which has the rule and the table's format.
PHASE_BITS, TOKEN_PHASES, _GOLDEN = 10, 425, 0x9E3779B9
# Of a list whose replicas get unequal shares.
_SHARES = 32


def contiguous(num_experts: int, ranks: int) -> Ints:
    """The default table."""
    homes = home_ranks(num_experts, ranks)
    table = np.full((ranks, -(-num_experts // ranks)), -1)
    table[homes, np.arange(num_experts) - homes.searchsorted(homes)] = np.arange(num_experts)
    return table


def check_table(given: Any, num_experts: int, ranks: int, slots: int | None = None) -> Ints:
    """A copy. It must have so many `slots` a rank, if that is given."""
    wanted = f"[{ranks}, {slots or 'slots'}], a row of expert ids for each rank, with -1 for an empty slot"
    try:
        table = np.array(plain("placement", given).cpu().numpy() if isinstance(given, Tensor) else given)
    except ValueError:
        raise ValueError(f"placement has rows of different lengths; it must be {wanted}") from None
    if table.ndim != 2 or len(table) != ranks or table.shape[1] != (slots or max(table.shape[1], 1)):
        raise ValueError(f"placement has shape {list(table.shape)}; it must be {wanted}")
    if table.dtype.kind not in "iu":
        raise TypeError(f"placement holds {table.dtype}; it must hold integers")
    for rank, slot in np.argwhere((table < -1) | (table >= num_experts))[:1]:
        raise ValueError(
            f"placement[{rank}][{slot}] is {table[rank, slot]}; "
            f"use 0 to {num_experts - 1}, or -1 for an empty slot"
        )
    if missing := np.setdiff1d(np.arange(num_experts), table).tolist():
        more = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise ValueError(f"placement omits expert {missing[0]}{more}; give every expert a slot")
    return table.astype(np.int64)


def choices(held: Ints, num_ids: int, rank: int, holders: Ints, topology: Topology | None = None) -> Ints:
    """A sender's table. `held` has the expert in each slot, and `holders` its rank.

    Only the network makes a replica far. A sender that preferred its own rank's would unbalance the load
    whenever the ranks have unequal batches.
    """
    by_id = np.argsort(held, kind="stable")
    replicas = np.split(by_id, held[by_id].searchsorted(np.arange(num_ids)))[1:]
    fabrics = None if topology is None else fabric_of_ranks(topology)
    lists = [np.zeros(1, np.int64)]
    for expert, slots in enumerate(replicas):
        if len(slots) > 1:
            slots = np.tile(_turns(slots, holders[slots], rank, fabrics), 2)
        lists.append((slots if len(slots) else np.full(1, -1)) - expert)
    lists.append(np.full(1, len(held) - num_ids))
    lengths = np.array([len(each) for each in lists])
    starts = 2 * len(lists) + lengths.cumsum() - lengths
    return np.concatenate([lengths // 2, starts << PHASE_BITS, *lists])


def _turns(slots: Ints, holders: Ints, rank: int, fabrics: Ints | None) -> Ints:
    """The replicas, each as often as its share of this rank's tokens. Each rank starts with another."""
    if fabrics is None or len(set(fabrics[holders])) == 1:
        return np.roll(slots, -rank)
    # In parts of all the tokens: a fabric's replicas serve it as far as their even share goes, and what is
    # left of that serves the fabrics that have too few.
    sent = np.bincount(fabrics) * len(slots)
    served = np.bincount(fabrics[holders], minlength=len(sent)) * len(fabrics)
    spare, own = (served - sent).clip(0), fabrics[rank]
    shares = spare * max(sent[own] - served[own], 0)
    shares[own] = min(sent[own], served[own]) * max(spare.sum(), 1)
    ends = (
        shares[fabrics[holders]] * (_SHARES * len(slots) * len(fabrics)) // served[fabrics[holders]]
    ).cumsum()
    members = np.flatnonzero(fabrics == own)
    place = int(members.searchsorted(rank))
    positions = (np.arange(_SHARES) * len(members) + place + 0.5) / (_SHARES * len(members))
    turns: Ints = slots[ends.searchsorted(positions * ends[-1])]
    return np.roll(turns, -place * _SHARES // len(members))


def most_choice_words(num_ids: int, slots: int | None, spans_fabrics: bool = False) -> int:
    """`slots` is None where each expert has exactly one."""
    return 3 * (num_ids + 2) + 2 * (slots or 0) * (_SHARES // 2 if spans_fabrics else 1)


def choose(table: Array, num_ids: int, ids: Array, call: Any) -> Array:
    """The slot for each of a dispatch's ids. `call` is its number, and may be a tensor too."""
    tokens = np.arange(len(ids)) if isinstance(ids, np.ndarray) else torch.arange(len(ids), device=ids.device)
    # The product of the low 31 bits fits in 63, and bit 31 only flips itself.
    hashed = ((call & 2**31 - 1) * _GOLDEN + (call & 2**31) & 2**32 - 1) >> 32 - PHASE_BITS
    phases = (tokens * TOKEN_PHASES + hashed & (1 << PHASE_BITS) - 1)[:, None]
    entries = ids.clip(-1, num_ids) + 1
    chosen: Array = ids + table[phases * table[entries] + table[entries + num_ids + 2] >> PHASE_BITS]
    return chosen
