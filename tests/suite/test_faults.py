"""Faults that only a kernel can find raise CommError on every rank, and never hang."""

import time

import pytest
import torch
from harness.rounds import Setup, combine, dispatch, is_fixed, on_device, round_trip, together

import ubep
from ubep.backends._call import Extras


def calls(ep, group, inputs, count=1, quant=None):
    for _ in range(count):
        ep.dispatch(*on_device(ep, inputs.xs[group.rank], inputs.ids[group.rank]), quant=quant)
        ep.synchronize()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("bad", "dtype"),
    [(6, torch.int32), (-2, torch.int64), (2**32 + 1, torch.int64), (2**32 - 1, torch.int64)],
)
def test_a_bad_id_is_named_on_every_rank_and_a_new_buffer_works(group, backend, protocol, bad, dtype):
    setup = Setup(num_experts=6)
    good, inputs = setup.inputs([4, 4, 4]), setup.inputs([4, 4, 4])
    inputs.ids[1] = inputs.ids[1].to(dtype)
    inputs.ids[1][2, 1] = bad
    message = f"rank 1 failed in dispatch 3, phase routing: token 2 has expert id {bad} in slot 1; use 0 to 5"
    with together(group, setup.buffer(group, backend, protocol)) as ep:
        round_trip(ep, group, good)
        for batch in (inputs, good):
            with pytest.raises(ubep.CommError, match=message) as raised:
                calls(ep, group, batch, 1 + is_fixed())
            assert (raised.value.ranks, raised.value.call, raised.value.phase) == ([1], 3, "routing")
    with setup.buffer(group, backend, protocol) as ep:
        round_trip(ep, group, good)


def test_rows_beyond_the_capacity(group, backend, protocol):
    setup = Setup(num_experts=2)
    inputs = setup.inputs([4, 4])
    inputs.ids = [torch.zeros(4, 2, dtype=torch.int64)] * 2
    message = "rank 0 failed in dispatch 1, phase sums: 16 rows were sent to it but its output holds 8"
    with (
        together(group, setup.buffer(group, backend, protocol)) as ep,
        pytest.raises(ubep.CommError, match=message),
    ):
        calls(ep, group, inputs, count=1 + group.rank)
    setup.capacity = 16
    with setup.buffer(group, backend, protocol) as ep:
        round_trip(ep, group, inputs)


@pytest.mark.parametrize("difference", ["operation", "quant", "handle"])
def test_ranks_in_different_calls(group, backend, protocol, difference):
    setup = Setup(num_experts=4)
    inputs = setup.inputs([4, 4])
    with together(group, setup.buffer(group, backend, protocol)) as ep:
        gots = [dispatch(ep, group, inputs) for _ in range(2)]

        def combine_of(got):
            ep.combine(got.x, got.handle, *on_device(ep, inputs.weights[group.rank]))
            ep.synchronize()

        options = {
            "the combine of dispatch 1": lambda: combine_of(gots[0]),
            "the combine of dispatch 2": lambda: combine_of(gots[1]),
            "a dispatch with quant=None": lambda: calls(ep, group, inputs),
            "a dispatch with quant='int8'": lambda: calls(ep, group, inputs, quant="int8"),
        }
        names = list(options)
        pair = {"handle": names[:2], "operation": names[1:3], "quant": names[2:]}[difference]
        with pytest.raises(ubep.CommError, match="its call 3 is") as raised:
            options[pair[group.rank]]()
        assert all(name in str(raised.value) for name in pair)


@pytest.mark.ranks(3)
def test_a_slow_rank_passes_and_a_silent_one_is_named(group, backend, protocol):
    setup = Setup(num_experts=6)
    inputs = setup.inputs([4, 4, 4])
    with setup.buffer(group, backend, protocol) as ep:
        time.sleep(0.1 * (group.rank == 2))
        round_trip(ep, group, inputs)
    setup.timeout = 0.3
    with together(group, setup.buffer(group, backend, protocol)) as ep:
        if group.rank != 2:
            with pytest.raises(ubep.CommError, match="dispatch 1, phase headers: it waited for rank 2"):
                calls(ep, group, inputs)


@pytest.mark.launches
def test_a_failure_shows_in_the_results_when_no_python_runs_between_calls(group, backend, protocol):
    setup = Setup(num_experts=4)
    good, bad = setup.inputs([4, 4]), setup.inputs([4, 4])
    bad.ids[1][0, 0] = 4
    with together(group, setup.buffer(group, backend, protocol)) as ep:
        got = dispatch(ep, group, good)
        launch = ep._engine._launch
        ep._engine._launch = lambda *arguments: launch(*arguments) and 0
        for inputs in (bad, good):
            failed = ep.dispatch(*on_device(ep, inputs.xs[group.rank], inputs.ids[group.rank]))
            assert failed.counts.tolist() == [0, 0]
        x, ids, by_source = on_device(ep, good.xs[group.rank], good.ids[group.rank], torch.ones(4).int())
        into = ep.wrap_handle(by_source.new_empty(256), 4, 16)
        ep.dispatch_unchecked(x, ids.contiguous(), None, None, None, into, Extras(source_counts=by_source))
        assert by_source.tolist() == [0] * 4
        assert ep.combine(got.x, got.handle, *on_device(ep, good.weights[group.rank])).isnan().all()
        with pytest.raises(ubep.CommError, match="expert id 4"):
            ep.synchronize()


@pytest.mark.ranks(3)
def test_a_long_wait_between_two_rows_of_one_token(group, backend):
    setup = Setup(num_experts=3, hidden=112, workers=2)
    inputs = setup.inputs([4] * 3)
    inputs.ids = [torch.tensor([[(rank + 1) % 3, (rank + 2) % 3]] * 4) for rank in range(3)]
    with setup.buffer(group, backend, "tff") as ep:
        got = dispatch(ep, group, inputs)
        time.sleep(0.3 * (group.rank == 1))
        combine(ep, group, inputs, got)
