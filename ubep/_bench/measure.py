"""One run of the benchmark: set up, check, and time the contenders in turns."""

import argparse
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import torch

import ubep
from ubep._bench import baseline, host, report, routing, workload
from ubep._bench.contenders import Case, PlainCopy, RoundTrip, rows_needed
from ubep._bench.options import PROTOCOLS
from ubep._bench.workload import NUM_BATCHES, Shape
from ubep._channels import MpiChannel
from ubep._errors import CommError
from ubep._group import Group
from ubep.backends._library import BACKENDS

T = TypeVar("T")
Contender = RoundTrip | PlainCopy

_MIN_ROUNDS = 3


@torch.inference_mode()  # as in a server; it makes each of the baseline's torch calls cheaper
def measure(group: Group, options: argparse.Namespace) -> dict[str, Any]:
    """Return what `--json` prints. Collective; a bad option raises ValueError on every rank."""
    _check_same_options(group, options)
    _check_backend(options.backend)
    if options.plot:
        _on_rank_0(group, lambda: report.check_plot(options.plot))
    recording = _on_rank_0(group, lambda: routing.load(options.routing))
    places = group.all_gather(host.here())
    notes: list[str] = []
    shapes = _that_fit(workload.shapes(options, recording, group.size), places, options, notes)
    cpus = _cpus(places, options.workers, notes)
    malloc = _set_malloc(options, notes)
    results = []
    with host.pinned(cpus[group.rank]), report.ShapeProgress(len(shapes), show=group.rank == 0) as progress:
        transports = _transports(group, notes)
        for shape in shapes:
            progress.begin(str(shape))
            source = recording or options.routing
            everyone = [workload.batches(shape, source, group.size, i) for i in range(NUM_BATCHES)]
            with ExitStack() as stack:
                contenders = _contenders(group, options, shape, everyone, transports, stack)
                calls = _calls_per_turn(shape) if options.seconds else NUM_BATCHES
                seconds = _time(group, contenders, calls, options.seconds, progress)
                results.append(report.summarize(shape, rows_needed(everyone, shape), contenders, seconds))
            del contenders
    return {
        "ubep": ubep.__version__,
        "torch": torch.__version__,
        "cpu": host.cpu_name(),
        "ranks": group.size,
        "workers": options.workers,
        "pinned_to": cpus,
        "dtype": options.dtype,
        "routing": options.routing,
        "malloc": malloc,
        "shapes": results,
        "notes": [*notes, "Ratios on a CPU predict nothing about NPUs or GPUs."],
    }


def _check_same_options(group: Group, options: argparse.Namespace) -> None:
    mine = {name: value for name, value in vars(options).items() if name not in ("run", "json")}
    first, *others = group.all_gather(mine)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other[name] != value:
                raise ValueError(
                    f"--{name.replace('_', '-')} is {value} on rank 0 but {other[name]} on rank {rank}; "
                    "give every rank the same options"
                )


def _check_backend(name: str) -> None:
    if name not in BACKENDS:
        return  # `auto`, or a name that Buffer will refuse
    if (device := BACKENDS[name].device_type) != "cpu":
        raise ValueError(
            f"--backend {name} takes {device} tensors, but this benchmark and its baselines run on the CPU "
            "only; use --backend cpu"
        )
    if name.endswith("-sim"):
        raise ValueError(
            f"--backend {name} is a model for checking results, whose speed says nothing about a device; "
            "use --backend cpu"
        )


def _on_rank_0(group: Group, work: Callable[[], T]) -> T:
    """Share the result or the refusal of `work`, whose files other hosts may lack."""
    outcome: Any = None
    if group.rank == 0:
        try:
            outcome = work()
        except ValueError as error:
            outcome = error
    shared: T = group.all_gather(outcome)[0]
    if isinstance(shared, ValueError):
        raise shared
    return shared


def _protocols(options: argparse.Namespace) -> list[str]:
    asked = options.protocol or ["auto"]
    return list(dict.fromkeys(each for name in asked for each in (PROTOCOLS if name == "all" else [name])))


def _that_fit(
    shapes: list[Shape], places: Sequence[host.Place], options: argparse.Namespace, notes: list[str]
) -> list[Shape]:
    """Refuse a shape that would exhaust a host's memory, or leave it out if the user did not ask for it."""
    hosts = [place.host for place in places]
    memory_bytes = min(place.memory_bytes // hosts.count(place.host) for place in places)
    # In units of one rank's rows: the check's and the baselines' tensors, windows, experts' outputs.
    copies = 12 + 3 * len(_protocols(options)) + 2 * NUM_BATCHES * len(set(options.quant or ()))
    fitting = []
    for shape in shapes:
        inputs_bytes = NUM_BATCHES * (len(places) + 1) * shape.rows_bytes // shape.top_k
        needed_bytes = copies * shape.rows_bytes + inputs_bytes + 8 * shape.tokens * shape.num_experts
        problem = (
            f"{shape} with {shape.num_experts} experts needs about {needed_bytes / 2**30:,.1f} GiB on "
            f"each rank, which has {memory_bytes / 2**30:,.1f}"
        )
        if needed_bytes <= memory_bytes:
            fitting.append(shape)
        elif options.shape or not fitting:
            raise ValueError(f"{problem}; use a smaller --shape or fewer ranks")
        else:
            notes.append(f"Left out: {problem}.")
    return fitting


def _cpus(places: Sequence[host.Place], workers: int, notes: list[str]) -> list[list[int]]:
    if workers > (allowed := min(len(place.cores) for place in places)):
        raise ValueError(
            f"--workers {workers} is more than the CPUs that a rank may use, {allowed}; "
            "lower it, or loosen the launcher's binding"
        )
    cpus = host.assign_cpus(places, workers)
    used = {(place.host, cpu) for place, own in zip(places, cpus, strict=True) for cpu in own}
    if len(used) < len(places) * workers:
        notes.append(
            f"{len(places) * workers} threads share {len(used)} CPUs, so these figures mostly show how "
            "each contender waits. Use fewer ranks or workers to compare speed."
        )
    if len(places) == 1:
        notes.append("One rank sends nothing to others. Try: mpirun -n 2 ubep bench")
    return cpus


def _set_malloc(options: argparse.Namespace, notes: list[str]) -> str:
    if not options.default_malloc:
        if host.keep_freed_memory():
            return "tuned"
        notes.append("This malloc cannot be told to keep freed memory, so page faults count in the figures.")
    elif variables := sorted(name for name in os.environ if name.startswith("MALLOC_")):
        notes.append(f"The environment still tunes malloc: {', '.join(variables)}.")
    return "default"


def _transports(group: Group, notes: list[str]) -> dict[str, baseline.Transport]:
    transports = {}
    if isinstance(group._channel, MpiChannel):
        transports["mpi"] = baseline.over_mpi(group._channel.comm)
    else:
        needs = "mpirun with 2 or more ranks" + ("" if find_spec("mpi4py") else ", and `pip install mpi4py`")
        notes.append(f"The MPI baseline is left out: it needs {needs}.")
    transports["gloo"] = baseline.over_gloo(group._gloo)
    return transports


def _contenders(
    group: Group,
    options: argparse.Namespace,
    shape: Shape,
    everyone: Sequence[Sequence[workload.Batch]],
    transports: dict[str, baseline.Transport],
    stack: ExitStack,
) -> list[Contender]:
    """Return the contenders for one shape, each already checked on every batch."""
    settings = {"backend": options.backend, "workers": options.workers}
    # Only a recording that repeats an expert within a token can overflow the usual capacity.
    rows = int(rows_needed(everyone, shape).max())
    if rows > group.size * shape.tokens * min(shape.top_k, shape.num_experts // group.size):
        settings["capacity"] = rows
    eps: list[tuple[str, Any]] = []
    for protocol in _protocols(options):
        buffer = ubep.Buffer(
            group,
            num_experts=shape.num_experts,
            hidden=shape.hidden,
            top_k=shape.top_k,
            max_tokens=shape.tokens,
            dtype=shape.dtype,
            protocol=protocol,
            **settings,
        )
        eps.append(("ubep", stack.enter_context(buffer)))
    eps += [
        (name, baseline.Baseline(each, group.size, shape.num_experts)) for name, each in transports.items()
    ]
    contenders: list[Contender] = []
    for quant in dict.fromkeys([None, *(options.quant or ())]):
        case = Case(everyone, shape, group.rank, quant)
        round_trips = [RoundTrip(name, ep, case) for name, ep in eps]
        case.check(round_trips)
        contenders += round_trips
    return [*contenders, PlainCopy(shape)]


def _calls_per_turn(shape: Shape) -> int:
    """Small shapes get more: after another contender's turn, a short call takes several to reach its pace."""
    return NUM_BATCHES * min(max((8 << 20) // shape.rows_bytes, 1), 8)


def _time(
    group: Group, contenders: Sequence[Contender], calls: int, budget: float, progress: report.ShapeProgress
) -> np.ndarray[Any, Any]:
    """Return the seconds of every timed call, as `[ranks, contenders, calls]`."""
    rounds: list[Any] = []
    start = perf_counter()
    while True:
        seconds = [_turn(group, contender, len(rounds), calls) for contender in contenders]
        wrong = [report.label(c.name, c.protocol, c.quant) for c in contenders if not c.right]
        times, wrongs, elapsed = zip(*group.all_gather((seconds, wrong, perf_counter() - start)), strict=True)
        for rank, names in enumerate(wrongs):
            if names:
                raise CommError(f"wrong results from {', '.join(names)} on rank {rank}, so no figures")
        rounds.append(times)
        if len(rounds) >= _MIN_ROUNDS and elapsed[0] >= budget:
            return np.concatenate(rounds, axis=2)
        progress.reach(min(len(rounds) / _MIN_ROUNDS, elapsed[0] / budget if budget else 1))


def _turn(group: Group, contender: Contender, first: int, calls: int) -> list[float]:
    """Time `calls` calls in a row, between untimed ones.

    Those before warm up and absorb the ranks' uneven start. The one after keeps a quick rank's check
    and next barrier from disturbing a rank that is still being timed.
    """
    if isinstance(group._channel, MpiChannel):
        group._channel.comm.Barrier()  # lets the ranks go closer together than Gloo's
    else:
        group._gloo.barrier().wait()  # type: ignore[attr-defined]
    seconds = []
    for call in range(first, first + calls // NUM_BATCHES + calls + 1):
        index = call % NUM_BATCHES
        start = perf_counter()
        out = contender.call(index)
        seconds.append(perf_counter() - start)
    contender.check(index, out)
    return seconds[-1 - calls : -1]
