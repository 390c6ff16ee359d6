"""`place_experts`: valid tables, even load, few crossings and few moves, all counted here in plain Python."""

import re
from collections import Counter

import numpy as np
import pytest
import torch

from ubep import Topology
from ubep._cli.routing import BUILT_IN
from ubep.scheduler import place_experts
from ubep.scheduler._topology import by_host

GRANITE = np.load(BUILT_IN)["expert_ids"]


def rows(ids, experts=32):
    return np.bincount(ids[ids >= 0], minlength=experts)


def imbalance(table, load):
    replicas = Counter(table.ravel().tolist())
    totals = [sum(load[each] / replicas[each] for each in row if each >= 0) for row in table.tolist()]
    return max(totals) / np.mean(totals)


def rows_reached(table, ids):
    home = {expert: rank for rank, row in enumerate(table.tolist()) for expert in row}
    return np.mean([len({home[expert] for expert in token}) for token in ids.tolist()])


def copied(old, new):
    return sum(len({*now} - {*before, -1}) for before, now in zip(old.tolist(), new.tolist(), strict=True))


def assert_valid(table, experts, ranks, slots):
    assert (table.dtype, table.shape) == (torch.int64, (ranks, slots))
    assert {*table.ravel().tolist(), -1} == set(range(-1, experts))
    assert all(len({*row} - {-1}) == slots - row.count(-1) for row in table.tolist())


@pytest.mark.parametrize("seed", range(60))
def test_any_input_gives_a_valid_table(seed):
    random = np.random.default_rng(seed)
    ranks, slots = random.integers(1, 6, 2)
    experts = random.integers(1, ranks * slots + 1)
    load = random.integers(0, 4, experts) ** random.integers(1, 20)
    options = {
        "routing": random.integers(-1, experts, (random.integers(0, 30), random.integers(1, 5))),
        "topology": by_host(random.integers(0, 3, ranks).tolist()),
        "previous": random.integers(-1, experts, (ranks, random.integers(1, 7))),
    }
    options = {name: value for name, value in options.items() if random.random() < 0.6}
    assert_valid(place_experts(load, ranks, slots, **options), experts, ranks, slots)


@pytest.mark.parametrize(("ranks", "slots", "target"), [(8, 4, 1.01), (8, 5, 1.01), (16, 3, 1.04)])
def test_real_load_is_evened(ranks, slots, target):
    loads = [rows(layer) for layer in GRANITE]
    assert np.mean([imbalance(place_experts(load, ranks, slots), load) for load in loads]) <= target


@pytest.mark.parametrize(("experts", "ranks", "slots"), [(256, 64, 5), (2048, 1024, 3), (5, 4, 9)])
def test_large_and_roomy_tables_are_even(experts, ranks, slots):
    load = np.random.default_rng(0).lognormal(0, 1, experts)
    table = place_experts(load, ranks, slots)
    assert_valid(table, experts, ranks, slots)
    assert imbalance(table, load) < 1.01


@pytest.mark.parametrize(
    ("seen", "unseen"), [(slice(0, None, 2), slice(1, None, 2)), (slice(1024), slice(1024, None))]
)
def test_routing_cuts_the_ranks_of_unseen_tokens(seen, unseen):
    before = after = 0
    for layer in GRANITE:
        table = place_experts(rows(layer[seen]), 8, 4, routing=layer[seen])
        assert imbalance(table, rows(layer[seen])) <= 1.1
        before += rows_reached(np.arange(32).reshape(8, 4), layer[unseen])
        after += rows_reached(table, layer[unseen])
    assert after <= 0.83 * before


def test_fabrics_come_first_and_then_their_ranks():
    # A token takes one team of four, or one of its two pairs.
    teams = np.random.default_rng(0).permutation(12).reshape(3, 4)
    pairs = np.pad(teams.reshape(6, 2), ((0, 0), (0, 2)), constant_values=-1)
    hosts = list("abcabc")
    table = place_experts([1] * 12, 6, 2, routing=[*teams, *pairs], topology=by_host(hosts))
    assert rows_reached(torch.hstack([table[:3], table[3:]]), teams) == 1
    assert rows_reached(table, teams.reshape(6, 2)) == 1


def test_a_topology_cuts_real_crossings():
    seen, unseen = GRANITE[0, ::2], GRANITE[0, 1::2]
    without, told = (
        place_experts(rows(seen), 8, 4, routing=seen, topology=each)
        for each in (None, Topology.cluster(2, 4))
    )
    assert rows_reached(told.reshape(2, 16), unseen) < 0.9 * rows_reached(without.reshape(2, 16), unseen)
    assert imbalance(told, rows(seen)) <= 1.1


def test_every_form_of_the_arguments_gives_one_table():
    ids = GRANITE[0, :200]
    load = rows(ids)
    table = place_experts(load, 8, 5, routing=ids)
    for form, routing in (
        (load.tolist(), ids.tolist()),
        (torch.tensor(load, dtype=torch.bfloat16, requires_grad=True), torch.tensor(ids).flip(1)),
    ):
        assert torch.equal(place_experts(form, 8, 5, routing=routing), table)
    assert torch.equal(place_experts(load * 2.0**1000, 8, 5), place_experts(load, 8, 5))


def test_every_machine_gives_this_table():
    load = [9, 3, 7, 7, 1, 4, 8, 2, 6, 5]
    routing = [[token % 10, token * 3 % 10, token // 4] for token in range(40)]
    assert place_experts(load, 4, 3, routing=routing).tolist() == [[3, 1, 6], [6, 0, 5], [9, 0, 7], [4, 8, 2]]


@pytest.mark.parametrize("routing", [None, GRANITE[1]], ids=["load", "routing"])
def test_a_small_change_moves_few_experts(routing):
    load = rows(GRANITE[1])
    old = place_experts(load, 8, 5, routing=routing)
    drifted = load * np.random.default_rng(0).uniform(0.95, 1.05, 32)
    new = place_experts(drifted, 8, 5, routing=routing, previous=old)
    assert (new != old).sum() == copied(old, new) <= 4
    assert imbalance(new, drifted) <= (1.03 if routing is None else 1.1)


def test_the_same_load_moves_nothing_and_a_new_hot_expert_gets_replicas():
    load = np.random.default_rng(0).lognormal(0, 0.5, 256)
    old = place_experts(load, 64, 5)
    assert torch.equal(place_experts(load, 64, 5, previous=old), old)
    load[load.argmin()] = load.sum() / 20
    new = place_experts(load, 64, 5, previous=old)
    assert imbalance(new, load) < 1.03
    assert copied(old, new) < copied(old, place_experts(load, 64, 5)) / 2


def test_previous_may_have_other_slots_and_lack_a_ranks_experts():
    old = torch.arange(32).reshape(8, 4)[1:]
    new = place_experts([1] * 32, 7, 5, previous=old)
    assert_valid(new, 32, 7, 5)
    assert copied(old, new) <= 10


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"load": []}, ValueError, "load has shape [0]"),
        ({"load": np.ones((2, 4))}, ValueError, "give one layer's rows"),
        ({"load": [1, -2]}, ValueError, "load[1] is -2"),
        ({"load": [1, np.nan]}, ValueError, "load[1] is nan"),
        ({"load": {0: 1}}, TypeError, "load is {0: 1}"),
        ({"load": ["1"]}, TypeError, "load holds <U1"),
        ({"load": np.ones(2049)}, ValueError, "use at most 2048"),
        ({"ranks": 1025}, ValueError, "use at most 1024"),
        ({"ranks": 2.0}, TypeError, "ranks=2.0 must be an integer"),
        ({"slots": 1}, ValueError, "cannot hold 4 experts; use at least 2 slots"),
        ({"ranks": 1024, "slots": 65}, ValueError, "use at most 64"),
        ({"routing": [[0, 4]]}, ValueError, "routing runs from 0 to 4, but load has 4 experts"),
        ({"routing": [[0.5]]}, TypeError, "as integers"),
        ({"routing": [[0], [1, 2]]}, ValueError, "rows of different lengths"),
        ({"routing": [0, 1]}, ValueError, "[tokens, top_k]"),
        ({"routing": np.zeros((8, 100), int)}, ValueError, "a top_k of at most 32"),
        ({"topology": 2}, TypeError, "must be a ubep.Topology"),
        ({"topology": Topology.cluster(2, 2)}, ValueError, "topology has 4 ranks, but ranks=2"),
        ({"previous": [[0, 1, 2, 3]]}, ValueError, "previous has 1 rows, but ranks=2"),
        ({"previous": [[0, 1], [2, -2]]}, ValueError, "previous runs from -2 to 2"),
    ],
)
def test_a_mistake_is_named(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        place_experts(**{"load": [1, 2, 3, 4], "ranks": 2, "slots": 2} | changes)
