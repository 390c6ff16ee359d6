"""The Ascend host code, built by setup.py and run through the real binding on the fake of ACL."""

import contextlib
import ctypes
import gc
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from fakes.acl.npu import Die, pretend
from fakes.acl.toolkit import built
from harness import rounds
from harness.launch import launch
from harness.rounds import Setup
from torch.utils.weak import WeakIdKeyDictionary

import ubep
from ubep.backends import _registry
from ubep.backends.native import _library, _teardown
from ubep.scheduler._topology import Hop, fabrics, hop

# From rank 0: the other die of its NPU, another NPU of its server, and another server.
POD = [
    Die(7, 2, 0, 0x800000),
    Die(7, 2, 0, 0x810001),
    Die(7, 2, 1, 0x840002),
    Die(7, 3, 0, 0xC00000, cores=40),
]
TWO_SERVERS = [POD[0], POD[3]]


@pytest.fixture
def folder():
    return built().folder


def small(group, **settings):
    setup = Setup(2 * group.size, **settings)
    inputs = setup.inputs([3] * group.size)
    # The fake captures kernels only, so it would not replay the copy that makes them contiguous.
    inputs.ids = [ids.contiguous() for ids in inputs.ids]
    return setup, inputs


def queue_round_trip(ep, group, inputs, between=contextlib.nullcontext):
    """With no wait anywhere. Returns a function that checks the results."""
    x, ids, weights = inputs.xs[group.rank], inputs.ids[group.rank], inputs.weights[group.rank]
    got = ep.dispatch(x, ids)
    with between():
        out = ep.combine(got.x, got.handle, weights)

    def check():
        rounds.check_dispatch(got, group, inputs)
        sent = x[:, None].expand(-1, ids.shape[1], -1)
        rounds.assert_same_bits(out, ubep.reference.combine(sent, ids >= 0, weights))

    return check


@pytest.mark.ranks(4)
def test_two_servers_give_the_reference_results(group, folder, protocol):
    setup = Setup(8, hidden=300, top_k=3, workers=None)
    with pretend(folder, POD[group.rank]), setup.buffer(group, "ascend", protocol) as ep:
        assert (ep.backend, ep.protocol) == ("ascend", protocol)
        assert ep._engine.plan.num_workers == POD[group.rank].cores
        for seed, quant in enumerate([None, "int8"]):
            rounds.round_trip(ep, group, setup.inputs([4, 0, 2, 3], seed), quant)


@pytest.mark.ranks(4)
def test_the_topology_is_read_from_the_devices(group, folder):
    with pretend(folder, POD[group.rank]):
        devices = group.all_gather(_library.describe(_registry.BACKENDS["ascend"], torch.device("cpu")))
    topology = ubep.Topology(tuple(device.location for device in devices))
    assert [hop(topology, 0, peer) for peer in (1, 2, 3)] == [Hop.PACKAGE, Hop.SERVER, Hop.FABRIC]
    assert [(each.fabric, each.die, each.num_workers) for each in devices] == [
        (7, d.id, d.cores) for d in POD
    ]
    assert (devices[3].name, devices[3].free_bytes) == (b"Ascend910_9362", 1 << 30)


@pytest.mark.parametrize("ids", [(0xFFFFFFFF, 0x3FF, 0xFFFFFFFF), (-1, -1, -1)], ids=["no ids", "refused"])
def test_auto_works_on_a_server_outside_any_superpod(group, folder, ids):
    setup, inputs = small(group)
    with pretend(folder, Die(*ids[:2], 0, ids[2])), setup.buffer(group, "ascend", "auto") as ep:
        assert ep.protocol == "sp"
        rounds.round_trip(ep, group, inputs)


def test_two_superpods_are_two_fabrics(group, folder):
    setup, inputs = small(group)
    die = [POD[0], POD[3]._replace(pod=8)][group.rank]
    with pretend(folder, die), setup.buffer(group, "ascend", "sp") as ep:
        assert len(fabrics(ep._engine.topology)) == 2
        rounds.round_trip(ep, group, inputs)


def test_two_ranks_on_one_die_get_a_clear_error(group, folder):
    message = "ranks 0 and 1 are both on die 8388608; .*torch.npu.set_device"
    with pretend(folder, POD[0]), pytest.raises(RuntimeError, match=message):
        small(group)[0].buffer(group, "ascend", "sp")


@pytest.mark.ranks(1, 2)
def test_a_captured_round_trip_replays_with_new_contents(group, folder):
    setup, inputs = small(group)
    with pretend(folder, TWO_SERVERS[group.rank]) as npu, setup.buffer(group, "ascend", "sp") as ep:
        rounds.round_trip(ep, group, inputs)
        with npu.graph() as replay:
            check = queue_round_trip(ep, group, inputs)
            for action in (ep.synchronize, ep.close, lambda: setup.buffer(group, "ascend", "sp")):
                with pytest.raises(RuntimeError, match="before or after the graph capture"):
                    action()
        assert npu.acl.queued() == 0
        for seed in (1, 2):
            new = setup.inputs([3] * group.size, seed)
            for old, fresh in zip(inputs.xs + inputs.ids, new.xs + new.ids, strict=True):
                old.copy_(fresh)
            replay()
            ep.synchronize()
            check()
            # Three calls in all, so that the next replay meets the other half of the window.
            rounds.dispatch(ep, group, new)


def test_calls_keep_their_order_when_the_stream_changes(group, folder):
    setup, inputs = small(group)
    with pretend(folder, TWO_SERVERS[group.rank]) as npu, setup.buffer(group, "ascend", "tff") as ep:
        waits = npu.acl.event_waits()
        checks = [queue_round_trip(ep, group, inputs)]
        assert (npu.acl.queued(), npu.acl.event_waits()) == (2, waits)
        checks.append(queue_round_trip(ep, group, inputs, lambda: npu.stream(npu.streams[2])))
        assert npu.recorded == [npu.streams[0], npu.streams[2]]
        with npu.graph() as replay:
            npu.wait_stream(npu.streams[2], npu.streams[1])
            checks.append(queue_round_trip(ep, group, inputs, lambda: npu.stream(npu.streams[2])))
            npu.wait_stream(npu.streams[1], npu.streams[2])
        replay()
        ep.synchronize()
        for check in checks:
            check()


def test_the_current_device_stays_the_programs(group, folder):
    setup, inputs = small(group)
    with pretend(folder, TWO_SERVERS[group.rank]) as npu, npu.device(1):
        with setup.buffer(group, "ascend", "dc") as ep:
            assert npu.acl.new("GetDevice") == 1
            rounds.round_trip(ep, group, inputs)
            assert npu.acl.new("GetDevice") == 1
        assert npu.acl.new("GetDevice") == 1


@pytest.mark.parametrize("finder", ["synchronize", "the next call"])
def test_a_fault_raises_later_and_the_buffer_still_closes(group, folder, finder):
    setup, inputs = small(group)
    inputs.ids[1][2, 1] = 99
    x, ids = inputs.xs[group.rank], inputs.ids[group.rank]
    with pretend(folder, TWO_SERVERS[group.rank]) as npu, setup.buffer(group, "ascend", "sp") as ep:
        got = ep.dispatch(x, ids)
        if finder == "the next call":
            npu.synchronize()
        with pytest.raises(ubep.CommError, match="rank 1 failed in dispatch 1.*expert id 99"):  # noqa: RUF043
            ep.synchronize() if finder == "synchronize" else ep.dispatch(x, ids)
        npu.synchronize()
        assert got.counts.tolist() == [0, 0]


def test_a_wait_ends_before_the_device_would_kill_the_kernel(group, folder):
    setup, inputs = small(group, timeout=600.0)
    with (
        pretend(folder, TWO_SERVERS[group.rank]._replace(limit_ms=200)),
        setup.buffer(group, "ascend", "sp") as ep,
    ):
        if group.rank == 0:
            with pytest.raises(ubep.CommError, match=r"waited for rank 1 .*cuts timeout=600 to 0\.18 s"):
                rounds.dispatch(ep, group, inputs)
        group.all_gather(None)


STEPS = {
    "aclrtMalloc": 1,
    "aclrtHostRegister": 0,
    "aclrtCreateEventExWithFlag": 1,
    "aclrtIpcMemGetExportKey": 0,
    "aclrtIpcMemImportPidInterServer": 1,
    "aclrtIpcMemImportByKey": 1,
    "aclrtMemcpy": 1,
    "launch": 0,
    "aclrtSynchronizeStream": 0,
}


@pytest.mark.ranks(3)
def test_a_set_up_that_fails_on_one_rank_raises_and_frees_on_all(group, folder):
    for call, successes in STEPS.items():
        with pretend(folder, POD[1 + group.rank]) as npu:
            if group.rank == 1:
                npu.acl.fail(call.encode(), successes)
            with pytest.raises(
                RuntimeError, match=f"(?s){call} failed with ACL error.*the test made it fail"
            ):
                small(group)[0].buffer(group, "ascend", "tff")


@pytest.mark.ranks(1)
def test_a_launch_that_the_runtime_drops_is_found_at_set_up(group, folder):
    with pretend(folder, POD[0]) as npu:
        npu.acl.drop_launches(1)
        with pytest.raises(RuntimeError, match="did not run on vector core 0; install ubep again"):
            small(group)[0].buffer(group, "ascend", "tff")
        npu.acl.drop_launches(0)


@pytest.mark.ranks(1)
def test_what_acl_refused_earlier_is_blamed_neither_on_torch_nor_on_a_launch(group, folder):
    setup, inputs = small(group)
    with pretend(folder, Die(-1, -1, 0, -1)) as npu:
        _library.describe(_registry.BACKENDS["ascend"], torch.device("cpu"))
        assert npu.acl.library.aclrtGetLastError(0) == 0
        with setup.buffer(group, "ascend", "tff") as ep:
            npu.acl.fail(b"aclrtSetDevice", 0)
            with pytest.raises(RuntimeError, match="the test made it fail"):
                npu.acl.SetDevice(0)
            rounds.round_trip(ep, group, inputs)


def test_a_refused_mapping_in_one_server_names_the_driver_and_the_container(group, folder):
    with pretend(folder, POD[group.rank]) as npu:
        npu.acl.fail(b"aclrtIpcMemImportByKey", 0)
        with pytest.raises(RuntimeError, match=r"driver must .* halShmemInfoGet, and a container must"):
            small(group)[0].buffer(group, "ascend", "tff")


@pytest.mark.ranks(1)
def test_on_an_external_stream_a_handle_lives_as_long_as_its_combine_is_queued(group, folder):
    setup, inputs = small(group)
    with pretend(folder, POD[0]) as npu, setup.buffer(group, "ascend", "sp") as ep:
        npu.acl.stick(ctypes.c_void_p(npu.streams[2].npu_stream))
        external, handles = npu.streams[2]._replace(external=True), WeakIdKeyDictionary()

        def round_trip():
            got = ep.dispatch(inputs.xs[0], inputs.ids[0])
            with npu.stream(external):
                ep.combine(got.x, got.handle, inputs.weights[0])
            handles[got.handle._routing] = None
            npu.held[:] = [each for each in npu.held if each is not got.handle._routing]

        for _ in range(20):
            round_trip()
        alive = len(handles)
        npu.acl.unstick()
        assert alive == 20
        for _ in range(20):
            npu.synchronize()
            round_trip()
        assert len(handles) < 20
        with npu.stream(external):
            check = queue_round_trip(ep, group, inputs)
            ep.synchronize()
            check()
            assert not handles
            ep.close()


def test_close_waits_for_queued_calls_and_for_a_late_peer(group, folder):
    setup, inputs = small(group)
    with pretend(folder, TWO_SERVERS[group.rank]):
        with setup.buffer(group, "ascend", "bsp") as ep:
            check = queue_round_trip(ep, group, inputs)
            time.sleep(0.2 * group.rank)
        check()
        ep.close()
        with pytest.raises(ValueError, match="closed"):
            rounds.dispatch(ep, group, inputs)


def test_a_rank_that_closes_alone_keeps_its_window_and_its_group(group, folder):
    with pretend(folder, TWO_SERVERS[group.rank], keeps=True), mock.patch.object(_teardown, "PATIENCE", 0.2):
        ep = small(group)[0].buffer(group, "ascend", "tff")
        for turn in range(2):
            if group.rank == turn:
                with pytest.warns(UserWarning, match=f"rank {turn} keeps a window .* on all ranks together"):
                    ep.close()
            assert group.all_gather(turn) == [turn, turn]


@pytest.mark.parametrize("call", ["aclrtQueryEventStatus", "aclrtIpcMemClose"])
def test_no_rank_frees_if_one_cannot_disconnect(group, folder, call):
    with pretend(folder, TWO_SERVERS[group.rank], keeps=True) as npu:
        ep = small(group)[0].buffer(group, "ascend", "tff")
        if group.rank == 1:
            npu.acl.fail(call.encode(), 0)
        with pytest.warns(UserWarning, match="(?s)keeps a window.*rank 1: .*the test made it fail"):
            ep.close()


def test_a_dropped_buffer_is_freed_at_the_first_set_up_after_all_have_dropped_it(group, folder):
    setup, _ = small(group)
    with pretend(folder, TWO_SERVERS[group.rank]) as npu, warnings.catch_warnings():
        warnings.simplefilter("error")
        held = [setup.buffer(group, "ascend", "tff")]
        with_one = npu.acl.resources()
        for turn in range(2):
            assert npu.acl.resources() == with_one
            if group.rank == turn:
                with npu.graph():
                    held.clear()
                    gc.collect()
            setup.buffer(group, "ascend", "tff").close()


AT_EXIT = """
import atexit, os, sys
sys.path.insert(0, {tests!r})
import ubep
from fakes.acl.npu import Die, install

group = ubep.init()
npu, patches = install({folder!r}, {dies!r}[group.rank])
before = npu.acl.resources()
# Where torch_npu shuts ACL down.
left = lambda: (npu.acl.resources() - before, npu.acl.refusals())
atexit.register(lambda: os.write(1, b"left %d, refused %r\\n" % left()))
ubep.Buffer(group, 2, 8, 1, 1, backend="ascend", protocol="tff", workers=1).close()
ep = ubep.Buffer(group, 2, 8, 1, 1, backend="ascend", protocol="tff", workers=1)
"""


def test_exit_under_mpirun_frees_an_open_buffer(folder):
    program = AT_EXIT.format(tests=str(Path(__file__).parents[1]), folder=str(folder), dies=TWO_SERVERS)
    done = launch("mpirun", 2, "-c", program)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "left 0, refused b''\n" * 2)


def test_an_npu_without_torch_npu_gets_a_clear_error():
    with (
        mock.patch.dict(sys.modules, torch_npu=None),
        pytest.raises(RuntimeError, match="install the release of torch_npu"),
    ):
        ubep.Buffer(ubep.init(), 2, 8, 1, 1, device="npu:0")


def test_a_library_that_does_not_load_says_what_it_needs(tmp_path):
    backend = _registry.BACKENDS["ascend"]
    with mock.patch.object(_library, "FOLDER", tmp_path):
        with pytest.raises(RuntimeError, match=r"not built; it needs CANN.*UBEP_BACKENDS=ascend"):
            _library.load.__wrapped__(backend)
        (tmp_path / "libubep_ascend.so").touch()
        with pytest.raises(RuntimeError, match=r"does not load; it needs CANN.*set_env\.sh"):
            _library.load.__wrapped__(backend)
