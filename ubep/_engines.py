"""Chooses a buffer's back end and protocol, on all ranks together, and sets it up."""

import contextlib
import dataclasses
import warnings
import weakref

from ubep import _known_answer
from ubep._checks import whole_number
from ubep._group import Group
from ubep._settings import Settings
from ubep._together import on_every_rank
from ubep.backends._library import Backend, Device, backend_for, describe
from ubep.backends._native import NativeEngine
from ubep.backends._streamed import StreamedEngine
from ubep.backends._teardown import free_dropped
from ubep.scheduler._devices import on_links
from ubep.scheduler._plan import Choices, make_plan, protocols_to_try
from ubep.scheduler._topology import Topology, fabrics

_TEST_TIMEOUT = 30.0

# The (back end, protocol) pairs that have passed the known-answer test on each group.
_passed: weakref.WeakKeyDictionary[Group, set[tuple[str, str]]] = weakref.WeakKeyDictionary()


def make_engine(group: Group, settings: Settings) -> NativeEngine:
    backend = backend_for(settings.backend, settings.device.type)
    assert backend is not None
    if backend.runtime is not None:
        free_dropped(group, settings.timeout)
    devices = on_every_rank(group, settings.timeout, lambda: _describe(backend, settings))
    profile = on_links(backend.profile, [device.atomic_bytes for device in devices])
    backend = dataclasses.replace(backend, profile=profile)
    detected = Topology(tuple(device.location for device in devices))
    for topology in (detected, settings.topology or detected):
        if len(groups := fabrics(topology)) > 1:
            raise RuntimeError(
                f"ranks {groups[0][0]} and {groups[1][0]} cannot map each other's memory, which the "
                f"{backend.name} back end needs; keep a group within one host, superpod or NVLink domain"
            )
    settings = dataclasses.replace(settings, topology=settings.topology or detected)
    if "auto" in (settings.backend, settings.protocol):
        settings = dataclasses.replace(
            settings, protocol=_working_protocol(group, backend, devices, settings)
        )
    return _native_engine(group, backend, devices, settings)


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
    return max(1, own.num_workers // own.workers_per_sm // sharing) * own.workers_per_sm


def _native_engine(group: Group, backend: Backend, devices: list[Device], settings: Settings) -> NativeEngine:
    assert settings.topology is not None
    workers = _workers(backend, devices, group.rank, settings)
    choices = Choices(settings.protocol, settings.mapper, workers, settings.timeout)
    plan = make_plan(group.rank, settings.topology, settings.shapes, backend.profile, choices)
    kind = NativeEngine if backend.runtime is None else StreamedEngine
    return kind(group, backend, settings.device, devices, plan)


def _working_protocol(group: Group, backend: Backend, devices: list[Device], settings: Settings) -> str:
    passed = _passed.setdefault(group, set())
    problems = []
    for protocol in protocols_to_try(settings.protocol, backend.profile):
        if (backend.name, protocol) not in passed:
            shapes = _known_answer.small_shapes(group.size)
            trial = dataclasses.replace(settings, shapes=shapes, protocol=protocol, timeout=_TEST_TIMEOUT)
            with contextlib.closing(_native_engine(group, backend, devices, trial)) as engine:
                try:
                    on_every_rank(group, settings.timeout, lambda: _known_answer.run(engine))
                except RuntimeError as error:
                    problems.append(f"protocol {protocol} failed its known-answer test ({error})")
                    continue
            passed.add((backend.name, protocol))
        if problems and group.rank == 0:
            warnings.warn(f"ubep uses {protocol}: {problems[0]}, so the link may tear blocks", stacklevel=4)
        return protocol
    raise RuntimeError(f"the {backend.name} back end does not work here: {'; '.join(problems)}")
