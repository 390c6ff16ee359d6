"""Buffers on groups that span several fabrics, and the fall back to `collective`."""

import dataclasses
import gc
import os
import re
import signal
import time
import warnings
from unittest import mock

import pytest
import torch
from harness.rounds import Setup, assert_same_bits, check_dispatch, dispatch, on_fabrics, round_trip, together
from harness.torch_state import STATES

import ubep
from ubep import reference
from ubep._alltoall import Exchanger
from ubep.backends import _choice
from ubep.backends.spanning._routes import Routing

TWO_BY_TWO = ubep.Topology.cluster(2, 2)
APART = Setup(num_experts=4, workers=1, topology=ubep.Topology.cluster(2, 1))
every_inside = pytest.mark.parametrize("inside", ["cpu", "collective"])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("inside", ["cpu", "ascend-sim", "simt-sim", "collective"])
def test_a_buffer_spans_two_fabrics(group, inside):
    setup = Setup(num_experts=8, hidden=300, top_k=3, max_tokens=20, topology=TWO_BY_TWO)
    for route in ("fast", "direct"):
        with ubep.Buffer(
            group, 8, 300, 3, 20, backend=inside, workers=2, topology=TWO_BY_TWO, route=route
        ) as ep:
            assert ep.backend == inside
            assert (ep.window_bytes > 0) == (inside != "collective")
            for quant in (None, "int8"):
                round_trip(ep, group, setup.inputs([20, 0, 3, 11]), quant)


@pytest.mark.ranks(3)
def test_fabrics_are_detected_and_a_topology_cannot_join_them(group):
    with on_fabrics(group, 2):
        with ubep.Buffer(group, 6, 8, 2, 4) as ep:
            round_trip(ep, group, Setup(num_experts=6).inputs([4, 4, 4]))
        with pytest.raises(ValueError, match="ranks 0 and 2 in one fabric, but they cannot map"):
            ubep.Buffer(group, 6, 8, 2, 4, topology=ubep.Topology.cm384(3))
        with pytest.raises(ValueError, match=re.escape("these have [1, 2] ranks")):
            ubep.Buffer(group, 6, 8, 2, 4, route="fast")


@pytest.mark.parametrize("broken", ["describe", "_known_answer.run"])
def test_auto_falls_back_to_collective_together_and_a_name_never_does(group, broken):
    fresh = group.duplicate()
    owner, _, name = f"ubep.backends._choice.{broken}".rpartition(".")
    real = getattr(_choice if name == "describe" else _choice._known_answer, name)

    def fails_on_rank_1(*given):
        result = real(*given)
        if group.rank == 1:
            raise RuntimeError("no kernels here")
        return result

    with mock.patch(f"{owner}.{name}", fails_on_rank_1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ubep.Buffer(fresh, 4, 8, 2, 4) as ep:
            assert ep.backend == "collective"
            round_trip(ep, fresh, Setup(num_experts=4).inputs([4, 3]))
        for named in ({"backend": "cpu"}, {"protocol": "sp"}):
            with pytest.raises(RuntimeError, match="no kernels here"):
                ubep.Buffer(fresh, 4, 8, 2, 4, **named)
    assert ["rank 1: no kernels here" in str(each.message) for each in caught] == [True] * (group.rank == 0)


@pytest.mark.parametrize("state", STATES)
def test_the_callers_torch_state_changes_no_bit(group, state):
    """The rows are subnormal, and long enough for torch's threads to share."""
    setup = dataclasses.replace(APART, hidden=20_000, dtype=torch.float32)
    inputs = setup.inputs([4, 4])
    for x in inputs.xs:
        x[:, ::2] *= 1e-40
    x, ids, weights = (each[group.rank] for each in (inputs.xs, inputs.ids, inputs.weights))
    wanted = reference.combine(x[:, None].expand(-1, 2, -1), ids >= 0, weights)
    torch.set_num_threads(2)
    try:
        with STATES[state]():
            ep = setup.buffer(group, "collective", "auto")
            got, quantized = ep.dispatch(x, ids), ep.dispatch(x, ids, quant="fp8")
            out = ep.combine(got.x, got.handle, weights)
    finally:
        torch.set_num_threads(1)
    with together(group, ep):
        check_dispatch(got, group, inputs)
        check_dispatch(quantized, group, inputs, "fp8")
        assert_same_bits(out, wanted)
        assert not out.is_inference() or state == "inference mode"
        round_trip(ep, group, inputs)


def test_the_compiler_gets_none_of_the_sums_to_fuse(group):
    graphs, inputs = [], APART.inputs([4, 4])
    with together(group, APART.buffer(group, "collective", "auto")) as ep:
        got = dispatch(ep, group, inputs)
        compiled = torch.compile(ep.combine, backend=lambda graph, _: graphs.append(graph.code) or graph)
        out = compiled(got.x, got.handle, inputs.weights[group.rank])
        assert_same_bits(out, ep.combine(got.x, got.handle, inputs.weights[group.rank]))
    assert not re.search("add|mul", "".join(graphs))


@every_inside
@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("needs", KeyError("oops")),
        ("exchange", MemoryError("oops")),
        ("exchange", RuntimeError("oops")),
    ],
)
def test_an_ordinary_exception_reaches_the_peers_in_its_own_words(group, inside, step, error):
    inputs, words = (
        APART.inputs([4, 4]),
        rf"rank 1 failed in dispatch 1.*it raised {type(error).__name__}: .?oops",
    )
    with together(group, APART.buffer(group, inside, "sp")) as ep:
        if group.rank == 1:
            broken = mock.patch.object(Exchanger if step == "exchange" else Routing, step, side_effect=error)
            with broken, pytest.raises(type(error), match="oops"):
                dispatch(ep, group, inputs)
        with pytest.raises(ubep.CommError, match=words) as caught:
            dispatch(ep, group, inputs)
        assert caught.value.ranks == [1]


def test_a_message_that_is_still_arriving_is_not_read(group):
    with together(group, APART.buffer(group, "collective", "auto")) as ep:
        peers = ep._engine._peers
        message = peers._messages[1 - group.rank]
        message[:9], message[-1] = list(b"[3, 1, 7,"), 1
        assert peers._heard() == {}
        message[:] = 0


def held():
    return {(kind, each) for kind in ("fd", "task") for each in os.listdir(f"/proc/self/{kind}")}


@every_inside
def test_a_closed_buffer_keeps_no_descriptor_and_no_thread(group, inside):
    before = held()
    with APART.buffer(group, inside, "sp") as ep:
        round_trip(ep, group, APART.inputs([4, 4]))
    end = time.monotonic() + 20
    while len(held()) > len(before) and time.monotonic() < end:
        time.sleep(0.01)
    assert len(held()) <= len(before)
    assert ep.backend == inside


def collects_in_a_child():
    """As a data loader's worker does, once it has allocated enough."""
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        gc.collect()
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("inside", "end"), [("cpu", "closed"), ("cpu", "dropped in a cycle"), ("collective", "failed")]
)
def test_a_forked_child_can_collect_what_is_left_of_a_buffer(group, inside, end):
    """Rank 1 keeps its own open meanwhile."""
    gc.disable()
    try:
        ep = dataclasses.replace(APART, timeout=0.1 if end == "failed" else 60).buffer(group, inside, "sp")
        if group.rank == 0:
            garbage = [ep]
            garbage.append(garbage)
            if end == "failed":
                with pytest.raises(ubep.CommError) as caught:
                    dispatch(ep, group, APART.inputs([4, 4]))
                garbage.append(caught.value)
                del caught
            if end != "dropped in a cycle":
                ep.close()
            del ep, garbage
            assert collects_in_a_child()
        group.all_gather(None)
    finally:
        gc.enable()
