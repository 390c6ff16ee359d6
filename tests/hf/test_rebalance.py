"""Experts that do not divide among the ranks, and `rebalance`, against the whole model."""

import copy
import functools
import itertools
import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from tiny_models import (
    assert_same_logits,
    assert_same_on_uneven_batches,
    assert_same_text,
    assert_trains_alike,
    logits,
    loss,
    mean_loss,
    prompt,
    rebalanced,
    shard,
    skew,
    tiny,
    whole_and_sharded,
)
from torch.multiprocessing.reductions import StorageWeakRef

import ubep
import ubep.hf
from ubep.hf import _balancing, _moving, _tables
from ubep.hf._layers import Layer

FIRST = "model.layers.0.mlp.experts"


def addresses(model):
    return [parameter.data_ptr() for parameter in model.parameters()]


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("experts", [2, 5, 7])
def test_experts_that_do_not_divide(group, experts):
    whole, model = whole_and_sharded(group, num_local_experts=experts)
    weight = whole.get_submodule(FIRST).down_proj
    expected = weight.tensor_split(min(experts, group.size))[group.rank % experts]
    assert torch.equal(model.get_submodule(FIRST).down_proj, expected)
    assert_same_text(whole, model, prompt(group), max_new_tokens=1 + group.rank)
    for slots in (None, 4, None):
        skew(model, group)
        table = ubep.hf.rebalance(model, slots=slots)[FIRST].table
        assert slots or (table >= 0).sum() == max(experts, group.size)
        assert torch.equal(model.get_submodule(FIRST).down_proj, weight[(own := table[group.rank])[own >= 0]])
        assert_same_logits(whole, model, prompt(group))


@pytest.mark.ranks(4)
def test_the_load_gets_even_and_then_nothing_moves(group):
    whole, model = whole_and_sharded(group)
    ids = prompt(group, 200) % 5  # few words make a skewed load
    chosen = []
    whole.model.layers[0].mlp.gate.register_forward_hook(lambda *args: chosen.append(args[2][2]))

    def step(slots):
        assert_same_logits(whole, model, ids)
        return ubep.hf.rebalance(model, slots=slots)

    first, second = step(None), step(None)
    rows = torch.cat(group.all_gather(chosen[0])).flatten().div(2, rounding_mode="floor").bincount()
    assert first[FIRST].before == pytest.approx(rows.max() / rows.float().mean())
    third, kept, fourth = step(4), addresses(model), step(4)
    assert addresses(model) == kept
    for name in first:
        assert first[name].after == pytest.approx(second[name].before)
        assert third[name].after == pytest.approx(fourth[name].before, abs=0.01)
        assert first[name].before >= second[name].before > fourth[name].before
        assert (second[name].moved, fourth[name].moved) == (0, 0)
    assert first[FIRST].before > 2 > second[FIRST].before > 1.1 > fourth[FIRST].before
    idle = ubep.hf.rebalance(model, slots=4)[FIRST]
    assert (idle.before, idle.after, idle.moved) == (1, 1, 0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("senders", [1, 3])
def test_replicas_take_turns_with_batches_of_one_token(group, senders):
    model = shard(tiny(num_hidden_layers=1), group)
    skew(model, group, experts=(0,))
    assert (ubep.hf.rebalance(model, slots=4)[FIRST].table == 0).sum() == 3
    for _ in range(6):
        with ubep.hf.serving(model), torch.no_grad():
            if group.rank < senders:
                model.get_submodule(FIRST)(torch.ones(1, 32), torch.tensor([[0, -1]]), torch.ones(1, 2))
    assert ubep.hf.rebalance(model, slots=4)[FIRST].before == 1


def test_any_series_of_plans_keeps_every_expert_and_no_rank_empty():
    choose = random.Random(0).choice
    for experts, ranks in itertools.product((1, 2, 3, 5, 7, 9, 13), (1, 2, 4, 6, 8)):
        table, least = _tables.contiguous(experts, ranks), -(-experts // ranks)
        for _ in range(25):
            load = torch.tensor([choose([0, 0, 0, 1, 50, 1000]) for _ in range(experts)])
            table = _balancing._plan(table, load, slots := least + choose([0, 0, 1, 4]), None)
            assert set(_tables.end_to_end(table)) == set(range(experts))
            assert all(0 < len(held) <= slots and held == sorted(set(held)) for held in table)
            assert slots > least or sum(map(len, table)) == max(experts, ranks)


def test_turns_spread_every_expert_within_one_token():
    table, generator = [[0, 1], [0, 2], [0, 1, 3]], torch.Generator().manual_seed(0)
    turns, experts, rows = _tables.Turns(table, 1), torch.tensor([0, 0, 0, 1, 1, 2, 3, -1]), 0
    for tokens in (0, 1, 1, 7, 100, 1):
        ids = torch.randint(-1, 5, (tokens, 2), generator=generator)
        copies = turns.choose(ids, repeatable=False)
        assert torch.equal(experts[copies], ids.masked_fill(ids == 4, -1))
        rows += copies.flatten().bincount(minlength=8)
        assert all(each.max() - each.min() <= 1 for each in (rows[:3], rows[3:5]))


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text", "switch_transformers"])
def test_generating_with_replicas(group, kind):
    whole, model = whole_and_sharded(group, kind)
    assert_same_on_uneven_batches(whole, rebalanced(model, group, slots=6), group)


def test_tied_layers_share_a_table_and_stay_tied(group):
    whole = tiny()
    whole.model.layers[1].mlp.experts.down_proj = whole.model.layers[0].mlp.experts.down_proj
    model = shard(copy.deepcopy(whole), group)
    logits(model, prompt(group, 50) % 3)
    first, second = ubep.hf.rebalance(model, slots=6).values()
    assert first.moved
    assert torch.equal(first.table, second.table)
    assert len(ubep.hf.expert_parameters(model)) == 3
    assert_same_logits(whole, model, prompt(group))


def test_parameters_stay_and_their_old_storage_goes(group):
    with torch.inference_mode(group.rank == 1):
        model = shard(tiny(), group)
    parameters = ubep.hf.expert_parameters(model)
    old = [StorageWeakRef(each.untyped_storage()) for each in parameters]
    with torch.inference_mode(group.rank == 0):
        rebalanced(model, group)
    assert ubep.hf.expert_parameters(model) == parameters
    assert all(storage.expired() for storage in old)
    assert all(each.is_inference() == (group.rank == 1) for each in parameters)
    assert_same_logits(tiny(), model, prompt(group))


def test_between_fabrics_and_after_a_change_of_dtype(group):
    whole, topology = tiny().bfloat16(), ubep.Topology.cluster(2, 1)
    model = ubep.hf.shard_experts(copy.deepcopy(whole), group, topology=topology, timeout=20)
    skew(model, group)
    assert ubep.hf.rebalance(model.float(), slots=6)[FIRST].moved
    assert_same_logits(whole.float(), model, prompt(group))


def test_training_goes_on_after_freezing_and_moving(group):
    whole, model = whole_and_sharded(group, num_local_experts=7)
    (earlier := loss(model, prompt(group))).backward()
    with pytest.raises(ValueError, match="optimiser's state would not move"):
        ubep.hf.rebalance(model)
    model.zero_grad()
    skew(model, group, experts=(4, 5, 6))
    shape = model.get_submodule(FIRST).down_proj.shape
    ubep.hf.rebalance(model.requires_grad_(False), slots=7)
    with pytest.raises(ValueError, match="have replicas"):
        loss(model.requires_grad_(), prompt(group))
    skew(model, group, experts=(0,))
    ubep.hf.rebalance(model.requires_grad_(False))
    assert model.get_submodule(FIRST).down_proj.shape != shape
    assert_trains_alike(whole, model.requires_grad_(), group)
    assert earlier.grad_fn  # its graph still holds the parameters


@pytest.mark.parametrize("reentrant", [False, True])
def test_frozen_replicas_pass_gradients_under_checkpointing(group, reentrant):
    whole, model = (each.train() for each in whole_and_sharded(group))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for parameter in ubep.hf.expert_parameters(rebalanced(model, group, slots=8)):
        parameter.requires_grad_(False)
    mean_loss(whole, group.all_gather(prompt(group))).backward()
    loss(model, prompt(group)).backward()
    ubep.hf.reduce_gradients(model)
    torch.testing.assert_close(*(each.model.embed_tokens.weight.grad for each in (model, whole)))


def test_a_backward_pass_across_a_move_is_refused(group):
    model = shard(tiny(), group)
    own = loss(model, prompt(group))
    rebalanced(model.requires_grad_(False), group)
    with pytest.raises(RuntimeError, match="modified"):
        own.backward()


def test_refusals_reach_every_rank_and_keep_the_counts(group):
    whole, model = whole_and_sharded(group)
    skew(model, group)
    before, rebalance = addresses(model), functools.partial(ubep.hf.rebalance, model)
    with pytest.raises(ValueError, match="use at least 4 slots"):
        rebalance(slots=3)
    with pytest.raises(TypeError, match=r"slots=4\.5 must be an integer"):
        rebalance(slots=4.5 if group.rank else 4)
    with pytest.raises(ValueError, match="slots=4 where rank 1 has called rebalance with slots=5"):
        rebalance(slots=4 + group.rank)
    with (
        pytest.raises(ValueError if group.rank else ubep.CommError, match="inside a call or serving block"),
        ubep.hf.serving(model) if group.rank else nullcontext(),
    ):
        rebalance()
    with pytest.raises(ValueError, match="several sharded models"):
        ubep.hf.rebalance(torch.nn.Sequential(model, shard(tiny(), group)))
    with pytest.raises(ValueError, match="not sharded"):
        ubep.hf.rebalance(whole)
    assert addresses(model) == before
    assert rebalance()[FIRST].before > 1.9
    assert_same_logits(whole, model, prompt(group))


@pytest.mark.parametrize("step", ["make_room", "_fill"])
def test_a_failure_in_the_second_layer_loses_nothing(group, step):
    whole, model = whole_and_sharded(group)
    skew(model, group)
    owner = Layer if step == "make_room" else _moving
    real, calls = getattr(owner, step), itertools.count()

    def failing(*args):
        result = real(*args)
        if group.rank and next(calls):
            raise OSError("no room")
        return result

    with mock.patch.object(owner, step, failing), pytest.raises((OSError, RuntimeError), match="no room"):
        ubep.hf.rebalance(model, slots=5)
    assert_same_logits(whole, model, prompt(group))
    assert ubep.hf.rebalance(model, slots=5)["model.layers.1.mlp.experts"].before > 1.9
    assert_same_logits(whole, model, prompt(group))
