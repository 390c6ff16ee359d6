"""Calls on two ranks that together reach every sync of the kernels, for scripts/ci/remove_syncs.py."""

import contextlib
import ctypes
import functools
import os
import traceback
from unittest import mock

import pytest
import torch
from harness import forms
from harness.placed import placed_round_trip
from harness.rounds import PROTOCOLS, Setup, dispatch, on_device, round_trip

import ubep
from ubep._lib import FOLDER
from ubep.backends._abi import constants


@contextlib.contextmanager
def buffer(setup, group, backend, protocol):
    """Both ranks leave it together, and both raise if either does, so they can go on to another case."""
    setup.timeout = 5.0  # a kernel that lacks a sync may wait for ever
    with setup.buffer(group, backend, protocol) as ep:
        try:
            yield ep
        except BaseException:
            ep.close()  # which ends the peer's wait
            group.all_gather(False)
            raise
        assert all(group.all_gather(True)), "the other rank failed"


def trips(group, backend, protocol, setup, tokens):
    with buffer(setup, group, backend, protocol) as ep:
        for seed, quant in enumerate([None, "int8"]):
            round_trip(ep, group, setup.inputs(tokens, seed), quant)


def small(group, backend, protocol):
    trips(group, backend, protocol, Setup(num_experts=4, hidden=600), [4, 3])


def slices_of_the_rows(group, backend, protocol):
    trips(group, backend, protocol, Setup(num_experts=4, max_tokens=40, mapper="segments"), [40, 7])


def one_worker_wraps_its_ring(group, backend, protocol):
    setup = Setup(num_experts=24, hidden=300, top_k=3, max_tokens=40, dtype=torch.float16, workers=1)
    trips(group, backend, protocol, setup, [40, 33])


def rows_of_several_tiles(group, backend, protocol):
    trips(
        group, backend, protocol, Setup(num_experts=2, hidden=20000, dtype=torch.float32, workers=2), [3, 2]
    )


def routing_of_several_tiles(group, backend, protocol):
    for mapper in ("by_token", "segments"):
        trips(group, backend, protocol, Setup(32, top_k=16, max_tokens=200, mapper=mapper), [200, 0])


def a_token_that_stays_at_home(group, backend, protocol):
    setup = Setup(num_experts=2, hidden=7000, top_k=1, max_tokens=8, workers=1)
    inputs = setup.inputs([8, 8])
    inputs.ids = [torch.tensor([[0], [1]] * 4)] * 2
    with buffer(setup, group, backend, protocol) as ep:
        round_trip(ep, group, inputs)


def messages_of_several_blocks(group, backend, protocol):
    for num_experts, calls in ((512, 4), (2048, 1)):  # the larger takes the whole ring of messages
        setup = Setup(num_experts, top_k=4, max_tokens=8)
        with buffer(setup, group, backend, protocol) as ep:
            for seed in range(calls):
                dispatch(ep, group, setup.inputs([8, 8], seed))


def masks_and_ids(group, backend, protocol):
    setup = Setup(num_experts=6, top_k=3, max_tokens=70)
    with buffer(setup, group, backend, protocol) as ep:
        for shape in [(70,), (70, 3)]:
            for dtype in (torch.int32, torch.int64):
                inputs = setup.inputs([70, 70])
                inputs.ids = [ids.to(dtype) for ids in inputs.ids]
                inputs.masks = [torch.arange(torch.Size(shape).numel()).view(shape) % 5 == 0] * 2
                round_trip(ep, group, inputs)


def rows_of_sentinels_and_zeros(group, backend, protocol):
    setup = Setup(num_experts=2, hidden=1024)
    with buffer(setup, group, backend, protocol) as ep:
        for seed, marker in enumerate([forms.SENTINEL, 0] * 2):
            inputs = setup.inputs([4, 4], seed)
            for x in inputs.xs:
                x.view(torch.int64)[:, ::64] = marker
            round_trip(ep, group, inputs, identity=True)


def columns_of_scales(group, backend, protocol):
    """Rows that stay at home have no poll between them, and the wide ones fill all the outputs in UB."""
    for hidden, at_home in ((600, False), (7000, True)):
        setup = Setup(num_experts=2, hidden=hidden, top_k=1 if at_home else 2, max_tokens=16, workers=1)
        form = forms.Form(supplied=forms.Supplied(torch.int8, hidden, scale_shape=(3,)), column_major=True)
        inputs = setup.inputs([16, 16])
        if at_home:
            inputs.ids = [torch.full((16, 1), rank) for rank in range(2)]
        with buffer(setup, group, backend, protocol) as ep:
            forms.dispatch(ep, group, inputs, form)


def a_table_of_replicas(group, backend, protocol):
    setup = Setup(31, top_k=16, max_tokens=200, placement=[[*range(30, 10, -1)], [*range(20)]])
    with buffer(setup, group, backend, protocol) as ep:
        placed_round_trip(ep, group, setup.inputs([200, 9]), forms.Form(), 1)


def a_failed_call(group, backend, protocol):
    setup = Setup(num_experts=4, hidden=300)
    good, bad = setup.inputs([4, 4]), setup.inputs([4, 4])
    bad.ids[1][0, 0] = 4
    with buffer(setup, group, backend, protocol) as ep:
        got = dispatch(ep, group, good)
        # As under graph replay, the kernels run on after the fault. An error of the simulator still raises.
        launch, failed = ep._engine._launch, constants.UBEP_FAILED
        ep._engine._launch = lambda *arguments: 0 if (status := launch(*arguments)) == failed else status
        ep._engine._raise_any_fault, raise_any_fault = lambda: None, ep._engine._raise_any_fault
        assert ep.dispatch(*on_device(ep, bad.xs[group.rank], bad.ids[group.rank])).counts.tolist() == [0, 0]
        assert ep.combine(got.x, got.handle, good.weights[group.rank]).isnan().all()
        with pytest.raises(ubep.CommError, match="expert id 4"):
            raise_any_fault()


def a_bad_id_among_many(group, backend, protocol):
    """The other rank's workers poll the error word once more as they end, and then read the fault."""
    setup = Setup(num_experts=32, top_k=16, max_tokens=200)
    inputs = setup.inputs([0, 200])
    inputs.ids[1][0, 0] = 32
    with buffer(setup, group, backend, protocol) as ep, pytest.raises(ubep.CommError, match="expert id 32"):
        dispatch(ep, group, inputs)


KINDS = {
    "ascend-sim": [
        small,
        rows_of_sentinels_and_zeros,
        a_failed_call,
        columns_of_scales,
        slices_of_the_rows,
        messages_of_several_blocks,
        masks_and_ids,
        a_token_that_stays_at_home,
        one_worker_wraps_its_ring,
        rows_of_several_tiles,
        routing_of_several_tiles,
        a_table_of_replicas,
    ],
    "simt-sim": [rows_of_sentinels_and_zeros, small, a_bad_id_among_many],
}
CASES = {
    backend: {
        f"{kind.__name__}[{protocol}]": functools.partial(kind, backend=backend, protocol=protocol)
        for kind in kinds
        for protocol in PROTOCOLS
    }
    for backend, kinds in KINDS.items()
}
# A link without atomic blocks needs every fence.
OPTIONS = {"UBEP_SIM_TEAR": "0", "UBEP_SIM_LANES": "32", "UBEP_SIM_LINK_BYTES": "8"}


@contextlib.contextmanager
def without(backend, syncs):
    """Buffers made inside skip those calls. Gives a list, which in the end has the ones that they reached."""
    simulator = ctypes.CDLL(str(FOLDER / f"libubep_{backend.replace('-', '_')}.so"))
    simulator._ubep_sim_syncs_reached.restype = ctypes.c_char_p
    simulator._ubep_sim_remove_syncs("\n".join(syncs).encode())
    reached = []
    try:
        yield reached
        reached += simulator._ubep_sim_syncs_reached().decode().strip().splitlines()
    finally:
        simulator._ubep_sim_remove_syncs(b"")


def run(group, backend, case, removed, seed):
    """The calls that were reached, and the traceback of a failure."""
    with without(backend, removed) as reached, mock.patch.dict(os.environ, OPTIONS, UBEP_SIM_SEED=str(seed)):
        try:
            CASES[backend][case](group)
        except (AssertionError, RuntimeError, pytest.fail.Exception):
            return [], traceback.format_exc()
    return reached, ""
