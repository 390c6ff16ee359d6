"""FAST's plans, and each rank's steps replayed without a network."""

import itertools
import json
import re
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ubep import Topology
from ubep.scheduler import _fast, fast_plan
from ubep.scheduler._route import choose_steps, links_for
from ubep.scheduler._steps import steps_for

CASES = json.loads((Path(__file__).parent / "fast-cases.json").read_text())["cases"]
seeded = settings(max_examples=80, derandomize=True, database=None, deadline=None)


@st.composite
def traffic(draw):
    servers, lanes = draw(st.integers(1, 6)), draw(st.integers(1, 4))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (servers * lanes,) * 2
    dense = random.integers(0, draw(st.sampled_from([2, 7, 40])), shape)
    return dense * (random.random(shape) < draw(st.sampled_from([0.05, 0.5, 1]))), lanes


def tiles_of(matrix, lanes):
    tiles = matrix.reshape(-1, lanes, len(matrix) // lanes, lanes).sum((1, 3))
    np.fill_diagonal(tiles, 0)
    return tiles


def check_stages(matrix, lanes):
    plan, tiles = fast_plan(matrix, lanes), tiles_of(matrix, lanes)
    carried = np.zeros_like(tiles)
    for length, transfers in plan.stages:
        source, destination, rows = transfers.T
        assert transfers.dtype == np.int64
        assert len(set(source)) == len(set(destination)) == len(rows)
        assert rows.min() > 0
        assert rows.max() <= length
        np.add.at(carried, (source // lanes, destination // lanes), rows)
    assert (carried == tiles).all()
    quotas, lengths = -(-tiles // lanes), [stage.length for stage in plan.stages]
    assert sum(lengths) == max(quotas.sum(0).max(), quotas.sum(1).max())
    assert lengths == sorted(lengths, reverse=True)
    assert plan.lower_bound == max(tiles.sum(0).max(), tiles.sum(1).max()) / lanes
    return plan


@seeded
@given(traffic())
def test_stages_are_one_to_one_and_as_long_as_the_bound(case):
    check_stages(*case)


@seeded
@given(traffic(), st.sampled_from([1, 5, 1000]), st.randoms(use_true_random=False))
def test_replayed_steps_deliver_every_row_once_and_in_order(case, part, random):
    by_server, lanes = case
    size = len(by_server)
    order = np.array(random.sample(range(size), size))
    server, matrix = order.argsort() // lanes, by_server[np.ix_(order.argsort(), order.argsort())]
    plan = fast_plan(by_server, lanes)
    inputs = [[(a, b, row) for b in range(size) for row in range(matrix[a, b])] for a in range(size)]
    outputs, held = [{} for _ in range(size)], [[]] * size
    for steps in zip(*(steps_for(plan, order, matrix, rank, part) for rank in range(size)), strict=True):
        sent = np.array([step.sent for step in steps])
        assert ([step.received for step in steps] == sent.T).all()
        crossing = (sent > 0) & (server[:, None] != server)
        assert max(crossing.sum(0).max(), crossing.sum(1).max()) <= 1
        assert max(sent.sum(0).max(), sent.sum(1).max()) <= 3 * lanes * part
        arrivals = [[] for _ in range(size)]
        for rank, step in enumerate(steps):
            parts = ((held if passed else inputs)[rank][at : at + rows] for passed, at, rows in step.sources)
            leaving = itertools.chain(*parts)
            for peer, rows in enumerate(step.sent):
                arrivals[peer] += itertools.islice(leaving, rows)
        for rank, step in enumerate(steps):
            for at, into, rows in step.deliveries:
                for row in range(rows):
                    assert outputs[rank].setdefault(into + row, None) is None
                    outputs[rank][into + row] = arrivals[rank][at + row]
        held = arrivals
    for rank in range(size):
        wanted = [row for rows in inputs for row in rows if row[1] == rank]
        assert outputs[rank] == {index: row for index, row in enumerate(wanted) if row[0] != rank}


@pytest.mark.parametrize("lanes", [1, 2, 3, 4, 8, 9])
def test_transfers_and_figures_agree_with_the_pieces_and_the_matrix(lanes):
    """From plans that lie whole in their own room to those that need the heap."""
    for servers in (2, 4, 5, 6, 16):
        matrix = np.random.default_rng(servers).integers(0, 50, (servers * lanes,) * 2)
        plan = check_stages(matrix, lanes)
        stage, lane, source, _, _, rows = plan._pieces().T
        left = np.zeros((len(plan.stages), len(matrix)), np.int64)
        np.add.at(left, (stage, source // lanes * lanes + lane), rows)
        for index, (_, transfers) in enumerate(plan.stages):
            left[index, transfers[:, 0]] -= transfers[:, 2]
        assert not left.any()
        inside = np.kron(np.eye(servers, dtype=int), np.ones((lanes, lanes), int)) * matrix
        assert plan._summary.most_received == (matrix - inside).sum(0).max()
        np.fill_diagonal(inside, 0)
        assert plan._summary.most_local == max(inside.sum(0).max(), inside.sum(1).max())


def test_a_plan_outlives_its_matrix_and_transfers_outlive_their_plan():
    matrix = np.random.default_rng(0).integers(0, 10_000, (32, 32)).T
    plan = fast_plan(matrix, 8)
    pieces, transfers = fast_plan(matrix.tolist(), 8)._pieces(), plan.stages[0].transfers
    before = transfers.copy()
    matrix[:] = 1
    assert (plan._pieces() == pieces).all()
    del plan
    assert len(fast_plan(matrix, 8).stages) == 3
    assert (transfers == before).all()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_known_cases_meet_their_bounds_in_no_more_stages_than_the_authors(case):
    plan = check_stages(np.array(case["matrix"]), case["ranks_per_server"])
    assert sum(stage.length for stage in plan.stages) == case["tile_rounded_bound_rows"]
    assert case["min_stages"] <= len(plan.stages) <= case["reference_stages"]


@pytest.mark.parametrize(("servers", "most"), [(4, 5.5), (8, 22), (12, 42), (40, 200)])
def test_uniform_traffic_takes_few_stages(servers, most):
    random = np.random.default_rng(0)
    plans = [fast_plan(random.integers(0, 10_000, (8 * servers,) * 2), 8) for _ in range(10)]
    assert np.mean([len(plan.stages) for plan in plans]) <= most
    assert all(sum(stage.length for stage in plan.stages) <= 1.01 * plan.lower_bound for plan in plans)


MANY_SERVERS = {
    "uniform": lambda random, shape: random.integers(0, 10_000, shape),
    "equal": lambda random, shape: np.full(shape, 100),
    "small": lambda random, shape: random.integers(0, 3, shape),
    "of every size": lambda random, shape: 2 ** random.integers(0, 40, shape),
    "sparse": lambda random, shape: random.integers(0, 10_000, shape) * (random.random(shape) < 0.02),
    "triangle": lambda random, shape: np.triu(random.integers(0, 10_000, shape)),
    "incast": lambda random, shape: random.integers(0, [10_000] + [100] * (shape[1] - 1), shape),
    "nothing": lambda random, shape: np.zeros(shape, np.int64),
}


@pytest.mark.parametrize("kind", MANY_SERVERS)
@pytest.mark.parametrize(("servers", "lanes"), [(129, 2), (192, 1)])
def test_many_servers_meet_the_bound_too(servers, lanes, kind):
    matrix = MANY_SERVERS[kind](np.random.default_rng(0), (servers * lanes,) * 2)
    assert len(check_stages(matrix, lanes).stages) <= 8 * servers


def test_the_largest_plan_comes_back_to_python_often_so_that_ctrl_c_is_seen(monkeypatch):
    library, calls = _fast._library(), []

    def counting(name):
        return lambda *arguments: calls.append(name) or getattr(library, name)(*arguments)

    names = [f"ubep_fast_{verb}" for verb in ("create", "resume", "stages", "destroy")]
    spy = types.SimpleNamespace(**{name: counting(name) for name in names})
    monkeypatch.setattr(_fast, "_library", lambda: spy)
    plan = check_stages(np.random.default_rng(0).integers(1, 3, (1024, 1024)), 1)
    assert calls.count("ubep_fast_resume") > len(plan.stages) / 100
    assert calls.count("ubep_fast_stages") > 1


def test_nothing_to_cross_gives_no_stage():
    for matrix, lanes in [
        (np.zeros((4, 4)), 2),
        (np.ones((4, 4)), 4),
        (np.kron(np.eye(2), np.ones((2, 2))), 2),
    ]:
        assert fast_plan(matrix, lanes).stages == []


def test_sums_are_64_bit_and_any_array_will_do():
    for convert in (list, np.array, torch.tensor):
        (stage,) = fast_plan(convert([[0, 0, 2**32, 64], [0] * 4, [0] * 4, [0] * 4]), 2).stages
        assert stage.transfers.tolist() == [[0, 2, 2**31 + 32], [1, 3, 2**31 + 32]]


@pytest.mark.parametrize(
    ("matrix", "lanes", "message"),
    [
        ([[0, -1], [0, 0]], 1, "matrix[0][1] is -1"),
        ([[0, 0], [2**40, 0]], 1, "matrix[1][0] is 1099511627776"),
        (-np.eye(16, k=15, dtype=np.int64), 8, "matrix[0][15] is -1"),
        (np.eye(3, k=2, dtype=np.int64) << 40, 3, "matrix[0][2] is 1099511627776"),
        ([[0, 1.5], [0, 0]], 1, "matrix[0][1] is 1.5"),
        ([[0, np.nan], [0, 0]], 1, "matrix[0][1] is nan"),
        ([[0, 1], [0]], 1, "ragged, with rows of [1, 2] entries"),
        ([[0, 1, 2], [0, 1, 2]], 1, "shape [2, 3]; it must be square"),
        ([], 1, "shape [0]"),
        ([["1"]], 1, "whole numbers"),
        (np.ones((3, 3)), 2, "ranks_per_server=2 does not divide the matrix's 3 ranks"),
        ([[0]], 0, "ranks_per_server=0 must be at least 1"),
    ],
)
def test_a_bad_matrix_is_refused(matrix, lanes, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        fast_plan(matrix, lanes)


def test_auto_takes_fast_only_where_it_pays():
    topology = Topology.cluster(2, 2)

    def takes_fast(matrix, row_bytes):
        return choose_steps(matrix, topology, 0, row_bytes, "auto", links_for("cpu", topology)) is not None

    skewed = np.zeros((4, 4), np.int64)
    skewed[0, 2] = 4000
    assert takes_fast(skewed, 8192)
    assert not takes_fast(skewed, 8)
    assert not takes_fast(np.full((4, 4), 4000), 8192)
