"""One dispatch and one combine on the simulated superpod, with every result checked."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ubep._cli.batch import same_bits
from ubep._cli.simulate.constants import VALUES
from ubep._cli.simulate.pod import Launch, Pod
from ubep._cli.simulate.workload import Workload
from ubep._errors import CommError
from ubep.backends._abi import constants
from ubep.backends._call import COMBINE, DISPATCH, FINISH, NO_EXTRAS, START, WHOLE, Call, Options
from ubep.backends._formats import row_format, supplied_format
from ubep.backends._layouts import LAYOUTS, Layout
from ubep.backends._outputs import Outputs
from ubep.backends._registry import BACKENDS
from ubep.backends.native._library import load
from ubep.backends.native._packing import copying
from ubep.scheduler._placement import choices
from ubep.scheduler._plan import Choices, Plan, make_plan
from ubep.scheduler._roles import Roles

_BACKEND = BACKENDS["ascend-sim"]
NUM_CORES = 48
_TIMEOUT = 1.0  # of modelled time
# Not a protocol of `Buffer`: the three groups, with a fence between each row and its flag.
FENCED = "fenced"
# Each row holds its sender until it has landed, for 2.8 us, and the role split must know.
_FENCED_PROFILE = dataclasses.replace(
    _BACKEND.profile,
    costs=dataclasses.replace(_BACKEND.profile.costs, per_byte=2.8 / 14336, least_row_bytes=14336),
)


@dataclass(frozen=True)
class Variant:
    protocol: str
    mapper: str = "segments"
    cores: int = NUM_CORES
    roles: Roles | None = None  # None takes the scheduler's
    scaled: Mapping[str, float] = field(default_factory=dict)  # factors for some constants
    has_table: bool = False  # the default placement, but through the choice of a replica

    @property
    def constants(self) -> dict[str, float]:
        return {name: value * self.scaled.get(name, 1) for name, value in VALUES.items()}


class RoundTrip(NamedTuple):
    roles: Roles
    dispatch: list[Launch]  # one, or a start and a finish
    combine: list[Launch]


def make_plans(workload: Workload, variant: Variant) -> list[Plan]:
    is_fenced = variant.protocol == FENCED
    chosen = Choices(
        "dc" if is_fenced else variant.protocol, variant.mapper, variant.cores, _TIMEOUT, variant.roles
    )
    profile = _FENCED_PROFILE if is_fenced else _BACKEND.profile
    plans = [
        make_plan(rank, workload.topology, workload.case.shapes, profile, chosen)
        for rank in range(workload.case.ranks)
    ]
    return [dataclasses.replace(plan, atomic_blocks=False) for plan in plans] if is_fenced else plans


class _Rank:
    """One rank's tensors, and its calls on them."""

    def __init__(self, workload: Workload, plan: Plan) -> None:
        self._oracle, self._rank, case = workload.oracle, plan.rank, workload.case
        self._outputs = Outputs(plan, torch.device("cpu"), load(_BACKEND).ubep_handle_words)
        self._want, self._form = self._oracle.expected(plan.rank), case.form
        (x, scales), (_, ids, self._weights) = self._oracle.payloads[plan.rank], workload.batches[plan.rank]
        shapes, form = case.shapes, case.form
        self._plain, row = (row_format(shapes.hidden, shapes.dtype, quant) for quant in (None, case.quant))
        if form.supplied and scales is not None:
            row = supplied_format(x.dtype, x.shape[1], scales.dtype, tuple(scales.shape[1:]))
        else:
            x, scales = workload.batches[plan.rank].x, None
        # No more rows than arrive, which saves memory and changes no time.
        shape = (case.ranks * len(x),) if form.layout == "tokens" else tuple(self._want.x.shape[:-1])
        slots = int(self._want.counts.sum())
        layout = Layout(LAYOUTS[form.layout], shape, slots, len(x), form.align, case.local_experts + 1)
        options, weights = (
            Options(x_scales=scales, weighted=form.weighted),
            self._weights if form.weighted else None,
        )
        self.call = Call(
            DISPATCH, len(x), x, row, layout, options, NO_EXTRAS, weights=weights, expert_ids=ids
        )
        self._outputs.allocate(self.call)
        # Freed memory may hold the right rows, from the last variant.
        written = (
            self._want.x.flatten().nonzero()[:, 0] if form.layout == "padded" else slice(len(self._want.x))
        )
        self.call.out.flatten(0, -2).view(torch.uint8)[written] = 0xFF
        self.call.counts.fill_(-1)
        if self.call.scales is not None:
            self.call.scales.fill_(torch.nan)

    def has_right_rows(self) -> bool:
        call = self.call
        return self._oracle.has_right_rows(
            self._want, (call.out, call.counts, call.scales), call.options.out_weights
        )

    def run_experts(self) -> None:
        got, form = self.call, self._form
        y = got.out if got.format is self._plain else torch.empty(got.out.shape, dtype=self._plain.dtype)
        self._oracle.run_experts(self._want, self._rank, y, with_gain=True)
        weights = got.options.out_weights if form.presum else None if form.weighted else self._weights
        self.call = Call(
            COMBINE,
            got.num_tokens,
            y,
            self._plain,
            got.layout,
            Options(presum=form.presum),
            NO_EXTRAS,
            got.handle,
            weights,
        )
        self._outputs.release()
        self._outputs.allocate(self.call)
        self.call.out.fill_(torch.nan)

    def has_right_sums(self) -> bool:
        return same_bits(self.call.out, self._oracle.sums(self._rank, with_gain=True))


def _placing(plan: Plan) -> Call:
    experts = np.arange(plan.num_ids)
    table = choices(experts, plan.num_ids, plan.rank, experts // plan.num_local_experts)
    return copying(constants.UBEP_PLACE, torch.from_numpy(table).int())


def time_round_trip(
    workload: Workload,
    variant: Variant,
    traced: int | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> RoundTrip:
    """`progress` is told the part that is done, from 0 to 1."""

    def half(first: float, pair_bytes: torch.Tensor) -> Callable[[int], None]:
        total = max(int(pair_bytes.sum()), 1)
        return lambda crossed: progress(first + min(crossed / total, 1) / 2)

    def check(is_right: bool, call: str, rank: int) -> None:
        if not is_right:
            raise CommError(f"rank {rank}'s {call} with {variant.protocol} differs from ubep.reference")

    def launches(progress: Callable[[int], None]) -> list[Launch]:
        done = []
        for part in (START, FINISH) if workload.case.form.split and len(ranks) > 1 else (WHOLE,):
            for rank in ranks:
                rank.call.options.part = part
            done.append(pod.launch([rank.call for rank in ranks], traced, progress))
        return done

    plans = make_plans(workload, variant)
    ranks = [_Rank(workload, plan) for plan in plans]
    pod = Pod(plans, workload.topology, variant.constants, fenced=variant.protocol == FENCED)
    with contextlib.closing(pod):
        if variant.has_table:
            pod.launch([_placing(plan) for plan in plans], None, lambda _: None)
        dispatch = launches(half(0, workload.dispatch_bytes))
        for index, rank in enumerate(ranks):
            check(rank.has_right_rows(), "dispatch", index)
            rank.run_experts()
        combine = launches(half(0.5, workload.combine_bytes))
    for index, rank in enumerate(ranks):
        check(rank.has_right_sums(), "combine", index)
    return RoundTrip(plans[0].roles, dispatch, combine)
