"""How often a buffer across fabrics reads on the host, and its fixed route in a graph, on a fake NCCL."""

import dataclasses
import os
import signal
import time

import pytest
import torch
from fakes.process_groups import pretend
from harness import forms
from harness.forms import Form
from harness.ranks import LocalRanks
from harness.rounds import Setup, assert_same_numbers, on_fabrics, together

import ubep
from ubep import deep_ep

SETUP = Setup(num_experts=8, hidden=256, top_k=3, max_tokens=6, topology=ubep.Topology.cluster(2, 2))
FIXED = dataclasses.replace(SETUP, route="fixed")
TOKENS = [6, 0, 3, 5]


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(size=4) as pool:
        yield pool


def own(group, inputs):
    return [each[group.rank].clone() for each in (inputs.xs, inputs.ids, inputs.weights)]


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("inside", "route", "most"),
    [("cpu", "fast", 1), ("cpu", "direct", 1), ("cpu", "fixed", 0), ("collective", None, 1)],
)
def test_only_a_counted_dispatch_reads_on_the_host_and_only_once(group, inside, route, most):
    setup = dataclasses.replace(SETUP, route=route, topology=route and SETUP.topology)
    x, ids, weights = own(group, inputs := setup.inputs(TOKENS))
    with pretend("nccl") as device, together(group, setup.buffer(group, inside, "sp")) as ep:

        def reading(count, call, *arguments, **keywords):
            device.host_reads.clear()
            result = call(*arguments, **keywords)
            assert len(device.host_reads) == count, device.host_reads
            return result

        reading(most, lambda: ep.start_dispatch(x, ids, weights > 0, "fp8", layout="padded").finish())
        got = reading(most, ep.dispatch, x, ids, weights=weights)
        reading(0, ep.redispatch, x, got.handle)
        reading(0, ep.combine, got.x, got.handle, weights)
        reading(0, lambda: ep.start_combine(got.x, got.handle, got.weights, presum=True).finish())
        got.handle._routing = got.handle._routing.clone()  # as when activations are offloaded
        reading(most, ep.combine, got.x, got.handle, weights)
        forms.combine(ep, group, inputs, Form(), got)
        for form in (Form("tokens", weighted=True, split=True), Form(quant="int8", sums="presum")):
            forms.round_trip(ep, group, inputs, form)


def captured(device, ep, x, ids, weights):
    with device.capture() as replay:
        got = ep.dispatch(x, ids, weights=weights)
        started = ep.start_dispatch(x, ids, quant="int8", layout="padded").finish()
        sums = ep.combine(got.x, got.handle, weights), ep.combine(got.x, got.handle, got.weights, presum=True)
    return replay, got, started, sums


@pytest.mark.ranks(4)
def test_a_graph_replays_the_fixed_route_with_other_routing(group):
    given = own(group, FIXED.inputs(TOKENS))
    with pretend("nccl") as device, together(group, FIXED.buffer(group, "cpu", "sp")) as ep:
        assert ep.can_be_captured
        replay, got, started, sums = captured(device, ep, *given)
        for seed in (1, 2):
            inputs = FIXED.inputs(TOKENS, seed)
            for tensor, new in zip(given, own(group, inputs), strict=True):
                tensor.copy_(new)
            if group.rank == seed:  # it runs the step eagerly, and meets the others' replay
                _, got_now, started_now, sums_now = captured(device, ep, *given)
            else:
                replay()
                got_now, started_now, sums_now = got, started, sums
            ep.synchronize()
            for result, form in ((got_now, Form(weighted=True)), (started_now, Form("padded", quant="int8"))):
                forms.check(result, forms.expect(ep, group, inputs, form, inputs.xs, None, form.quant), form)
            x, ids, weights = given
            rows = x[:, None].expand(-1, 3, -1)
            for out, ranks in zip(sums_now, (None, ids // 2), strict=True):
                wanted = ubep.reference.combine(rows, ids >= 0, weights, ranks=ranks, topology=FIXED.topology)
                assert_same_numbers(out, wanted)


@pytest.mark.ranks(4)
def test_a_graph_of_the_fixed_route_sees_a_new_table_or_refuses_it(group):
    table = torch.arange(8).view(4, 2)
    given = own(group, inputs := FIXED.inputs(TOKENS))
    inputs.ids = [7 - each for each in inputs.ids]
    with pretend("nccl") as device:
        with together(group, FIXED.buffer(group, "cpu", "sp")) as ep:
            captured(device, ep, *given)
            with pytest.raises(ValueError, match="would not see one; make the buffer with placement="):
                ep.set_placement(table)
        with together(group, dataclasses.replace(FIXED, placement=table).buffer(group, "cpu", "sp")) as ep:
            replay, got, _, _ = captured(device, ep, *given)
            ep.set_placement(7 - table)
            replay()
            ep.synchronize()
            form = Form(weighted=True)
            forms.check(got, forms.expect(ep, group, inputs, form, inputs.xs), form)


def until_it_raises(ep):
    for _ in range(600):
        ep.synchronize()
        time.sleep(0.05)


@pytest.mark.ranks(4)
def test_a_bad_id_in_a_replay_fails_every_fabric_and_shows_in_the_data(group):
    x, ids, weights = own(group, FIXED.inputs([4] * 4))
    with pretend("nccl") as device, together(group, FIXED.buffer(group, "cpu", "sp")) as ep:
        replay, got, _, sums = captured(device, ep, x, ids, weights)
        ids[:] = torch.tensor([0, 4, 7])
        ids[2, 1] = 8 if group.rank == 3 else 4
        replay()
        assert all(out.isnan().all() for out in sums)
        assert got.counts.any() == (group.rank == 0)
        with pytest.raises(
            ubep.CommError, match=r"rank 3 failed in dispatch 5.*token 2 has expert id 8 in slot 1"
        ):
            until_it_raises(ep)


@pytest.mark.ranks(4)
def test_fabrics_that_combine_different_handles_get_no_sums(group):
    x, ids, weights = own(group, FIXED.inputs([4] * 4))
    with pretend("nccl"), together(group, FIXED.buffer(group, "cpu", "sp")) as ep:
        got = [ep.dispatch(x, ids) for _ in range(2)][group.rank // 2]
        assert ep.combine(got.x, got.handle, weights).isnan().all()
        with pytest.raises(
            ubep.CommError, match=r"its call 3 is the combine of dispatch . .* dispatch . with"
        ):
            until_it_raises(ep)


@pytest.mark.ranks(4)
def test_a_handle_that_no_longer_matches_the_hosts_copy_gives_no_sums(group):
    with pretend("nccl"), together(group, SETUP.buffer(group, "cpu", "sp")) as ep:
        x, ids, weights = own(group, SETUP.inputs([4] * 4))
        got, other = ep.dispatch(x, ids), ep.dispatch(x, 7 - ids)
        got.handle._routing.copy_(other.handle._routing)
        with pytest.raises(ubep.CommError, match="routing has been overwritten"):  # noqa: PT012
            assert ep.combine(got.x, got.handle, weights).isnan().all()
            until_it_raises(ep)


def killed_under_replay(group):
    setup = dataclasses.replace(FIXED, timeout=600.0)
    with pretend("nccl") as device:
        ep = setup.buffer(group, "cpu", "sp")
        replay, got, _, sums = captured(device, ep, *own(group, setup.inputs([4] * 4)))
        ep.synchronize()
        group.all_gather(None)
        if group.rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        replay()
        assert all(out.isnan().all() for out in sums)
        assert not got.counts.any() or group.rank == 0  # whose counterpart lives
        with pytest.raises(ubep.CommError, match="rank 3 has exited") as caught:
            until_it_raises(ep)
        assert caught.value.ranks == [3]


def test_a_replay_that_waits_for_a_killed_rank_ends_in_nan():
    with LocalRanks(size=4) as pool:
        pool.run(4, killed_under_replay, awaited=[0, 1, 2])


@pytest.mark.ranks(4)
def test_deep_eps_low_latency_mode_takes_the_fixed_route(group):
    x, ids, weights = own(group, SETUP.inputs([4] * 4))
    with pretend("nccl") as device, on_fabrics(group, 2):
        buffer = deep_ep.Buffer(group, low_latency_mode=True)

        def step():
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 6, 8, use_fp8=False)
            return buffer.low_latency_combine(rows, ids, weights, handle)[0]

        wanted = step()
        with device.capture() as replay:
            out = step()
        out.zero_()
        replay()
        assert_same_numbers(out, wanted)
        group.all_gather(None)
        buffer.destroy()
