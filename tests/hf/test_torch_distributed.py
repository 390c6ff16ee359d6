"""A sharded model with torch.distributed's checkpoints, DDP and FSDP2."""

import copy
import functools
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tiny_models import (
    assert_opens_as,
    assert_same_logits,
    assert_same_weights,
    assert_trains_alike,
    prompt,
    rebalanced,
    shard,
    tiny,
    whole_and_sharded,
)
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ubep.hf


@functools.cache
def default_groups():
    return dist.group.WORLD, dist.new_group([0, 1])


def set_default_group(group, of_two):
    chosen = default_groups()[of_two]
    if group.rank < 2:
        dist.GroupMember.WORLD = chosen


@pytest.fixture(autouse=True)
def default_group_of_two(ranks):
    """Each further rank would take seconds to import transformers."""
    ranks.run(ranks.total, set_default_group, of_two=True)
    yield
    ranks.run(ranks.total, set_default_group, of_two=False)


@pytest.mark.parametrize("kind", ["mixtral", "switch_transformers"])
def test_a_checkpoint_on_other_numbers_of_ranks(group, kind, tmp_path):
    whole, pair, alone = tiny(kind), group, group.split([group.rank])
    for number, (saver, loader) in enumerate([(pair, pair), (pair, alone), (alone, pair)]):
        dcp.save(shard(tiny(kind), saver).state_dict(), checkpoint_id=tmp_path / str(number))
        model = shard(tiny(kind, seed=1), loader)
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path / str(number))
        model.load_state_dict(state)
        assert_same_weights(model, shard(copy.deepcopy(whole), loader))
    if kind == "mixtral":
        key = "model.layers.0.mlp.experts.down_proj"
        assert torch.equal(state[key].full_tensor(), whole.get_parameter(key))


@pytest.mark.parametrize("kind", ["mixtral", "dbrx", "switch_transformers"])
def test_a_checkpoint_under_other_tables(group, kind, tmp_path):
    whole = tiny(kind)
    saver, loaders = rebalanced(shard(tiny(kind), group), group, slots=6), [tiny(kind, seed=1) for _ in "ab"]
    dcp.async_save(saver.state_dict(), checkpoint_id=tmp_path).result()
    for model in (shard(loaders[0], group), rebalanced(shard(loaders[1], group), group)):
        dcp.load(state := get_model_state_dict(model), checkpoint_id=tmp_path)
        set_model_state_dict(model, state)
        assert_same_logits(whole, model, prompt(group))


def test_a_checkpoint_of_experts_that_do_not_divide(group, tmp_path):
    dcp.save(shard(tiny(num_local_experts=5), group).state_dict(), checkpoint_id=tmp_path)
    model = tiny(num_local_experts=5, seed=1)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_same_weights(model, tiny(num_local_experts=5))


@pytest.mark.parametrize("experts", [8, 5])
def test_a_checkpoint_needs_a_process_group(group, experts, tmp_path):
    model = shard(tiny(num_local_experts=experts), group)
    with mock.patch.object(dist, "is_initialized", return_value=False):
        torch.save(model.state_dict(), file := io.BytesIO())
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        with pytest.raises(dcp.CheckpointException, match="init_process_group"):
            dcp.save(model.state_dict(), checkpoint_id=tmp_path)


def test_ddp(group):
    whole, model = whole_and_sharded(group)
    assert_trains_alike(whole, model, group, DistributedDataParallel(model))


@pytest.mark.parametrize("kind", ["mixtral", "switch_transformers"])
def test_ddp_leaves_moved_experts_alone(group, kind):
    whole, model = whole_and_sharded(group, kind)
    DistributedDataParallel(rebalanced(model, group))
    assert_same_logits(whole, model, prompt(group))


def test_fsdp2(group, tmp_path):
    whole, model = whole_and_sharded(group, tie_word_embeddings=True)
    ignored = ubep.hf.expert_parameters(model)
    for module in (*model.model.layers, model):
        fully_shard(module, ignored_params=ignored)
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path / "start")
    start = copy.deepcopy(whole)
    assert_trains_alike(whole, model, group, model)
    dcp.load(state := get_model_state_dict(model), checkpoint_id=tmp_path / "start")
    set_model_state_dict(model, state)
    ubep.hf.save_pretrained(model, tmp_path / "saved")
    assert_opens_as(start, tmp_path / "saved")


WRONG = {
    "DDP has overwritten": lambda model: DistributedDataParallel(torch.nn.Sequential(model)),
    "FSDP has mixed": fully_shard,
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrapper_that_mixes_the_experts_is_refused(group, message):
    wrapped = WRONG[message](shard(tiny(), group))
    with pytest.raises(ValueError, match=message):
        wrapped(prompt(group))


def test_ddp_over_copies_of_the_experts_is_refused(group):
    wrapped = DistributedDataParallel(shard(tiny(), group.split([group.rank])))
    with pytest.raises(ValueError, match=r"DDP has 2 ranks and \S+ has 1"):
        wrapped(prompt(group))
