"""Capture and replay with the device's own graphs. Collected only for back ends that have a device."""

import pytest
import torch
from harness import rounds
from harness.rounds import Setup

from ubep import reference
from ubep.backends._registry import BACKENDS
from ubep.backends._runtimes import runtime


@pytest.mark.ranks(1, 2, "all")
def test_a_captured_round_trip_replays_with_new_contents(group, device_backend, protocol):
    name = BACKENDS[device_backend].runtime
    module = runtime(name)
    setup, tokens = Setup(2 * group.size, hidden=300), [3] * group.size
    own = lambda inputs: [each[group.rank] for each in (inputs.xs, inputs.ids, inputs.weights)]  # noqa: E731
    with rounds.together(group, setup.buffer(group, device_backend, protocol)) as ep:
        x, ids, weights = held = [
            each.contiguous() for each in rounds.on_device(ep, *own(setup.inputs(tokens)))
        ]
        graph = module.NPUGraph() if name == "npu" else module.CUDAGraph()
        with module.graph(graph):
            got = ep.dispatch(x, ids)
            out = ep.combine(got.x, got.handle, weights)
        for seed in (1, 2, 3):
            inputs = setup.inputs(tokens, seed)
            new_x, new_ids, new_weights = own(inputs)
            for tensor, new in zip(held, own(inputs), strict=True):
                tensor.copy_(new)
            for _ in range(seed):
                graph.replay()
            ep.synchronize()
            rounds.check_dispatch(got, group, inputs)
            sent = new_x[:, None].expand(-1, setup.top_k, -1)
            rounds.assert_same_bits(out, reference.combine(sent, new_ids >= 0, new_weights))
            # An odd number of calls, so that the next replay meets the other half of the window.
            rounds.dispatch(ep, group, inputs)


def test_a_graph_sees_a_table_that_came_after_it(group, device_backend):
    name = BACKENDS[device_backend].runtime
    module = runtime(name)
    inputs = (setup := Setup(2 * group.size)).inputs([3] * group.size)
    with rounds.together(group, setup.buffer(group, device_backend, "sp")) as ep:
        x, ids = rounds.on_device(ep, inputs.xs[group.rank], inputs.ids[group.rank].contiguous())
        graph = module.NPUGraph() if name == "npu" else module.CUDAGraph()
        with module.graph(graph):
            got = ep.dispatch(x, ids)
        ep.set_placement(torch.arange(setup.num_experts).flip(0).view(group.size, 2))
        graph.replay()
        ep.synchronize()
        inputs.ids = [setup.num_experts - 1 - each for each in inputs.ids]
        rounds.check_dispatch(got, group, inputs)
