"""Ranks that serve on after others were killed or stopped, as real processes."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from fakes.acl import npu, toolkit
from fakes.gpu import toolkit as gpu_toolkit
from fakes.gpu import torch_cuda
from harness.forms import Form
from harness.placed import placed_round_trip
from harness.ranks import PRELOADED
from harness.rounds import Setup, on_device

import ubep
from ubep import _service
from ubep._bootstrap import addresses
from ubep._bootstrap.notices import Notices
from ubep.backends.native._engine import NativeEngine

# Experts 3 and 4 have one replica each.
TABLE = [[0, 1], [2, 0], [3, 1], [2, 4]]
SETUP = Setup(num_experts=5, hidden=24, top_k=3, max_tokens=5, workers=1, placement=TABLE, timeout=600.0)
TWO_BY_TWO = ubep.Topology.cluster(2, 2)


def launch(function, victims=(), size=4, **arguments):
    """As a launcher that lets survivors live. Rank 0 serves the store."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = [
        context.Process(target=run_rank, args=(rank, size, port, function, arguments)) for rank in range(size)
    ]
    with contextlib.ExitStack() as started:
        for process in ranks:
            process.start()
            started.callback(process.join)
            started.callback(process.kill)
        end = time.monotonic() + 60
        survivors = [process for rank, process in enumerate(ranks) if rank not in victims]
        while (
            None in (codes := [each.exitcode for each in survivors])
            and not any(codes)
            and time.monotonic() < end
        ):
            time.sleep(0.02)
        assert codes == [0] * len(survivors)


def run_rank(rank, size, port, function, arguments):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    function(ubep.init(), **arguments)


def make(group, kind, **changed):
    setup = dataclasses.replace(SETUP, **changed)
    if kind in ("direct", "fast", "fixed"):
        return dataclasses.replace(setup, topology=TWO_BY_TWO, route=kind).buffer(group, "cpu", "sp")
    if isinstance(kind, tuple):
        kind, folder = kind
        mock.patch("harness.forms.scribble").start()  # torch's operators do not wait for a fake's stream
        if kind == "ascend":
            make.fake = npu.install(folder, npu.Die(7, 2, group.rank, group.rank))
        else:
            make.fake = torch_cuda.pretend(folder, kind, torch_cuda.Place(gpu=group.rank))
            make.fake.__enter__()
    return setup.buffer(group, kind, "sp")


def lose(how=signal.SIGKILL):
    os.kill(os.getpid(), how)


def serve_until_it_fails(ep, group):
    x, ids = on_device(ep, *(each[group.rank] for each in dataclasses.astuple(SETUP.inputs([5] * 4))[1:3]))
    with pytest.raises(ubep.CommError) as caught:  # noqa: PT012
        for _ in range(1000):
            got = ep.dispatch(x, ids)
            ep.combine(got.x, got.handle)
            ep.synchronize()
    return caught.value


def check_service(ep, group, excluded, kind="cpu", call=1):
    assert (ep.placement[excluded] == -1).all()
    inputs = SETUP.inputs([0 if rank in excluded else 5 - rank for rank in range(4)])
    topology = TWO_BY_TWO if kind in ("direct", "fast", "fixed") else None
    for turn, form in enumerate(
        [Form("padded", weighted=True), Form(quant="int8", sums="presum", split=True)]
    ):
        placed_round_trip(ep, group, inputs, form, call + 2 * turn, topology)


def finish(ep):
    ep.group.all_gather(None)
    ep.close()


def killed(group, kind, lost, at):
    """`at` counts the victim's launches, of which the second is in its first combine."""
    ep = make(group, kind)
    group.all_gather(None)
    if group.rank in lost:
        calls, run = iter(range(at, -1, -1)), type(ep._engine)._run
        time.sleep(0.1 * lost.index(group.rank))
        mock.patch.object(
            type(ep._engine), "_run", lambda *given: run(*given) if next(calls) else lose()
        ).start()
    error = serve_until_it_fails(ep, group)
    assert error.ranks == lost, error
    assert ep.exclude(error.ranks) == lost
    check_service(ep, group, lost, kind)
    assert sum(ep.group.all_gather(ep.stats().rows)).sum() > 0
    finish(ep)


@pytest.mark.parametrize(
    ("kind", "lost", "at"),
    [
        ("cpu", [0], 0),
        ("cpu", [0, 2], 1),
        ("ascend-sim", [3], 1),
        ("simt-sim", [1, 2], 0),
        ("collective", [0, 3], 1),
        ("fast", [0], 1),
        ("direct", [2, 3], 0),
        ("fixed", [1, 3], 2),
        ("cuda", [0], 1),
    ],
)
def test_survivors_name_the_same_ranks_and_serve_on(kind, lost, at):
    kind = (kind, gpu_toolkit.built(kind)) if kind == "cuda" else kind
    launch(killed, lost, kind=kind, lost=lost, at=at)


def lost_again(group, step, second, apart):
    """`apart` is as on different hosts, where no rank sees another's process."""
    if apart:
        mock.patch("ubep._bootstrap.processes._state", return_value="?").start()
    ep = make(group, "cpu")
    group.all_gather(None)
    if group.rank == 3:
        lose()
    error = serve_until_it_fails(ep, group)
    if group.rank == second:
        owner, name = {"meeting": (_service.Service, "_meet"), "set-up": (NativeEngine, "_connect")}[step]
        mock.patch.object(owner, name, side_effect=lambda *_: lose()).start()
    assert set(error.ranks) - {second} == {3}
    assert ep.exclude(error.ranks) == [second, 3]
    check_service(ep, group, [second, 3])
    finish(ep)


@pytest.mark.parametrize(
    ("step", "second", "apart"), [("meeting", 0, True), ("set-up", 0, False), ("set-up", 1, True)]
)
def test_a_second_loss_during_exclude(step, second, apart):
    launch(lost_again, [second, 3], step=step, second=second, apart=apart)


def stopped_and_woken(group, kind):
    ep = make(group, kind, timeout=1.5)
    sleeper = group.all_gather(os.getpid())[2]
    if group.rank == 2:
        lose(signal.SIGSTOP)
        error = serve_until_it_fails(ep, group)  # whose first call still writes the old windows
        assert (error.ranks, "rank 2 has been excluded" in str(error)) == ([2], True), error
        for ranks in ([2], [0, 1, 3]):
            with pytest.raises(ubep.CommError, match="rank 2 has been excluded"):
                ep.exclude(ranks)
        return ep.close()
    error = serve_until_it_fails(ep, group)
    assert ep.exclude(error.ranks) == error.ranks == [2]
    ep.group.all_gather(None)
    os.kill(sleeper, signal.SIGCONT)
    for call in range(1, 21, 4):
        check_service(ep, group, [2], kind, call)
        time.sleep(0.05)
    return finish(ep)


@pytest.mark.parametrize("kind", ["cpu", "direct", "ascend"])
def test_a_stopped_rank_that_wakes_up_spoils_nothing_and_learns_that_it_was_excluded(kind):
    launch(stopped_and_woken, kind=(kind, toolkit.built().folder) if kind == "ascend" else kind)


def in_good_order_and_then_killed(group):
    ep = make(group, "cpu")
    x, ids = (each[group.rank] for each in dataclasses.astuple(SETUP.inputs([5] * 4))[1:3])
    got = ep.dispatch(x, ids)
    for wrong, error in (([4], ValueError), (1, TypeError)):
        with pytest.raises(error, match=r"rank"):
            ep.exclude(wrong)
    assert ep.exclude([1]) == [1]
    if group.rank == 1:
        with pytest.raises(ubep.CommError, match="rank 1 has been excluded"):
            ep.dispatch(x, ids)
        return
    with pytest.raises(ValueError, match="from before an exclude"):
        ep.combine(got.x, got.handle)
    assert ep.stats().rows.sum() == got.counts.sum()
    ep.set_placement([[0, 1], [-1, -1], [3, 2], [4, 0]])
    check_service(ep, group, [1])
    ep.group.all_gather(None)
    if group.rank == 2:
        lose()
    error = serve_until_it_fails(ep, group)
    assert (error.ranks, str(error).startswith("rank 2 on ")) == ([2], True), error
    assert ep.exclude(error.ranks) == [1, 2]
    check_service(ep, group, [1, 2])
    finish(ep)


def test_a_rank_leaves_in_good_order_and_a_later_loss_has_its_old_number():
    launch(in_good_order_and_then_killed, [2])


def test_a_notice_counts_with_the_secret_alone_however_slowly_it_comes():
    notices = Notices(0, is_one_host=True)
    assert notices.card.address == "127.0.0.1"
    with socket.create_connection(notices.card[:2]) as slow:
        for text in (b'["wrong", "news"]', b"\xff", b"7", b"[1, 2]", b""):
            with socket.create_connection(notices.card[:2]) as connection:
                connection.sendall(text)
        slow.sendall(f'["{notices.card.secret}", '.encode())
        assert notices.heard() == []
        slow.sendall(b'"news"]')
    assert notices.heard() == ["news"]
    notices.close()


def test_hosts_that_know_only_their_loopback_address_cannot_exclude_and_accuse_nobody(group):
    with (
        mock.patch.object(addresses, "network", return_value=str(group.rank)),
        mock.patch.object(addresses, "own", return_value="127.0.1.1"),
        Setup(num_experts=2).buffer(group, "cpu", "sp") as ep,
    ):
        with pytest.raises(RuntimeError, match="set GLOO_SOCKET_IFNAME"):
            ep.exclude([1 - group.rank])
        assert ep._service._notices.tell([0, 1]) == set()


def lost_in_set_placement(group):
    """Rank 2 alone misses the new table, and after that a loss must keep its old number."""
    ep, moved = make(group, "cpu"), [[4, 3], [2, 0], [1, 0], [3, 4]]
    if group.rank == 0:
        mock.patch.object(_service, "require_same_table", side_effect=lambda *_: lose()).start()
    ep.set_placement(moved)
    if group.rank == 2:
        ep._service.held = list(np.array(TABLE))
    ep.exclude([0])
    assert ep.placement.tolist() == [[-1, -1], moved[1], TABLE[2], moved[3]]
    check_service(ep, group, [0])
    ep.group.all_gather(None)
    if group.rank == 3:
        lose()
    with pytest.raises(ubep.CommError, match="rank 3 has exited") as caught:
        ep.set_placement(TABLE)
    assert ep.exclude(caught.value.ranks) == [0, 3]
    check_service(ep, group, [0, 3])
    finish(ep)


def test_after_a_loss_in_set_placement_each_rank_serves_what_it_holds():
    launch(lost_in_set_placement, [0, 3])


def exclude_ends_on_one_rank_only(group):
    ep, make_engine = make(group, "cpu"), _service.make_engine

    def fails_once(*given):
        engine = make_engine(*given)
        mock.patch.stopall()
        time.sleep(0.2)
        engine.close()
        if group.rank == 2:
            lose()
        raise ubep.CommError("its last step failed")

    if group.rank in (1, 2):
        mock.patch.object(_service, "make_engine", fails_once).start()
    ep.exclude([3])
    if group.rank == 0:
        error = serve_until_it_fails(ep, group)
        assert error.ranks == [2], error
        ep.exclude(error.ranks)
    if group.rank != 3:
        check_service(ep, group, [2, 3])
        finish(ep)


def test_a_rank_that_has_left_exclude_joins_those_that_try_again():
    launch(exclude_ends_on_one_rank_only, [2])


def test_the_example():
    subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "examples/survive.py", "--ranks", "2"],
        check=True,
        timeout=100,
    )


def masks_under_deep_ep(group, at):
    """Expert e multiplies by e + 1. Rank 1 dies in its launch `at`, and rank 3 is masked later."""
    buffer, experts = ubep.deep_ep.Buffer(group, low_latency_mode=True, enable_shrink=True), 8
    inputs = Setup(experts, 128, 3).inputs([4] * 4)
    x, ids, weights = (each[group.rank] for each in (inputs.xs, inputs.ids, inputs.weights))
    status, stats = torch.empty(4, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)

    def step(may_be_early=False):
        before = stats.clone()
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, 4, experts, stats, use_fp8=False, return_recv_hook=True
        )
        hook()
        assert (stats - before).equal(counts)
        gains = torch.arange(2 * group.rank + 1, 2 * group.rank + 3)[:, None, None]
        buffer.get_next_low_latency_combine_buffer(handle).copy_(rows * gains)
        out = buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)[0]
        buffer.low_latency_query_mask_buffer(status)
        terms = x[:, None] * (ids + 1)[..., None]
        return any(
            out.equal(ubep.reference.combine(terms, masked[ids // 2] == 0, weights))
            for masked in (
                status,
                status * (not may_be_early),
            )  # a combine may have ended before the loss showed
        )

    assert step()
    if group.rank == 1:
        calls, run = iter(range(at, -1, -1)), NativeEngine._run
        mock.patch.object(NativeEngine, "_run", lambda *given: run(*given) if next(calls) else lose()).start()
    assert step(may_be_early=at == 3)
    assert status.tolist() == [0, 1, 0, 0]
    buffer.low_latency_update_mask_buffer(0, True)
    buffer.low_latency_update_mask_buffer(0, False)
    with pytest.raises(ValueError, match="rank 1 has been excluded"):
        buffer.low_latency_clean_mask_buffer()
    if group.rank != 3:
        buffer.low_latency_update_mask_buffer(3, True)

        assert step()
        assert status.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("at", range(4))
def test_deep_ep_masks_a_lost_rank_in_any_launch_and_goes_on(at):
    launch(masks_under_deep_ep, [1], at=at)


def elastic_under_cann(group):
    """Rank 1 dies, and rank 3 takes its number. Expert e multiplies by e + 1."""
    ubep.cann.register_group("ep", group)
    whole = torch.tensor([0, 4, 0, 8, *range(4), *range(4)], dtype=torch.int32)
    shrunk = torch.tensor([1, 3, 0, 6, 0, -1, 2, 1, 0, 3, 2, -1], dtype=torch.int32)

    def step(info, order):
        inputs, place = Setup(2 * len(order), 32, 2).inputs([4] * len(order)), order.index(group.rank)
        x, ids, weights = inputs.xs[place], inputs.ids[place].int(), inputs.weights[place]
        names = {"group_ep": "ep", "ep_world_size": 4, "ep_rank_id": group.rank, "moe_expert_num": 8}
        rows, _, assist, counts, by_source, *_ = ubep.cann.npu_moe_distribute_dispatch_v2(
            x, ids, **names, elastic_info=info
        )
        want = ubep.reference.dispatch(inputs.xs, inputs.ids, inputs.num_experts, place)
        assert (len(rows), len(by_source), by_source[-1]) == (32, 8, len(want.x))
        assert counts.equal(want.counts)
        assert rows[: len(want.x)].equal(want.x)
        rows[: len(want.x)] *= 2 * place + 1 + torch.repeat_interleave(counts)[:, None]
        out = ubep.cann.npu_moe_distribute_combine_v2(
            rows, ids, assist, by_source, weights, **names, elastic_info=info
        )
        assert out.equal(ubep.reference.combine(x[:, None] * (ids + 1)[..., None], ids >= 0, weights))

    step(whole, [0, 1, 2, 3])
    group.all_gather(None)
    if group.rank == 1:
        lose()
    with pytest.raises(ubep.CommError, match="rank 1 has exited"):
        step(whole, [0, 1, 2, 3])
    for word, message in ((3, "each must keep its 2"), (9, "each table must undo the other")):
        with pytest.raises(ValueError, match=message):
            step(shrunk.index_fill(0, torch.tensor(word), 1), [0, 3, 2])
    for _ in range(2):
        step(shrunk, [0, 3, 2])


def test_canns_elastic_info_renumbers_the_survivors():
    launch(elastic_under_cann, [1])
