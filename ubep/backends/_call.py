"""One dispatch or combine, as every engine takes it.

Each field of common/abi.h's ubep_call follows from these tensors, or has a member of the same name
here, in `Call`, its `Options` or its `Extras`. The header says what they mean.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ubep.backends._abi import constants
from ubep.backends._formats import RowFormat
from ubep.backends._layouts import TOKENS, Layout

DISPATCH, COMBINE = constants.UBEP_DISPATCH, constants.UBEP_COMBINE
WHOLE, START, FINISH = constants.UBEP_WHOLE, constants.UBEP_START, constants.UBEP_FINISH
AHEAD, ANNOUNCE = constants.UBEP_AHEAD, constants.UBEP_ANNOUNCE
SUPPLIED = constants.UBEP_SUPPLIED


@dataclass(slots=True)
class Options:
    """What the usual call does without."""

    part: int = WHOLE
    x_scales: Tensor | None = None
    column_rows: int = 0
    weighted: bool = False
    out_weights: Tensor | None = None
    out_ids: Tensor | None = None
    replays: bool = False
    presum: bool = False
    zeroes: bool = False
    backward: bool = False
    expert_rows: Tensor | None = None
    lent: int = 0
    band_starts: Tensor | None = None
    x_pitch: int = 0


@dataclass(slots=True)
class Extras:
    """What CANN's and DeepEP's calls add to a call."""

    waits: Tensor | None = None
    zero_experts: int = 0
    copy_experts: int = 0
    const_experts: int = 0
    source_counts: Tensor | None = None
    own_x: Tensor | None = None
    const_rows: Tensor | None = None
    addend: Tensor | None = None
    second_addend: Tensor | None = None
    float_out: bool = False
    source_rows: Tensor | None = None


# Nothing changes these two.
NO_OPTIONS, NO_EXTRAS = Options(), Extras()
# A tensor that is there by the time that an operation needs it.
UNSET: Any = None


@dataclass(slots=True)
class Call:
    """The engine allocates the outputs that are unset. A dispatch of the tokens layout needs its options."""

    operation: int
    num_tokens: int
    x: Tensor
    format: RowFormat
    layout: Layout
    options: Options
    extras: Extras
    handle: Tensor = UNSET
    weights: Tensor | None = None
    expert_ids: Tensor = UNSET
    mask: Tensor | None = None
    out: Tensor = UNSET
    counts: Tensor = UNSET
    scales: Tensor | None = None

    @property
    def returns_by_rank(self) -> bool:
        return self.format.kind != SUPPLIED and (self.options.presum or self.layout.kind == TOKENS)


def kept_ids(handle: Tensor, layout: Layout, tokens: int, top_k: int) -> Tensor:
    """Each slot's expert or -1, where every engine keeps them."""
    return handle[2 * layout.num_offsets :][: tokens * top_k].view(tokens, top_k)
