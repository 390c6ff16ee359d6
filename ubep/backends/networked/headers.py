"""What a rank tells all others when a call starts, and the faults that every rank then finds alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ubep.backends._abi import constants
from ubep.backends._call import Call
from ubep.backends._faults import Fault
from ubep.backends._layouts import PADDED
from ubep.backends.networked.memory import Words
from ubep.scheduler._fast import Ints
from ubep.scheduler._plan import Plan

# A header's first words. The engine's own follow.
SIGNATURE, KIND, GOT, EXPECTED, TOKENS, BOUND, CAPACITY, PADDED_ROWS, WORDS = range(9)


class Mistake(NamedTuple):
    """One that a rank has found in its own arguments."""

    kind: int = 0
    got: int = 0
    expected: int = 0


def header(call: Call, signature: int, mistake: Mistake, most_tokens: int) -> list[int]:
    layout = call.layout
    padded_rows = layout.shape[1] if layout.kind == PADDED else -1
    return [signature, *mistake, most_tokens, layout.max_tokens, layout.capacity, padded_rows]


def id_limit(call: Call, num_experts: int) -> int:
    return num_experts + call.extras.zero_experts + call.extras.copy_experts + call.extras.const_experts


def bad_id(ids: Words, call: Call, num_experts: int) -> Mistake:
    limit = id_limit(call, num_experts)
    if not ids.size or (ids.min() >= -1 and ids.max() < limit):
        return Mistake()
    slot = int(((ids < -1) | (ids >= limit)).argmax())
    return Mistake(constants.UBEP_BAD_EXPERT, int(ids.flat[slot]), slot)


def find_disagreement(here: Fault, told: Ints) -> Fault | None:
    """`here` has this rank and its call."""
    rows: list[list[int]] = told[:, :TOKENS].tolist()
    own = rows[here.finder][SIGNATURE]
    for peer, (theirs, kind, got, expected) in enumerate(rows):
        if theirs != own:
            return here._replace(kind=constants.UBEP_MISMATCH, peer=peer, got=theirs, expected=own)
        if kind:
            return here._replace(
                kind=kind, phase=constants.UBEP_ROUTING, finder=peer, got=got, expected=expected
            )
    return None


def find_overflow(here: Fault, told: Ints, slots: Ints, plan: Plan) -> Fault | None:
    """Of a dispatch that has so many `slots` for each expert."""
    tokens, bounds, capacities, padded_rows = told[:, TOKENS:WORDS].T.tolist()
    if (most := max(tokens)) > min(bounds):
        where = {"finder": bounds.index(min(bounds)), "peer": tokens.index(most)}
        return here._replace(kind=constants.UBEP_OVER_TOKENS, got=most, expected=min(bounds), **where)

    def first_over(kind: int, needs: Ints, has: Sequence[int]) -> Fault | None:
        for rank, (got, expected) in enumerate(zip(needs.tolist(), has, strict=True)):
            if got > expected:
                return here._replace(
                    kind=kind, phase=constants.UBEP_SUMS, finder=rank, got=got, expected=expected
                )
        return None

    firsts, fault = plan.first_expert[:-1], None
    if max(padded_rows) >= 0:
        fullest = np.where(np.array(padded_rows) < 0, -1, np.maximum.reduceat(slots, firsts))
        fault = first_over(constants.UBEP_EXPERT_FULL, fullest, padded_rows)
    return fault or first_over(constants.UBEP_OVER_CAPACITY, np.add.reduceat(slots, firsts), capacities)
