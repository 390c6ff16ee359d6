"""Ranks that die or stop, as real processes with no launcher to clean up after them.

A wait that missed a death would last for PATIENT seconds, which is past the pool's deadline.
"""

import contextlib
import ctypes
import mmap
import os
import signal
import tempfile
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
from cann_cases import call, serving
from fakes.acl import npu, toolkit
from fakes.gpu import toolkit as gpu_toolkit
from fakes.gpu import torch_cuda
from harness.launch import launch
from harness.ranks import LocalRanks
from harness.rounds import PROTOCOLS, Setup, dispatch, on_fabrics, round_trip

import ubep
from ubep._alltoall.network import GlooMover
from ubep.backends import _choice
from ubep.backends.native import _teardown
from ubep.backends.native._engine import NativeEngine

PATIENT, VICTIM = 600.0, 2
GONE, SILENT = "rank 2 has exited", r"(waited|set-up) for rank 2\b"
HOST_KINDS = ["cpu", "ascend-sim", "simt-sim", "collective", "two fabrics"]
DEVICE_KINDS = ["ascend", "cuda"]


@pytest.fixture
def survivors():
    """Runs a function on three new ranks, and waits for those that are not the victim."""
    pool = LocalRanks(size=3)

    def run(function, /, **arguments):
        if (kind := arguments.get("kind")) in DEVICE_KINDS:
            arguments["kind"] = kind, toolkit.built().folder if kind == "ascend" else gpu_toolkit.built(kind)
        pool.run(3, function, awaited=[0, 1], **arguments)

    yield run
    pool.stop()


def make(group, kind, protocol="sp", timeout=PATIENT):
    """The fakes stay in place, since these processes serve one test."""
    if isinstance(kind, tuple):
        kind, folder = kind
        if kind == "ascend":
            make.fake = npu.install(folder, npu.Die(7, 2, group.rank, group.rank))
        else:
            make.fake = torch_cuda.pretend(folder, kind, torch_cuda.Place(gpu=group.rank))
            make.fake.__enter__()
    with on_fabrics(group, 2 * (kind == "two fabrics")):
        setup = Setup(num_experts=3, top_k=1, workers=1, timeout=timeout)
        return setup.buffer(group, "cpu" if kind == "two fabrics" else kind, protocol)


INPUTS = Setup(num_experts=3, top_k=1).inputs([4, 4, 4])


def lose(how):
    os.kill(os.getpid(), how)


def close_after_failure(ep):
    with warnings.catch_warnings(), mock.patch.object(_teardown, "SHORT_PATIENCE", 0.5):
        warnings.filterwarnings("ignore", ".* keeps a window")
        ep.close()


def killed_while_another_is_slow(group, kind):
    ep = make(group, kind)
    round_trip(ep, group, INPUTS)
    survivor = group.all_gather(os.getpid())[0]
    if group.rank == VICTIM:
        if os.fork() == 0:  # as a data loader's worker, it outlives its parent
            while os.path.exists(f"/proc/{survivor}"):
                time.sleep(0.02)
            os._exit(0)
        lose(signal.SIGKILL)
    if group.rank == 1:
        return  # it never makes the call, and its header is the first that rank 0 misses
    with pytest.raises(ubep.CommError, match=GONE):
        dispatch(ep, group, INPUTS)
    close_after_failure(ep)
    if ep.backend == "ascend":
        return  # its device may have had an exception: see test_device_errors.py
    alone = ubep.Group(ubep._bootstrap.store.StoreChannel(torch.distributed.HashStore(), 0, 1))
    setup = Setup(num_experts=2)
    with setup.buffer(alone, ep.backend, "auto") as ep:
        round_trip(ep, alone, setup.inputs([4]))


def keep(group, function, **arguments):
    """A buffer that a returning function dropped would count as closed."""
    held, init = [], ubep.Buffer.__init__
    with mock.patch.object(ubep.Buffer, "__init__", lambda ep, *a, **k: held.append(ep) or init(ep, *a, **k)):
        keep.held = held
        function(group, **arguments)


@pytest.mark.parametrize("kind", HOST_KINDS + DEVICE_KINDS)
def test_a_killed_rank_is_named_whatever_the_timeout(survivors, kind):
    survivors(keep, function=killed_while_another_is_slow, kind=kind)


def stopped_while_another_waits_for_it_elsewhere(group, kind):
    ep = make(group, kind, timeout=1.0)
    group.all_gather(None)
    if group.rank == VICTIM:
        lose(signal.SIGSTOP)
    if group.rank == 0:
        with pytest.raises(ubep.CommError, match=SILENT):
            dispatch(ep, group, INPUTS)
        close_after_failure(ep)


@pytest.mark.parametrize("kind", ["cpu", "ascend-sim", "collective", "two fabrics", "cuda"])
def test_a_stopped_rank_is_named_and_not_the_one_that_waits_for_it(survivors, kind):
    survivors(keep, function=stopped_while_another_waits_for_it_elsewhere, kind=kind)


def with_a_trap_in_the_second_row(action):
    """Two rows. Whatever reads the second calls that function of libc, in the middle of its kernel."""
    with tempfile.TemporaryFile() as file:
        file.truncate(2 * mmap.PAGESIZE)
        pages = mmap.mmap(file.fileno(), 2 * mmap.PAGESIZE)
        file.truncate(mmap.PAGESIZE)
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGBUS, getattr(libc, action))
    return torch.frombuffer(pages, dtype=torch.bfloat16, count=16, offset=mmap.PAGESIZE - 16).view(2, 8)


def lost_between_two_rows(group, kind, protocol, action):
    """Rank 0 gets its row, so it goes on, and then misses rank 1's header as well as the victim's."""
    silent = action == "pause"
    ep = make(group, kind, protocol, timeout=0.6 if silent and group.rank == 0 else PATIENT)
    group.all_gather(None)
    x, ids = torch.zeros(2, 8, dtype=torch.bfloat16), torch.tensor([[0], [1]])
    if group.rank == VICTIM:
        ep.dispatch(with_a_trap_in_the_second_row(action), ids)
    with pytest.raises(ubep.CommError, match=SILENT if silent else GONE):  # noqa: PT012
        ep.dispatch(x, ids)
        ep.dispatch(x, ids)
    if group.rank == 1:
        ep.close()


@pytest.mark.parametrize("action", ["_exit", "pause"])
@pytest.mark.parametrize(
    ("kind", "protocol"), [*(("cpu", each) for each in PROTOCOLS), ("ascend-sim", "sp"), ("simt-sim", "tff")]
)
def test_a_rank_lost_in_the_middle_of_a_send(survivors, kind, protocol, action):
    survivors(keep, function=lost_between_two_rows, kind=kind, protocol=protocol, action=action)


def lost_after_its_header(group, kind, how):
    mock.patch("ubep.backends.collective._engine.most_enclosed", return_value=0).start()
    ep = make(group, kind, timeout=PATIENT if how == signal.SIGKILL else 1.0)
    group.all_gather(None)
    if group.rank == VICTIM:
        mock.patch.object(GlooMover, "begin", side_effect=lambda *_: lose(how)).start()
    with pytest.raises(ubep.CommError, match=GONE if how == signal.SIGKILL else SILENT):
        round_trip(ep, group, INPUTS)
    ep.close()


every_loss = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])


@every_loss
@pytest.mark.parametrize("kind", ["collective", "two fabrics"])
def test_a_rank_lost_in_the_middle_of_an_exchange(survivors, kind, how):
    survivors(lost_after_its_header, kind=kind, how=how)


SET_UP_STEPS = {
    "first": (ubep._settings, "check_settings", "cpu"),
    "mapping": (NativeEngine, "_connect", "cpu"),
    "known answer": (_choice._known_answer, "run", "cpu"),
    "connecting": (ubep.Group, "new_store", "collective"),
}


def lost_in_set_up(group, step, how):
    owner, name, kind = SET_UP_STEPS[step]
    if group.rank == VICTIM:
        mock.patch.object(owner, name, side_effect=lambda *_, **__: lose(how)).start()
    killed = how == signal.SIGKILL
    mock.patch.object(_choice._known_answer, "_TIMEOUT", PATIENT if killed else 1.0).start()
    with pytest.raises(ubep.CommError, match=GONE if killed else SILENT):
        make(group, kind, "auto", timeout=PATIENT if killed else 1.0)


@every_loss
@pytest.mark.parametrize("step", SET_UP_STEPS)
def test_a_rank_lost_in_set_up(survivors, step, how):
    survivors(lost_in_set_up, step=step, how=how)


def killed_in_teardown(group, kind):
    ep = make(group, kind)
    round_trip(ep, group, INPUTS)
    if group.rank == VICTIM:
        mock.patch.object(_teardown.Teardown, "_disconnect", side_effect=lambda: lose(signal.SIGKILL)).start()
    with mock.patch.object(_teardown, "PATIENCE", PATIENT), pytest.warns(UserWarning, match=GONE):
        ep.close()


@pytest.mark.parametrize("kind", DEVICE_KINDS)
def test_a_rank_killed_in_teardown(survivors, kind):
    survivors(killed_in_teardown, kind=kind)


def killed_under_replay(group, kind, protocol):
    ep = make(group, kind, protocol)
    got = dispatch(ep, group, INPUTS)
    if group.rank == VICTIM:
        group.all_gather(None)
        lose(signal.SIGKILL)
    group.all_gather(None)
    engine, (x, ids, weights) = (
        ep._engine,
        (each[group.rank] for each in (INPUTS.xs, INPUTS.ids, INPUTS.weights)),
    )
    launch_call = engine._launch
    engine._launch = lambda *arguments: launch_call(*arguments) and 0
    results = [(ep.dispatch(x, ids).counts, ep.combine(got.x, got.handle, weights)) for _ in range(3)]
    with pytest.raises(ubep.CommError, match=f"dispatch 2.*{GONE}"):
        ep.synchronize()
    assert all(counts.tolist() == [0] and out.isnan().all() for counts, out in results)


@pytest.mark.parametrize(("kind", "protocol"), [("cpu", "dc"), ("ascend-sim", "bsp"), ("cuda", "tff")])
def test_a_lost_peer_shows_in_every_later_result_when_no_python_checks(survivors, kind, protocol):
    survivors(killed_under_replay, kind=kind, protocol=protocol)


def killed_under_canns_ops(group):
    stack = contextlib.ExitStack()
    names, _ = stack.enter_context(serving(group, "cpu"))
    given = {"x": INPUTS.xs[0], "expert_ids": INPUTS.ids[0].int(), "moe_expert_num": 3, **names}
    call(ubep.cann, "dispatch_v2", given)
    if group.rank == VICTIM:
        lose(signal.SIGKILL)
    with pytest.raises(ubep.CommError, match=GONE):
        call(ubep.cann, "dispatch_v2", given)
    killed_under_canns_ops.stack = stack


def test_a_killed_rank_is_named_through_canns_ops(survivors):
    survivors(killed_under_canns_ops)


def interrupted(group, kind):
    ep = make(group, kind)
    if group.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, lose, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            dispatch(ep, group, INPUTS)
    group.all_gather(None)
    with pytest.raises(ubep.CommError, match=r"rank 0 failed in dispatch 1.*interrupted"):
        dispatch(ep, group, INPUTS)
    group.all_gather(None)
    ep.close()


@pytest.mark.parametrize("kind", HOST_KINDS + DEVICE_KINDS)
def test_ctrl_c_ends_a_wait_and_fails_the_buffer_everywhere(survivors, kind):
    survivors(interrupted, kind=kind)


def closed_by_another_thread(group, kind):
    ep = make(group, kind)
    if group.rank == 0:
        (closing := threading.Timer(0.3, close_after_failure, [ep])).start()
        with pytest.raises(ubep.CommError, match=r"rank 0 failed in dispatch 1.*interrupted"):
            dispatch(ep, group, INPUTS)
        closing.join()


@pytest.mark.parametrize("kind", ["two fabrics", *DEVICE_KINDS])
def test_close_ends_another_threads_wait(survivors, kind):
    survivors(keep, function=closed_by_another_thread, kind=kind)


def without_the_stores_server(group, how):
    """The victim serves the store, as rank 0 does where no launcher runs."""
    is_server = group.rank == VICTIM
    server = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True) if is_server else None
    port = group.all_gather(server and server.port)[VICTIM]
    store = server or torch.distributed.TCPStore("127.0.0.1", port)
    group = ubep.Group(ubep._bootstrap.store.StoreChannel(store, 2 - group.rank, 3))
    group.all_gather(None)
    if is_server:
        lose(how)
    with pytest.raises(ubep.CommError, match=r"rank 0\b"):
        make(group, "cpu", timeout=0.5)


@every_loss
def test_losing_the_rank_that_serves_the_store(survivors, how):
    survivors(without_the_stores_server, how=how)


@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_a_fault_on_one_rank_ends_the_job(launcher):
    program = """
import torch, ubep
group = ubep.init()
with ubep.Buffer(group, num_experts=2, hidden=8, top_k=1, max_tokens=1) as ep:
    ep.dispatch(torch.zeros(1, 8, dtype=torch.bfloat16), torch.tensor([[5 * group.rank]]))
"""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        print(program, file=file, flush=True)
        done = launch(launcher, 2, file.name)
    assert done.returncode != 0
    assert "rank 1 failed in dispatch 1, phase routing: token 0 has expert id 5" in done.stderr
