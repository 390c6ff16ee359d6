"""An accelerator that refuses a launch, has an exception after a peer's exit, or is stuck on other work."""

import contextlib
import ctypes
import os
import queue
import signal
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
from fakes.acl import npu, toolkit
from fakes.gpu import toolkit as gpu_toolkit
from fakes.gpu import torch_cuda
from harness.ranks import LocalRanks
from harness.rounds import Setup, round_trip

import ubep
from ubep import _log
from ubep._bootstrap import processes, waiting
from ubep._bootstrap.store import StoreChannel
from ubep.backends import _watchdog
from ubep.backends.native import _teardown, _waits

SETUP = Setup(num_experts=2, top_k=1, workers=1, timeout=600.0)
EXCEPTION = "ACL error 507035"
every_vendor = pytest.mark.parametrize("vendor", ["ascend", "cuda", "rocm"])
alone = pytest.mark.ranks(1)


@pytest.fixture
def folder(vendor):
    return toolkit.built().folder if vendor == "ascend" else gpu_toolkit.built(vendor)


class Device(NamedTuple):
    runtime: Any
    fake: Any
    streams: list

    def stick(self, index):
        self.fake.stick(ctypes.c_void_p(self.streams[index][0]))

    def capture(self, work):
        """Returns the function that replays."""
        graph = self.runtime.CUDAGraph() if isinstance(self.runtime, torch_cuda.Cuda) else None
        with self.runtime.graph(*[graph] * bool(graph)) as replay:
            work()
        return replay or graph.replay


@contextlib.contextmanager
def on(vendor, folder, keeps=False):
    if vendor == "ascend":
        pretend = npu.pretend(folder, npu.Die(7, 2, 0, 0), keeps)
    else:
        pretend = torch_cuda.pretend(folder, vendor, torch_cuda.Place(gpu=1), keeps)
    with pretend as runtime:
        if vendor == "ascend":
            device = Device(runtime, runtime.acl, runtime.streams)
        else:
            device = Device(runtime, runtime.fake, [runtime.current, runtime.side, runtime.Stream()])
        try:
            yield device
        finally:
            device.fake.unstick()
            runtime.synchronize()


@contextlib.contextmanager
def impatient():
    with (
        mock.patch.multiple(_teardown, PATIENCE=0.1, SHORT_PATIENCE=0.1),
        mock.patch.multiple(_waits, TIME_AFTER_FAILURE=0.1, _TIME_TO_STOP=0.1),
    ):
        yield


def tokens(expert=0):
    return torch.ones(1, SETUP.hidden, dtype=torch.bfloat16), torch.tensor([[expert]])


@alone
@every_vendor
def test_a_refused_launch_is_an_error(group, vendor, folder):
    name = {"ascend": b"launch", "cuda": b"cudaLaunchKernel", "rocm": b"hipLaunchKernel"}[vendor]
    with on(vendor, folder) as device, SETUP.buffer(group, vendor, "tff") as ep:
        device.fake.fail(name, 0)
        for _ in range(2):
            with pytest.raises(ubep.CommError, match=r"(?s)no peer has exited.*the test made it fail"):
                ep.dispatch(*tokens())


@alone
@pytest.mark.parametrize("vendor", ["ascend"])
def test_running_out_of_memory_leaves_the_buffer_usable(group, vendor, folder):
    with on(vendor, folder), SETUP.buffer(group, vendor, "tff") as ep:
        with (
            mock.patch.object(ep._engine.outputs, "allocate", side_effect=torch.OutOfMemoryError),
            pytest.raises(torch.OutOfMemoryError),
        ):
            ep.dispatch(*tokens())
        round_trip(ep, group, SETUP.inputs([2]))


@alone
@every_vendor
def test_synchronize_and_close_get_past_a_stuck_stream(group, vendor, folder):
    on_gpu = vendor != "ascend"  # where freeing waits for the whole device
    with on(vendor, folder, keeps=on_gpu) as device:
        ep = SETUP.buffer(group, vendor, "tff")
        device.stick(2)
        round_trip(ep, group, SETUP.inputs([2]))
        device.stick(0)  # behind calls that are known to have finished
        if on_gpu:
            with impatient(), pytest.warns(UserWarning, match="keeps a window.*still busy"):
                ep.close()
        else:
            ep.close()


@alone
@every_vendor
@pytest.mark.parametrize("replayed", [False, True])
def test_a_call_behind_stuck_work_ends_the_wait_and_keeps_its_window(group, vendor, folder, replayed):
    with on(vendor, folder, keeps=True) as device:
        ep = Setup(num_experts=2, top_k=1, workers=1, timeout=0.05).buffer(group, vendor, "tff")
        x, ids = tokens()
        call = device.capture(lambda: ep.dispatch(x, ids)) if replayed else lambda: ep.dispatch(x, ids)
        device.stick(2)
        with device.runtime.stream(device.streams[2]):
            call()
        with impatient():
            with pytest.raises(ubep.CommError, match=r"still busy .*may be stuck"):
                ep.synchronize()
            # The long wait is past the pool's deadline, and a buffer that has failed must not sit it out.
            with (
                mock.patch.object(_teardown, "PATIENCE", 600.0),
                pytest.warns(UserWarning, match="keeps a window.*still busy"),
            ):
                ep.close()


@alone
@every_vendor
def test_a_replay_on_any_stream_is_awaited(group, vendor, folder):
    with on(vendor, folder) as device, SETUP.buffer(group, vendor, "tff") as ep:
        x, ids = tokens(99)
        replay = device.capture(lambda: ep.dispatch(x, ids))
        with device.runtime.stream(device.streams[2]):
            replay()
        with pytest.raises(ubep.CommError, match="expert id 99"):
            ep.synchronize()


@alone
@pytest.mark.parametrize("vendor", ["ascend", "cuda"])
def test_stuck_work_behind_a_failed_call_does_not_hide_its_fault(group, vendor, folder):
    with on(vendor, folder, keeps=True) as device:
        ep = SETUP.buffer(group, vendor, "tff")
        ep.dispatch(*tokens(99))
        device.stick(0)
        with impatient():
            with pytest.raises(ubep.CommError, match=r"expert id 99.*Then .*still busy") as raised:
                ep.synchronize()
            with pytest.warns(UserWarning, match="keeps a window"):
                ep.close()
        assert (raised.value.ranks, raised.value.call) == ([0], 1)


def await_exit(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        while Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z":
            time.sleep(0.01)


def by_replay(ep, device, replay):
    replay()
    ep.synchronize()


def by_synchronize(ep, device, replay):
    ep.dispatch(*tokens())
    ep.synchronize()


def by_launch(ep, device, replay):
    with pytest.raises(RuntimeError, match="vector core exception"):
        device.synchronize()
    ep.dispatch(*tokens())


def by_torch(ep, device, replay):
    with mock.patch.object(device, "current_stream", side_effect=RuntimeError(EXCEPTION)):
        ep.dispatch(*tokens())


def survive(group, folder, seen, replayed):
    """Rank 1 dies between two calls. The first header write faults, and each buffer meets that in its way."""
    device, _patches = npu.install(folder, npu.Die(7, 2, group.rank, group.rank))
    mock.patch.object(processes, "_GRACE", 0.1).start()
    mock.patch.object(_teardown, "SHORT_PATIENCE", 0.2).start()
    mock.patch.object(_watchdog, "PERIOD", 0.02).start()
    ways = [by_replay, by_launch, by_torch] if replayed else [by_synchronize, by_launch, by_torch]
    *buffers, unused, watched = (SETUP.buffer(group, "ascend", "sp") for _ in range(len(ways) + 2))
    replay = replayed and Device(device, device.acl, []).capture(lambda: buffers[0].dispatch(*tokens()))
    watched.on_failure((reports := queue.Queue()).put, lambda _: "restart")
    victim = group.all_gather(os.getpid())[1]
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if not seen:
        group.processes._near.clear()
    await_exit(victim)
    cause = "rank 1 on .* is gone.*rank 1 has exited" if seen else "this rank cannot see rank 1 on "
    for way, ep in zip(ways, buffers, strict=True):
        with pytest.raises(ubep.CommError, match=f"(?s){cause}.*{EXCEPTION}") as raised:
            way(ep, device, replay)
        assert raised.value.ranks == [1] * seen
    if seen:
        assert "rank 1 has exited" in reports.get(timeout=60)
    for ep in (buffers[0], unused, watched):
        with pytest.warns(UserWarning, match=f"(?s)keeps a window.*{cause}.*{EXCEPTION}"):
            ep.close()
    assert [EXCEPTION in each for each in reports.queue] == [True] * (not seen)
    if seen:
        survivors = ubep.Group(StoreChannel(torch.distributed.HashStore(), 0, 1))
        with pytest.raises(ubep.CommError, match=f"(?s)since rank 1 on .* restart this process.*{EXCEPTION}"):
            SETUP.buffer(survivors, "ascend", "auto")
    assert device.acl.refusals() == b""


@pytest.mark.parametrize(("seen", "replayed"), [(True, False), (True, True), (False, False)])
def test_every_error_after_a_peers_exit_says_so(seen, replayed):
    """One that is not `seen` is on another host."""
    with LocalRanks(size=2) as pool:
        pool.run(2, survive, awaited=[0], folder=toolkit.built().folder, seen=seen, replayed=replayed)


def die_in_a_call(group, folder):
    """Rank 0's kernel has sent everything, and has waited long enough to say so, before rank 1 dies."""
    mock.patch.object(_log, "LONG_WAIT", 0.1).start()
    device, _patches = npu.install(folder, npu.Die(7, 2, group.rank, group.rank))
    ep = SETUP.buffer(group, "ascend", "sp")
    if group.rank == 1:
        group.all_gather(None)
        os.kill(os.getpid(), signal.SIGKILL)
    ep.dispatch(*tokens())
    running = waiting.start(ep.synchronize)
    while not ep._engine._library.ubep_find_long_wait(ep._engine._buffer):
        time.sleep(0.01)
    group.all_gather(None)
    with pytest.raises(ubep.CommError, match=r"dispatch 1, phase headers: rank 1 has exited") as raised:
        running.result()
    assert (raised.value.ranks, raised.value.call) == ([1], 1)
    device.synchronize()  # the kernel has left that window alone


def test_a_peer_that_dies_while_a_kernel_waits_for_it_costs_no_exception():
    with LocalRanks(size=2) as pool:
        pool.run(2, die_in_a_call, awaited=[0], folder=toolkit.built().folder)
