"""Tries a back end: on each rank alone, then on each fabric's ranks together, then on pairs of them."""

import dataclasses
import functools
import multiprocessing
import signal
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.distributed import HashStore  # type: ignore[attr-defined]

from ubep._bootstrap.store import StoreChannel
from ubep._buffer import Buffer
from ubep._cli.own_device import local_rank, take_device
from ubep._group import Group
from ubep._lib import FOLDER
from ubep.backends import _known_answer
from ubep.backends._reach import settle
from ubep.backends._registry import COLLECTIVE, Backend
from ubep.backends.native._library import Device, describe, load

_ALONE_SECONDS = 180.0  # a device can take a minute to start when all of a host's start at once
_PAIRS_SECONDS = 120.0


@dataclass
class Diagnosis:
    """What one rank found."""

    built: bool
    problem: str | None = None
    warning: str | None = None
    device: Device | None = None
    unreachable: list[int] = field(default_factory=list)


def alone() -> Group:
    return Group(StoreChannel(HashStore(), 0, 1))


def examine(group: Group, backend: Backend) -> list[Diagnosis]:
    """Return every rank's diagnosis. Collective."""
    if backend is COLLECTIVE:
        return group.share(Diagnosis(True, *_try_buffer(group, backend, torch.device("cpu"))))
    place = local_rank(group)
    own = Diagnosis(built=(FOLDER / f"libubep_{backend.name.replace('-', '_')}.so").exists())
    if own.built:
        _in_a_child(functools.partial(_try_alone, backend, place), own)
    else:
        try:
            load(backend)
        except RuntimeError as error:  # it says what building needs
            own.problem = str(error)
    if group.size > 1:
        _try_peers(group, backend, place, own)
    return group.share(own)


def _try_alone(backend: Backend, place: int, own: Diagnosis) -> None:
    # torch's thread pool does not survive a fork.
    torch.set_num_threads(1)
    try:
        load(backend)
        device = take_device(backend, place)
        own.device = describe(backend, device)
    except Exception as error:
        own.problem = str(error)
    else:
        own.problem, own.warning = _try_buffer(alone(), backend, device)


def _in_a_child(trial: Callable[[Diagnosis], None], own: Diagnosis) -> None:
    """A library that does not suit its driver can crash or hang, and the report must outlive that."""

    def child(connection: Connection) -> None:
        trial(own)
        connection.send(vars(own))

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=child, args=(theirs,))
    process.start()
    theirs.close()
    remedy = "check that the driver and toolkit are those that ubep was built with, or install ubep again"
    try:
        if ours.poll(_ALONE_SECONDS):
            vars(own).update(ours.recv())
        else:
            own.problem = f"a round trip did not end in {_ALONE_SECONDS:g} s; {remedy}"
    except EOFError:
        process.join()
        status = process.exitcode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        own.problem = f"it ended the process that tried it ({how}); {remedy}"
    finally:
        process.kill()
        process.join()


def _try_buffer(group: Group, backend: Backend, device: torch.device) -> tuple[str | None, str | None]:
    """Return the problem and the warning. `auto` makes round trips and compares them with the reference."""
    shapes = dataclasses.asdict(_known_answer.small_shapes(group.size))
    del shapes["first_expert"], shapes["num_ids"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with Buffer(group, **shapes, device=device, backend=backend.name, protocol="auto") as ep:
                if backend is COLLECTIVE:  # which `auto` takes untested, as the last resort
                    _known_answer.run(group, device, functools.partial(_dispatch, ep))
        except Exception as error:
            return str(error), None
    return None, next((text for each in caught if (text := str(each.message)).startswith("ubep")), None)


def _dispatch(ep: Buffer, x: torch.Tensor, ids: torch.Tensor) -> tuple[Any, ...]:
    got = ep.dispatch(x, ids)
    return got.x, got.counts, functools.partial(ep.combine, got.x, got.handle)


def _try_peers(group: Group, backend: Backend, place: int, own: Diagnosis) -> None:
    devices = group.share(None if own.problem else own.device)
    if not any(devices):
        return
    if all(devices):
        described = [each for each in devices if each]
        settled, warning = settle(group, backend, take_device(backend, place), described)
        own.device, own.warning = settled[group.rank], warning or own.warning
    dies = [each and (each.location, each.die) for each in devices]
    if backend.runtime and not own.problem and dies.count(dies[group.rank]) > 1:
        if backend.runtime == "npu":
            own.problem = "several ranks share one device; start one rank on each, and let it see its own"
        else:
            own.warning = own.warning or "several ranks take turns on one GPU, which is right but slow"
    fabrics = group.share(None if own.problem or not own.device else own.device.fabric)
    fabric = fabrics[group.rank]
    near = [] if fabric is None else [rank for rank, each in enumerate(fabrics) if each == fabric]
    own.unreachable = [rank for rank in range(group.size) if rank not in near and rank != group.rank]

    def attempt(ranks: list[int]) -> tuple[str | None, str | None]:
        subgroup = group.split(ranks or [group.rank])
        return _try_buffer(subgroup, backend, take_device(backend, place)) if ranks else (None, None)

    problem, warning = attempt(near)
    own.problem, own.warning = own.problem or problem, own.warning or warning
    if not any(group.share(problem)):
        return
    # In turn t the ranks that add up to t meet, so every pair meets once.
    deadline = time.monotonic() + _PAIRS_SECONDS
    for turn in range(group.size):
        if any(group.share(time.monotonic() > deadline)):
            own.warning = f"not all pairs were tried in {_PAIRS_SECONDS:g} s; launch on fewer hosts"
            break
        peer = (turn - group.rank) % group.size
        meets = problem and peer != group.rank and peer in near
        if attempt(sorted((group.rank, peer)) if meets else [])[0]:
            own.unreachable = sorted([*own.unreachable, peer])
