"""Groups and buffers that look after themselves, under graph capture too."""

import contextlib
import dataclasses
import gc
import logging.handlers
import os
import queue
import threading
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fakes import npu_ops
from fakes.acl.npu import Die, pretend
from fakes.acl.toolkit import built
from fakes.npu_ops import batch, check_layer, defined, layer, named
from torch.distributed.distributed_c10d import _world

import ubep
from ubep.backends import _watchdog
from ubep.cann import _buffers, _groups


@pytest.fixture
def folder():
    npu_ops.schemas()
    return built().folder


def buffer(ep, tokens, hidden=32):
    made = _buffers.buffer_for(
        _groups.resolve(**ep), tokens, torch.device("cpu"), 4, hidden, 2, torch.bfloat16, None
    )
    # The ops give each call its own.
    made._calls.usual_layout = dataclasses.replace(made._calls.usual_layout, shape=(64,), capacity=64)
    return made


def is_open(each):
    with contextlib.suppress(ValueError):
        each.synchronize()
        return True
    return False


@pytest.fixture
def _world_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_world_of_one")
def test_an_hccl_name_is_found_without_making_a_communicator():
    idle, mc2 = dist.new_group(), dist.new_group()

    def backend(process_group, device):
        def name(rank, init_comm=True):
            assert (device, rank, init_comm) == ("npu", 0, False)
            return {idle: "", mc2: "group_name_7"}[process_group]

        return types.SimpleNamespace(get_hccl_comm_name=name)

    with (
        mock.patch.dict(_world.pg_map, dict.fromkeys((idle, mc2), ("hccl", None))),
        mock.patch.object(dist.ProcessGroup, "_get_backend", backend),
        mock.patch.object(_groups, "torch", types.SimpleNamespace(device=str)),
    ):
        assert _groups.resolve("group_name_7", 1, 0) is _groups.resolve(mc2.group_name, 1, 0)
        assert _groups.resolve("group_name_7", 1, 0) is not _groups.resolve(idle.group_name, 1, 0)
        for unknown in ("", "group_name_8"):
            with pytest.raises(ValueError, match=f"group_ep='{unknown}' is neither.*register_group"):
                _groups.resolve(unknown, 1, 0)


@pytest.mark.usefixtures("_world_of_one")
def test_bad_registrations_and_places_are_refused():
    gone = dist.new_group()
    ubep.cann.register_group("mine", gone)
    for size, rank in [(2, 0), (1, 1)]:
        with pytest.raises(ValueError, match=f"ep_world_size={size} and ep_rank_id={rank}, but .* 0 of 1"):
            _groups.resolve("mine", size, rank)
    dist.destroy_process_group(gone)
    with pytest.raises(ValueError, match="live process group"):
        _groups.resolve("mine", 1, 0)
    with pytest.raises(ValueError, match="is destroyed"):
        ubep.cann.register_group("mine", gone)
    with pytest.raises(TypeError, match="group=3 must be"):
        ubep.cann.register_group("mine", 3)
    with pytest.raises(TypeError, match="name=3 must be"):
        ubep.cann.register_group(3, dist.group.WORLD)


@pytest.mark.ranks(1)
def test_an_mpi_communicator_can_be_registered(group):
    from mpi4py import MPI

    ubep.cann.register_group("mpi", MPI.COMM_SELF)
    assert _groups.resolve("mpi", 1, 0).all_gather("x") == ["x"]


@pytest.mark.ranks("all")
def test_a_name_follows_its_group_when_that_is_destroyed_and_made_again(group):
    made = []
    for _ in range(2):
        process_group = dist.new_group([0, 1])
        if group.rank < 2:
            _world.pg_names[process_group], real = "mc2", process_group.group_name
            made.append(buffer({"group_ep": "mc2", "ep_world_size": 2, "ep_rank_id": group.rank}, 3))
            assert made[-1].dispatch(*batch(0)).counts.sum() > 0
            _world.pg_names[process_group] = real
            dist.destroy_process_group(process_group)
            alive = weakref.ref(process_group)
            del process_group
            gc.collect(0)
            assert alive() is None
        group.all_gather(None)
    assert [is_open(each) for each in made] == ([False, True] if group.rank < 2 else [])


def test_a_buffer_grows_at_least_twofold_and_the_old_one_is_freed(group):
    with named(group) as ep:
        made = [buffer(ep, tokens) for tokens in (3, 2, 4, 6, 50, 1)]
        assert [each._shapes.max_tokens for each in made] == [3, 3, 6, 6, 50, 50]
        assert buffer(ep, 1, hidden=64) is not made[-1]
        assert len(set(made)) == 3
        assert [is_open(each) for each in made] == [False] * 4 + [True] * 2


def test_the_variable_sizes_the_buffer_and_a_bad_value_fails_on_every_rank(group):
    with named(group) as ep:
        for bad in ("0", "abc", "-4", "1.5", "9" * 12):
            with (
                mock.patch.dict(os.environ, UBEP_MAX_TOKENS=bad if group.rank else ""),
                pytest.raises(ValueError, match=f"UBEP_MAX_TOKENS='{bad}' must be a whole number from 1"),
            ):
                buffer(ep, 3)
        with mock.patch.dict(os.environ, UBEP_MAX_TOKENS=" 16 " if group.rank else "8"):
            assert [buffer(ep, tokens)._shapes.max_tokens for tokens in (3, 17)] == [16, 32]


@pytest.mark.ranks(1)
def test_growth_does_not_hide_a_failure(group):
    with named(group) as ep:
        x, ids = batch(0)
        for call in (lambda: buffer(ep, 3).dispatch(x, ids + 9), lambda: buffer(ep, 4)):
            with pytest.raises(ubep.CommError, match="has expert id"):
                call()


@contextlib.contextmanager
def on_the_fake(group, folder):
    with (
        pretend(folder, Die(7, 2, group.rank, group.rank, cores=4)) as npu,
        mock.patch.object(_buffers, "BACKEND", "ascend"),
    ):
        with named(group) as ep:
            yield npu, ep
        while _buffers._orphans:
            _buffers._orphans.pop().close()


def test_set_up_growth_and_calls_leave_the_current_device_alone(group, folder):
    with on_the_fake(group, folder) as (npu, ep), npu.device(1):
        for tokens in (3, 4):
            buffer(ep, tokens).dispatch(*batch(0))
            assert npu.acl.new("GetDevice") == 1


def test_a_graph_replays_after_growth_and_meets_a_rank_that_runs_eagerly(group, folder):
    (x, ids), weights = batch(group.rank), torch.ones(3, 2)
    with on_the_fake(group, folder) as (npu, ep), defined():
        ubep.cann.install()
        with npu.graph(), pytest.raises(RuntimeError, match=r"not made yet.*UBEP_MAX_TOKENS=3 or more"):
            layer(x, ids, weights, ep)
        unused, captured = buffer(ep, 1), buffer(ep, 3)
        with npu.graph() as replay:
            # The peer must keep the buffer too, though it has captured nothing.
            out = layer(x, ids, weights, ep) if group.rank == 0 else None
            with pytest.raises(RuntimeError, match=r"holds 3.*UBEP_MAX_TOKENS=4 or more"):
                buffer(ep, 4)
        between, largest = buffer(ep, 4), buffer(ep, 7)
        assert [is_open(each) for each in (unused, captured, between, largest)] == [False, True, False, True]
        for seed in (5, 6):
            for old, new in zip((x, ids), batch(seed + group.rank), strict=True):
                old.copy_(new)
            if group.rank == 0:
                replay()
            else:
                out = layer(x, ids, weights, ep)
            npu.synchronize()
            assert torch.equal(out, 2 * x)


def test_the_watchdog_logs_a_failed_replay_once(group, folder):
    (x, ids), records = batch(group.rank), queue.Queue()
    with (
        mock.patch.object(_watchdog, "PERIOD", 0.01),
        on_the_fake(group, folder) as (npu, ep),
        mock.patch.object(logging.getLogger("ubep"), "handlers", [logging.handlers.QueueHandler(records)]),
    ):
        buffer(ep, 3)
        with npu.graph() as replay:
            buffer(ep, 3).dispatch(x, ids)
        ids[2, 1] += 9 * group.rank
        replay()
        npu.synchronize()
        record = records.get(timeout=30)
        assert (record.levelname, record.threadName) == ("ERROR", "ubep watchdog")
        assert "rank 1 failed in dispatch 1, phase routing: token 2 has expert id" in record.message
    for thread in threading.enumerate():
        if thread.name == "ubep watchdog":
            thread.join(30)
            assert not thread.is_alive()
    assert records.empty()


@pytest.mark.ranks(1)
def test_no_buffer_is_closed_while_the_watchdog_reads_it(group, folder):
    reading, closed = threading.Event(), threading.Event()
    overlaps = []
    with mock.patch.object(_watchdog, "PERIOD", 0.01), on_the_fake(group, folder) as (_, ep):
        old = buffer(ep, 1)
        library, teardown = old._engine._library, old._engine._teardown

        def slow_read(native):
            if threading.current_thread().name == "ubep watchdog":
                reading.set()
                overlaps.append(closed.wait(0.2))
            return library.ubep_find_fault(native)

        old._engine._library = mock.Mock(wraps=library, ubep_find_fault=slow_read)
        teardown._library = mock.Mock(
            wraps=library, ubep_destroy=lambda native: closed.set() or library.ubep_destroy(native)
        )
        assert reading.wait(30)
        _buffers.release(_groups.resolve(**ep))
        assert closed.is_set()
        assert set(overlaps) == {False}


def test_the_ops_work_across_growth(group):
    with defined(), named(group) as ep:
        ubep.cann.install()
        for tokens in (1, 5, 2):
            check_layer(ep, tokens)


def send(ep, tokens):
    x, ids = torch.ones(tokens, 32), torch.zeros(tokens, 1, dtype=torch.int32)
    return ubep.cann.npu_moe_distribute_dispatch_v2(x, ids, **ep, moe_expert_num=2)


@pytest.mark.parametrize("backend_name", ["cpu", "ascend-sim", "collective"])
@pytest.mark.parametrize(
    ("before", "batches", "error"),
    [
        ([4], [4, 5], ubep.CommError),
        ([4], [5, 4], ubep.CommError),
        ([8], [4, 5], ubep.CommError),
        ([4], [9, 20], ValueError),
        ([], [4, 5], ValueError),
    ],
)
def test_uneven_batches_without_global_bs_raise_on_every_rank(group, backend_name, before, batches, error):
    with named(group) as ep, mock.patch.dict(os.environ, UBEP_BACKEND=backend_name, UBEP_WORKERS="2"):
        for tokens in before:
            send(ep, tokens)
        with pytest.raises(error, match="with global_bs=0 every rank must pass as many tokens"):  # noqa: PT012
            send(ep, batches[group.rank])
            send(ep, batches[group.rank])  # a rank may learn of another's fault only in its next call
        group.all_gather(None)
        ubep.cann.reset()
        assert send(ep, 5)[3].tolist() == [10 * (group.rank == 0)]
