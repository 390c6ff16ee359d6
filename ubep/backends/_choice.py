"""Chooses a buffer's back end and protocol, on all ranks together, and sets it up."""

import contextlib
import dataclasses
import itertools
import socket
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ubep import _log
from ubep._bootstrap.launchers import lone_channel
from ubep._checks import whole_number
from ubep._errors import CommError
from ubep._group import Group
from ubep.backends import _known_answer
from ubep.backends._abi import constants
from ubep.backends._engine import Engine
from ubep.backends._reach import settle
from ubep.backends._registry import COLLECTIVE, NO_PROTOCOL, Backend, backend_for
from ubep.backends.collective._engine import CollectiveEngine
from ubep.backends.native._engine import NativeEngine
from ubep.backends.native._library import Device, describe
from ubep.backends.native._streamed import StreamedEngine
from ubep.backends.native._teardown import free_dropped
from ubep.backends.spanning.counted import CountedEngine
from ubep.backends.spanning.fixed import FixedEngine
from ubep.scheduler._devices import on_links
from ubep.scheduler._fast import is_built
from ubep.scheduler._plan import Bands, Choices, Plan, Shapes, make_plan
from ubep.scheduler._relays import Relays
from ubep.scheduler._route import FIXED, check_route
from ubep.scheduler._split import Split
from ubep.scheduler._topology import Topology, by_host, fabrics, part_of

# The group of this rank's fabric, for each way in which a group has been divided, and of this rank alone.
_fabric_groups: weakref.WeakKeyDictionary[Group, dict[object, Group]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Settings:
    shapes: Shapes
    device: torch.device
    backend: str
    protocol: str
    mapper: str
    route: str
    topology: Topology | None
    timeout: float
    workers: int | None
    sms: int | None
    roles: Split | None
    capacity: int
    bands: Bands | None = None  # of a fabric's own engine


Maker = Callable[[Group, Settings], Engine]


class _UnusableError(RuntimeError):
    """The kernels are not built, or do not work. All ranks find this together."""


def make_engine(group: Group, settings: Settings) -> Engine:
    if settings.backend != COLLECTIVE.name:
        try:
            return _with_kernels(group, settings)
        except _UnusableError as error:
            if (settings.backend, settings.protocol) != ("auto", "auto"):
                raise RuntimeError(str(error)) from error.__cause__
            if group.rank == 0:
                warnings.warn(f"ubep uses the slower collective back end: {error}", stacklevel=4)
    hosts = group.on_every_rank(socket.gethostname, settings.timeout)
    settings = dataclasses.replace(settings, topology=settings.topology or by_host(hosts))
    if len(fabrics(settings.topology or by_host(hosts))) == 1:
        return _collective_engine(group, settings)
    return _spanning_engine(group, COLLECTIVE, settings, None)


def _with_kernels(group: Group, settings: Settings) -> Engine:
    built = backend_for(settings.backend, settings.device.type)
    assert built is not None
    if built.runtime is not None:
        free_dropped(group, settings.timeout)
    with _needed():
        devices = group.on_every_rank(lambda: _describe(built, settings), settings.timeout)
    devices, slow = settle(group, built, settings.device, devices, settings.topology, settings.timeout)
    if slow and group.rank == 0:
        warnings.warn(slow, stacklevel=5)
    profile = on_links(built.profile, [device.atomic_bytes for device in devices])
    backend = dataclasses.replace(built, profile=profile)
    topology = settings.topology or Topology(tuple(device.location for device in devices))
    for first, *others in fabrics(topology):
        if apart := [rank for rank in others if devices[rank].fabric != devices[first].fabric]:
            raise ValueError(
                f"the topology has ranks {first} and {apart[0]} in one fabric, but they cannot map each "
                "other's memory; leave topology= out to detect it"
            )
    # From here on each fabric is a group of its own.
    own, members = _own_fabric(group, topology)
    devices = [devices[rank] for rank in members]
    inside = dataclasses.replace(settings, topology=part_of(topology, members))
    # Only now are the workers known, and roles that do not fit one rank's must stop all ranks.
    group.on_every_rank(lambda: _choices(backend, devices, own.rank, inside).workers, settings.timeout)

    def make_trial(**changed: Any) -> Engine:
        return _native_engine(own, backend, devices, dataclasses.replace(inside, **changed))

    if "auto" in (settings.backend, settings.protocol):
        with _needed():
            found = group.on_every_rank(
                lambda: _known_answer.working_protocol(own, backend, inside.protocol, make_trial),
                settings.timeout,
            )
        protocol, problem = max(found, key=lambda each: each[1])
        if problem and group.rank == 0:
            warnings.warn(f"ubep uses {protocol}: {problem}, so the link may tear blocks", stacklevel=5)
        inside = dataclasses.replace(inside, protocol=protocol)
    if own is group:
        return _native_engine(group, backend, devices, inside)

    def with_kernels(part: Group, its: Settings) -> Engine:
        if backend.runtime is not None:
            free_dropped(part, settings.timeout)
        its_devices = devices if part is own else [devices[own.rank]]
        workers = _workers(backend, devices, own.rank, inside)
        its = dataclasses.replace(its, protocol=inside.protocol, workers=workers, sms=None)
        return _native_engine(part, backend, its_devices, its)

    return _spanning_engine(group, backend, dataclasses.replace(settings, topology=topology), with_kernels)


@contextlib.contextmanager
def _needed() -> Iterator[None]:
    """Around a collective step without which the kernels are of no use."""
    try:
        yield
    except CommError:
        raise
    except (RuntimeError, OSError) as error:
        raise _UnusableError(str(error)) from error


def _own_fabric(group: Group, topology: Topology) -> tuple[Group, list[int]]:
    parts = fabrics(topology)
    members = next(each for each in parts if group.rank in each)
    if len(parts) == 1:
        return group, members
    known, key = _fabric_groups.setdefault(group, {}), tuple(map(tuple, parts))
    if key not in known:
        known[key] = group.split(members)
    return known[key], members


def _lone_group(group: Group) -> Group:
    known = _fabric_groups.setdefault(group, {})
    return known.get(None) or known.setdefault(None, Group(lone_channel()))


def _plan_without_kernels(group: Group, settings: Settings) -> Plan:
    assert settings.topology is not None
    choices = Choices(NO_PROTOCOL, "natural", 1, settings.timeout, bands=settings.bands)
    return make_plan(group.rank, settings.topology, settings.shapes, COLLECTIVE.profile, choices)


def _collective_engine(group: Group, settings: Settings) -> Engine:
    return CollectiveEngine(group, COLLECTIVE, settings.device, _plan_without_kernels(group, settings))


def _spanning_engine(
    group: Group, backend: Backend, settings: Settings, with_kernels: Maker | None
) -> Engine:
    assert settings.topology is not None
    route, (own, members) = _route(group, settings), _own_fabric(group, settings.topology)
    inside = _as_relays(settings, group.rank, members)
    with contextlib.ExitStack() as unless_whole:

        def on_every_rank(make: Maker, part: Group, its: Settings) -> Engine:
            made: list[Engine] = []

            def step() -> None:
                made.append(make(part, its))
                unless_whole.callback(made[0].close)

            group.on_every_rank(step, settings.timeout)
            return made[0]

        inner = kernels = None
        if with_kernels is not None:
            shapes = dataclasses.replace(settings.shapes, first_expert=None, num_ids=None)
            alone = dataclasses.replace(settings, shapes=shapes, topology=Topology.cluster(1, 1))
            try:
                with _needed():
                    group.on_every_rank(lambda: _check_relays(inside), settings.timeout)
                    inner = on_every_rank(with_kernels, own, inside)
                    kernels = on_every_rank(with_kernels, _lone_group(group), alone)
            except _UnusableError as error:
                unless_whole.close()
                inner = None
                if group.rank == 0:
                    warnings.warn(f"ubep fans tokens out with torch.distributed: {error}", stacklevel=6)
        inner = inner or on_every_rank(_collective_engine, own, inside)
        kind, plan = FixedEngine if route == FIXED else CountedEngine, _plan_without_kernels(group, settings)
        engine = kind(group, backend, plan, (settings.topology, route), inner, kernels)
        unless_whole.pop_all()
    return engine


def _route(group: Group, settings: Settings) -> str:
    assert settings.topology is not None
    check_route(route := settings.route, settings.topology)
    if not all(group.on_every_rank(is_built, settings.timeout)):
        if route == "fast":
            raise RuntimeError(
                "route='fast' needs FAST's planner, which is not built on every rank; use route='auto'"
            )
        route = "direct" if route == "auto" else route
    _log.decision(
        group.rank, "torch.distributed joins %d fabrics, by route %s", len(fabrics(settings.topology)), route
    )
    return route


def _as_relays(settings: Settings, rank: int, members: list[int]) -> Settings:
    """Those of a fabric's own engine, which has that fabric's experts and the tokens that it takes in."""
    assert settings.topology is not None
    relays, shapes = Relays(settings.topology), settings.shapes
    fabric, firsts = int(relays.fabric_of[rank]), shapes.placement(len(relays.fabric_of))
    inside = (0, *itertools.accumulate(firsts[member + 1] - firsts[member] for member in members))
    tokens = relays.most_tokens(fabric, shapes.max_tokens)
    return dataclasses.replace(
        settings,
        shapes=dataclasses.replace(
            shapes, num_experts=inside[-1], first_expert=inside, max_tokens=tokens, num_ids=None
        ),
        topology=part_of(settings.topology, members),
        bands=Bands(len(relays.band_firsts(fabric)), shapes.max_tokens),
    )


def _check_relays(inside: Settings) -> None:
    assert inside.bands is not None and inside.shapes.first_expert is not None  # noqa: PT018
    tokens, sources = inside.shapes.max_tokens, inside.bands.number * (len(inside.shapes.first_expert) - 1)
    if tokens > constants.UBEP_MAX_TOKENS or sources > constants.UBEP_MAX_EXPERTS:
        raise RuntimeError(
            f"a rank may take in {tokens} tokens from {sources} sources, and the kernels' limits are "
            f"{constants.UBEP_MAX_TOKENS} and {constants.UBEP_MAX_EXPERTS}; lower max_tokens, and give each "
            "server consecutive ranks"
        )


def _describe(backend: Backend, settings: Settings) -> Device:
    device = describe(backend, settings.device)
    whole_number("workers", settings.workers or 1, most=device.num_workers)
    if settings.sms is not None:
        if not device.workers_per_sm:
            raise ValueError(
                f"sms={settings.sms} is for GPUs, and the {backend.name} back end has no SMs; use workers="
            )
        whole_number("sms", settings.sms, most=device.num_workers // device.workers_per_sm)
    return device


def _workers(backend: Backend, devices: list[Device], rank: int, settings: Settings) -> int:
    own = devices[rank]
    if settings.sms is not None:
        return settings.sms * own.workers_per_sm
    if chosen := settings.workers or backend.profile.workers:
        return chosen
    if not own.workers_per_sm or own.die < 0:
        return own.num_workers
    # The kernels of ranks that share a GPU wait for each other, so they must all fit on it together.
    sharing = sum((each.location, each.die) == (own.location, own.die) for each in devices)
    # So must a second buffer's and NCCL's, which the ranks may start in different orders.
    shares = sharing * (3 if backend.runtime else 1)
    return max(1, own.num_workers // own.workers_per_sm // shares) * own.workers_per_sm


def _choices(backend: Backend, devices: list[Device], rank: int, settings: Settings) -> Choices:
    workers = _workers(backend, devices, rank, settings)
    roles = settings.roles.among(workers) if settings.roles else None
    lendable = 0 if settings.bands else min(device.lendable_bytes for device in devices)
    return Choices(
        settings.protocol, settings.mapper, workers, settings.timeout, roles, lendable, settings.bands
    )


def _native_engine(group: Group, backend: Backend, devices: list[Device], settings: Settings) -> NativeEngine:
    assert settings.topology is not None
    choices = _choices(backend, devices, group.rank, settings)
    plan = make_plan(group.rank, settings.topology, settings.shapes, backend.profile, choices)
    kind = NativeEngine if backend.runtime is None else StreamedEngine
    return kind(group, backend, settings.device, devices, plan)
