"""Which cases and variants the options ask for."""

import argparse
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from ubep._cli import forms, routing, splits, words
from ubep._cli.arguments import DTYPES, spelled_out
from ubep._cli.simulate.constants import GUESSES
from ubep._cli.simulate.round_trip import FENCED, Variant
from ubep._cli.simulate.workload import SYNTHETIC, Case
from ubep._settings import check_shapes
from ubep.scheduler._devices import PROFILES
from ubep.scheduler._mapper import MAPPERS
from ubep.scheduler._plan import PROTOCOLS
from ubep.scheduler._roles import Roles

BEST = PROFILES["ascend"].protocol
# The paper's steps, each on top of the one before.
STEPS = {
    "bsp": Variant("bsp", "natural"),
    "groups": Variant(FENCED, "natural"),
    "mapper": Variant(FENCED),
    **{protocol: Variant(protocol) for protocol in ("tff", "dc", "sp")},
    "by_token": Variant(BEST, "by_token"),
}
# Each ablation's ranks and tokens. A sweep ends at them.
ABLATIONS = {
    "batch": (128, 128),
    "ranks": (256, 16),
    "senders": (128, 64),
    "hot": (64, 32),
    "constants": (64, 32),
}


class Run(NamedTuple):
    ablation: str | None
    point: str  # runs of one point make a row of an ablation's table
    name: str
    case: Case
    variant: Variant


def make_case(options: argparse.Namespace, ranks: int, tokens: int, usual_routing: str = "uniform") -> Case:
    kind = options.routing or usual_routing
    recording = routing.load(kind, SYNTHETIC)
    recorded = recording.num_experts if recording else 1
    experts = options.experts or math.lcm(ranks, recorded)
    if experts % recorded:
        raise ValueError(f"--experts {experts} is no multiple of the recording's {recorded}; leave it out")
    top_k = routing.choose_top_k(options.top_k, recording, experts, min(routing.DEFAULT_TOP_K, experts))
    if experts % ranks:
        nearest = " or ".join(
            str(count) for count in (experts // ranks * ranks, experts // ranks * ranks + ranks) if count
        )
        raise ValueError(f"num_experts={experts} does not divide among {ranks} ranks; use {nearest}")
    hidden = options.hidden or words.DEFAULT_HIDDEN
    shapes = check_shapes(ranks, experts, hidden, top_k, tokens, DTYPES[options.dtype])
    return Case(ranks, shapes, "int8" if options.quant else None, kind, options.seed)


def _doubling(first: int, last: int) -> list[int]:
    return [*(first << step for step in range(last.bit_length()) if first << step < last), last]


def _ablation(name: str, options: argparse.Namespace) -> Iterator[Run]:
    ranks, tokens = options.ranks or ABLATIONS[name][0], options.tokens or ABLATIONS[name][1]
    case, cores = make_case(options, ranks, tokens, "hot" if name == "hot" else "uniform"), options.cores
    if name in ("batch", "ranks"):
        for size in _doubling(8, tokens) if name == "batch" else _doubling(16, ranks):
            case = make_case(options, ranks, size) if name == "batch" else make_case(options, size, tokens)
            yield from (Run(name, str(size), step, case, variant) for step, variant in STEPS.items())
    elif name == "senders":
        for senders in sorted({max(1, cores * eighths // 8) for eighths in range(1, 9)}):
            others = cores - senders
            roles = Roles(min(others or cores, ranks), others, others or cores)
            yield Run(name, str(senders), BEST, case, Variant(BEST, "by_token", roles=roles))
    elif name == "hot":
        for mapper in reversed(MAPPERS):
            yield from (Run(name, mapper, each, case, Variant(each, mapper)) for each in ("bsp", BEST))
    else:
        changes = {f"{guess} x{factor:g}": {guess: factor} for guess in GUESSES for factor in (0.5, 2.0)}
        for point, scaled in {"as they are": {}, **changes}.items():
            for step in ("bsp", "mapper", "tff", "dc", "sp", "by_token"):
                yield Run(name, point, step, case, dataclasses.replace(STEPS[step], scaled=scaled))


def _side_by_side(options: argparse.Namespace) -> Iterator[Run]:
    case = make_case(options, options.ranks or 16, options.tokens or words.DEFAULT_TOKENS)
    mappers = options.mapper or [PROFILES["ascend"].mapper]
    asked = splits.asked_for(options.roles or (), options.cores, case.ranks)
    usual_protocol = "auto" if asked else "all"
    for form in (forms.Form(), *forms.asked_for(options)):
        # Supplied rows are quantised already.
        own = dataclasses.replace(case, form=form, quant=None if form.supplied else case.quant)
        for protocol in spelled_out(options.protocol or [usual_protocol], all=PROTOCOLS, auto=[BEST]):
            for mapper in MAPPERS if "all" in mappers else dict.fromkeys(mappers):
                name = f"{protocol} {mapper} {form}".strip()
                yield Run(None, "", name, own, Variant(protocol, mapper))
                for split in asked:
                    variant = Variant(protocol, mapper, roles=split.among(options.cores))
                    yield Run(None, "", f"{name} {split.written()}", own, variant)


def _in_own_words(options: argparse.Namespace) -> argparse.Namespace:
    options = words.unified(options, "hot")
    if set(options.quant or ()) - {"int8"}:
        raise ValueError("the Ascend kernels have no fp8; use int8, or --supplied")
    if options.shape:
        if len(set(options.shape)) > 1:
            raise ValueError("--shape has several shapes, but a run simulates one; run each by itself")
        options.tokens, options.hidden = options.shape[0]
    return options


def list_runs(options: argparse.Namespace) -> list[Run]:
    options = _in_own_words(options)
    if options.ablation is None:
        runs = list(_side_by_side(options))
    elif options.protocol or options.mapper or options.timeline:
        raise ValueError("--ablation has variants of its own; leave out --protocol, --mapper and --timeline")
    elif options.roles:
        raise ValueError("--ablation has splits of its own; leave out it, or --roles")
    elif asked := forms.asked_for(options):
        raise ValueError(f"--ablation times only the default call, not {asked[0]}; leave out one of the two")
    else:
        names = ABLATIONS if "all" in (options.ablation or ["all"]) else dict.fromkeys(options.ablation)
        runs = [run for name in names for run in _ablation(name, options)]
    return [run._replace(variant=dataclasses.replace(run.variant, cores=options.cores)) for run in runs]
