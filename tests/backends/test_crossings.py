"""What crosses the network between fabrics, to the byte, and that it arrives whatever the topology."""

import contextlib
import dataclasses
import logging
import threading
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from harness import forms
from harness.forms import Form, Supplied
from harness.ranks import LocalRanks
from harness.rounds import Setup, round_trip, together
from hypothesis import given, settings
from hypothesis import strategies as st

from ubep._alltoall.network import GlooMover
from ubep.backends._call import AHEAD
from ubep.backends.native._engine import NativeEngine
from ubep.scheduler import _route
from ubep.scheduler._relays import Relays
from ubep.scheduler._topology import by_host

HIDDEN, TOP_K, LOCAL, MOST = 256, 4, 3, 12
ROW_BYTES, WORDS_BYTES = 2 * HIDDEN, 4 * TOP_K


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(size=6) as pool:
        yield pool


def on_hosts(hosts, route="direct"):
    return Setup(LOCAL * len(hosts), HIDDEN, TOP_K, MOST, topology=by_host(list(hosts)), route=route)


@contextlib.contextmanager
def handed_over(group):
    """Gives the bytes of rows that each rank has handed torch.distributed for each other since last asked."""
    sent, begin = np.zeros(group.size, int), GlooMover.begin

    def counting(mover, arrivals, rows, step):
        sent[:] += np.array(step.sent) * rows.shape[1]
        return begin(mover, arrivals, rows, step)

    def take():
        matrix = np.array(group.all_gather(sent.copy()))
        sent[:] = 0
        return matrix - np.diag(matrix.diagonal())

    with mock.patch.object(GlooMover, "begin", counting):
        yield take


def slots_by_host(inputs, hosts):
    """`[source][token, host]`, with none for the source's own."""
    names = np.array(list(hosts))
    return [
        (names[ids.numpy() // LOCAL, None] == np.unique(names)).sum(1) * (np.unique(names) != own)
        for ids, own in zip(inputs.ids, hosts, strict=True)
    ]


def by_host_of(matrix, hosts):
    """Sums the columns."""
    return matrix @ (np.array(list(hosts))[:, None] == np.unique(list(hosts)))


def exact_bytes(group, hosts, tokens):
    setup = on_hosts(hosts)
    inputs = setup.inputs(tokens)
    slots = np.array([each.sum(0) for each in slots_by_host(inputs, hosts)])
    needed = np.array([(each > 0).sum(0) for each in slots_by_host(inputs, hosts)])
    assert (needed < slots).any()
    with setup.buffer(group, "cpu", "sp") as ep, handed_over(group) as take:
        for form, row_bytes in [
            (Form(quant="int8"), HIDDEN + 16 + WORDS_BYTES),
            (Form(layout="tokens", weighted=True), ROW_BYTES + 2 * WORDS_BYTES),
            (Form(), ROW_BYTES + WORDS_BYTES),
        ]:
            got, matrix = forms.dispatch(ep, group, inputs, form), take()
            assert (by_host_of(matrix, hosts) == needed * row_bytes).all()
            if hosts == "aabb":
                assert abs(np.diff(matrix.sum(0).reshape(2, 2))).max() <= row_bytes
        forms.redispatch(ep, group, inputs, Form(), got.handle)
        assert (by_host_of(take(), hosts) == needed * ROW_BYTES).all()
        for sums, rows in (("presum", needed), ("slots", slots)):
            forms.combine(ep, group, inputs, Form(sums=sums), got)
            assert (by_host_of(take().T, hosts) == rows * ROW_BYTES).all()


@pytest.mark.parametrize(
    ("hosts", "tokens"),
    [
        ("aabb", [12, 0, 7, 9]),
        ("aabbcc", [0, 0, 12, 5, 12, 12]),
        ("aaabb", [3, 12, 0, 12, 0]),
        ("abab", [12, 12, 0, 4]),
    ],
)
def test_a_token_crosses_once_for_each_fabric_that_needs_it(ranks, hosts, tokens):
    ranks.run(len(hosts), exact_bytes, hosts=hosts, tokens=tokens)


@pytest.mark.ranks(4)
def test_fast_spreads_one_ranks_tokens_over_its_servers_links_and_moves_none_after_the_crossing(group):
    setup, row_bytes = on_hosts("aabb", "fast"), ROW_BYTES + WORDS_BYTES
    inputs = setup.inputs([12, 0, 0, 0])
    inputs.ids[0][:, 0] = 3 * LOCAL
    with setup.buffer(group, "cpu", "sp") as ep, handed_over(group) as take:
        got = forms.dispatch(ep, group, inputs, Form())
        assert (take() // row_bytes).tolist() == [[0, 6, 6, 0], [0, 0, 0, 6], [0] * 4, [0] * 4]
        forms.combine(ep, group, inputs, Form(sums="presum"), got)
        assert (take() // ROW_BYTES).tolist() == [[0] * 4, [6, 0, 0, 0], [6, 0, 0, 0], [0, 6, 0, 0]]


@pytest.mark.ranks(6)
def test_the_fixed_route_sends_max_tokens_rows_to_each_counterpart(group):
    setup, counterparts = on_hosts("aabbcc", "fixed"), np.kron(1 - np.eye(3, dtype=int), np.eye(2, dtype=int))
    inputs, form = setup.inputs([5, 0, 1, 0, 0, 3]), Form(max_tokens=5, sums="presum")
    with setup.buffer(group, "cpu", "sp") as ep, handed_over(group) as take:
        got = forms.dispatch(ep, group, inputs, form)
        assert (take() == counterparts * 5 * (ROW_BYTES + WORDS_BYTES)).all()
        forms.combine(ep, group, inputs, form, got)
        assert (take() == counterparts * 5 * ROW_BYTES).all()
        forms.combine(ep, group, inputs, Form(max_tokens=5), got)
        assert (take() == counterparts * 5 * TOP_K * ROW_BYTES).all()


FORMS = [
    Form(align=4, weighted=True, sums="presum"),
    Form("padded", quant="int8", split=True),
    Form("tokens", supplied=Supplied(torch.int8, 99, torch.float16, (3,)), weighted=True, split=True),
]


def any_form(group, hosts, route, inside, protocol):
    setup, parts, launch = on_hosts(hosts, route), set(), NativeEngine._run
    with (
        mock.patch.object(_route, "_MOST_PART_BYTES", 4 * ROW_BYTES),
        mock.patch.object(
            NativeEngine, "_run", lambda *given: parts.add(given[1].options.part) or launch(*given)
        ),
        setup.buffer(group, inside, protocol) as ep,
    ):
        forms.spoil_outputs(ep)
        for seed, form in enumerate(FORMS):
            inputs = setup.inputs([(MOST, 0, 7)[(rank + seed) % 3] for rank in range(group.size)], seed)
            inputs.masks = [each.abs() > 0.3 for each in inputs.weights]
            forms.round_trip(ep, group, inputs, form)
    assert any(group.all_gather(AHEAD in parts)) == (route != "fixed" and inside != "collective")


@pytest.mark.parametrize(
    ("hosts", "route", "inside", "protocol"),
    [
        ("aabbcc", "fast", "cpu", "bsp"),
        ("aabb", "fast", "ascend-sim", "sp"),
        ("aabb", "direct", "ascend-sim", "bsp"),
        ("abab", "fast", "simt-sim", "tff"),
        ("abbba", "direct", "simt-sim", "dc"),
        ("aabbb", "fixed", "ascend-sim", "dc"),
        ("abbab", "fixed", "simt-sim", "sp"),
        ("abbab", "direct", "collective", "auto"),
        ("aaab", "fixed", "collective", "auto"),
    ],
)
def test_rows_keep_their_order_whoever_relays_them_and_in_however_many_steps(
    ranks, hosts, route, inside, protocol
):
    ranks.run(len(hosts), any_form, hosts=hosts, route=route, inside=inside, protocol=protocol)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("route", ["fast", "fixed"])
def test_a_started_call_goes_on_while_its_caller_does_something_else(group, route):
    """Rank 0 relays and balances for the others, and finishes only once they have."""
    setup, form = on_hosts("aabb", route), Form(split=True, sums="presum")
    inputs, released = setup.inputs([2, 12, 12, 0]), threading.Event()
    begin = GlooMover.begin

    def held_until_start_has_returned(*given):
        assert released.wait(30)
        return begin(*given)

    def finish_last(end):
        released.set()
        result = end() if group.rank else None
        group.all_gather(None)
        result = result if group.rank else end()
        released.clear()
        return result

    with (
        setup.buffer(group, "cpu", "sp") as ep,
        mock.patch.object(GlooMover, "begin", held_until_start_has_returned),
    ):
        got = finish_last(forms.begin_dispatch(ep, group, inputs, form))
        finish_last(forms.begin_combine(ep, group, inputs, form, got))


@pytest.mark.ranks(4)
def test_more_tokens_than_a_relays_kernels_take_go_by_torch(group):
    setup = dataclasses.replace(on_hosts("aabb"), hidden=1, max_tokens=40_000)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with together(group, setup.buffer(group, "cpu", "sp")) as ep:
            round_trip(ep, group, setup.inputs([40_000, 3, 0, 40_000]))
    assert ["may take in 80000 tokens" in str(each.message) for each in caught] == [True] * (group.rank == 0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("tokens", "route"), [([64] * 4, "direct"), ([64, 0, 0, 0], "fast")])
def test_auto_takes_fast_for_a_skewed_load_and_logs_the_route(group, tokens, route):
    setup = dataclasses.replace(on_hosts("aabb", "auto"), hidden=32768, max_tokens=64)
    with setup.buffer(group, "cpu", "sp") as ep, mock.patch.object(logging.Logger, "log") as log:
        for _ in range(2):
            ep.dispatch(*(each[group.rank] for each in dataclasses.astuple(setup.inputs(tokens))[1:3]))
    said = [(level, text % tuple(values)) for (level, text, *values), _ in log.call_args_list]
    text = f"a buffer's exchange takes route {route}"
    assert said == [(logging.DEBUG if group.rank else logging.INFO, text)]


@settings(derandomize=True, deadline=None)
@given(st.text("abc", min_size=2, max_size=9), st.randoms(use_true_random=False))
def test_relays_take_every_token_once_and_in_order(hosts, random):
    relays, most = Relays(by_host(list(hosts))), 7
    needed = np.array([[random.randint(0, most) for _ in relays.fabrics] for _ in hosts])
    for matrix, wanted in ((relays.balanced(needed), needed), (relays.counterparts() * most, most)):
        for fabric, members in enumerate(relays.fabrics):
            taken = matrix[:, members]
            assert (taken.sum(1) == np.broadcast_to(wanted, needed.shape)[:, fabric]).all()
            assert (taken[members] == np.diag(taken[members].diagonal())).all()
            assert taken.sum(0).max() <= relays.most_tokens(fabric, most)
            for band in np.split(taken, relays.band_firsts(fabric)[1:]):
                assert band.sum(0).max() <= most
                assert (np.diff(band.nonzero()[1]) >= 0).all()
