"""Ranks that die or stop under `all_to_all_single`, and under NCCL or HCCL, as real processes."""

import contextlib
import os
import signal
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fakes import process_groups
from harness.ranks import LocalRanks
from harness.rounds import Setup, round_trip

import ubep
from ubep._alltoall import Exchanger
from ubep._bootstrap.processes import Processes

VICTIM, PATIENT = 2, 600.0
KILLED, STOPPED = signal.SIGKILL, signal.SIGSTOP
APART = {"topology": ubep.Topology.cluster(3, 1), "route": "fast"}


def survivors(function, **arguments):
    with LocalRanks(size=3) as pool:
        pool.run(3, function, awaited=[0, 1], **arguments)


def lose(how):
    os.kill(os.getpid(), how)


def lose_in(group, owner, name, how):
    if group.rank == VICTIM:
        mock.patch.object(owner, name, side_effect=lambda *_: lose(how)).start()


@contextlib.contextmanager
def names_the_victim(how):
    with pytest.raises(
        ubep.CommError, match="rank 2 has exited" if how == KILLED else "for rank 2"
    ) as caught:
        yield
    assert caught.value.ranks == [VICTIM]


def exchange(process_group, async_op=False, **options):
    work = ubep.all_to_all_single(
        torch.empty(3), torch.ones(3), None, None, process_group, async_op, **options
    )
    return work and work.wait()


def lost_on_the_host(group, how, when, options):
    own = dist.new_group()
    own._get_backend(torch.device("cpu")).options._timeout = timedelta(
        seconds=PATIENT if how == KILLED else 1
    )
    if when != "first call":
        exchange(own)
    group.all_gather(None)
    if when == "rows":
        lose_in(group, Exchanger, "exchange", how)
    elif group.rank == VICTIM:
        lose(how)
    with pytest.raises(ubep.CommError, match=r"^rank 2 ") as caught:
        exchange(own, **options)
    assert caught.value.ranks == [VICTIM]
    if when != "first call":
        with names_the_victim(how):
            exchange(own)


@pytest.mark.parametrize(
    ("how", "when", "options"),
    [
        (KILLED, "first call", {"route": "direct"}),
        (KILLED, "headers", {"async_op": True}),
        (KILLED, "rows", APART | {"matrix": [[1] * 3] * 3}),
        (STOPPED, "rows", APART | {"async_op": True}),
    ],
)
def test_all_to_all_single_names_a_lost_rank(how, when, options):
    survivors(lost_on_the_host, how=how, when=when, options=options)


def lost_with_work_queued(group, library, caller, how):
    """The ranks are as on different hosts, where no rank sees another's process."""
    timeout = PATIENT if how == KILLED else 1.0
    mock.patch.object(Processes, "_look").start()
    with process_groups.pretend(library) as device:
        if caller == "all_to_all_single":
            programs = process_groups.ProgramsGroup(device, dist.group.WORLD, timeout)
            call = lambda: exchange(programs, True, **APART)  # noqa: E731
        else:
            setup = Setup(num_experts=3, top_k=1, workers=1, timeout=timeout, topology=APART["topology"])
            ep, device.hccl_timeout = setup.buffer(group, caller, "sp"), 0.5
            call = lambda: round_trip(ep, group, setup.inputs([4, 4, 4]))  # noqa: E731
        group.all_gather(None)
        call()
        own = device.process_groups[-1]
        lose_in(group, own, "alltoall_base", how)
        with names_the_victim(how):
            call()
        assert own.state == "aborted"
        assert not own.watchdog_kills()
        if caller != "all_to_all_single":
            device.default.synchronize()  # a buffer's calls are queued on it, and the abort has ended them
        assert device.default.query()
        if caller != "all_to_all_single":
            ep.close()


@pytest.mark.parametrize(
    ("library", "caller", "how"),
    [
        ("nccl", "collective", KILLED),
        ("hccl", "cpu", KILLED),
        ("nccl", "all_to_all_single", STOPPED),
        ("hccl", "all_to_all_single", KILLED),
    ],
)
def test_a_lost_rank_leaves_nothing_for_the_watchdog_or_a_stream_to_wait_for(library, caller, how):
    survivors(lost_with_work_queued, library=library, caller=caller, how=how)


def killed_while_connecting(group):
    with process_groups.pretend("nccl") as device:
        lose_in(group, process_groups.Nccl, "alltoall_base", KILLED)
        with names_the_victim(KILLED):
            Setup(num_experts=3, timeout=PATIENT).buffer(group, "collective", "auto")
        assert device.process_groups[0].state == "aborted"


def test_a_rank_killed_while_the_library_connects_is_named():
    survivors(killed_while_connecting)


def interrupted(group):
    exchange(None)
    if group.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, lose, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            exchange(None)
    group.all_gather(None)
    with pytest.raises(ubep.CommError, match=r"rank 0 failed in all_to_all_single 2.*it was interrupted"):
        exchange(None)
    group.all_gather(None)


def test_ctrl_c_ends_a_wait_and_the_peers_hear_of_it():
    survivors(interrupted)
