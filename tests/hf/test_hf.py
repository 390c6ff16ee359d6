"""Sharded tiny random transformers models against the same models whole."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from tiny_models import (
    ARCHITECTURES,
    SIZES,
    assert_same_logits,
    assert_same_on_uneven_batches,
    assert_same_text,
    logits,
    prompt,
    shard,
    tiny,
    whole_and_sharded,
)
from torch.multiprocessing.reductions import StorageWeakRef

import ubep
import ubep.hf
from ubep.hf._exchange import ROUND_TOKENS

pytestmark = pytest.mark.ranks(2)


def expert_storages(model):
    return [p.untyped_storage() for name, p in model.named_parameters() if ".experts." in name]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architecture_matches_the_whole_model(group, kind):
    whole, model = whole_and_sharded(group, kind)
    assert_same_on_uneven_batches(whole, model, group)
    held, full = (sum(storage.nbytes() for storage in expert_storages(m)) for m in (model, whole))
    assert held * group.size == full


@pytest.mark.ranks(1, 4)
def test_one_rank_and_one_expert_per_rank(group):
    whole, model = whole_and_sharded(group, "granitemoe")
    assert_same_logits(whole, model, prompt(group, length=3 + group.rank))
    assert_same_text(whole, model, prompt(group), max_new_tokens=1 + 2 * group.rank)


def test_the_old_storage_is_freed_while_its_parameters_are_held(group):
    with torch.inference_mode(group.rank == 1):
        model = tiny()
    parameters = list(model.parameters())
    old = [StorageWeakRef(storage) for storage in expert_storages(model)]
    assert not any(storage.expired() for storage in old)
    shard(model, group)
    assert all(storage.expired() for storage in old)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_same_logits(tiny(), model, prompt(group))


def test_dropping_the_model_drops_its_buffer(group):
    buffer = weakref.ref(ubep.hf.buffer(shard(tiny(), group)))
    gc.collect()
    assert buffer() is None


def test_tied_experts_are_cut_once(group):
    whole = tiny()
    first, second = (layer.mlp.experts for layer in whole.model.layers)
    second.down_proj = first.down_proj
    assert_same_logits(whole, shard(copy.deepcopy(whole), group), prompt(group))


def test_layers_may_differ_in_experts_top_k_and_width(group):
    whole = tiny()
    narrow = tiny("nemotron_h", n_routed_experts=2, num_experts_per_tok=1)
    whole.model.layers[0].mlp = narrow.model.layers[1].mixer
    assert_same_text(whole, shard(copy.deepcopy(whole), group), prompt(group), max_new_tokens=4 + group.rank)


@pytest.mark.parametrize("lengths", [(1, 2 * ROUND_TOKENS + 1), (ROUND_TOKENS, ROUND_TOKENS + 1)])
def test_prompts_longer_than_a_round(group, lengths):
    whole, model = whole_and_sharded(group)
    assert_same_logits(whole, model, prompt(group, lengths[group.rank]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_a_later_change_of_dtype(group, dtype):
    # With one layer, rounding in the experts cannot change a later router's choice.
    whole = tiny(num_hidden_layers=1).to(dtype)
    model = shard(copy.deepcopy(whole), group)
    assert_same_logits(whole, model, prompt(group), tolerance=4 * torch.finfo(dtype).eps)
    assert_same_logits(whole.float(), model.float(), prompt(group))


def test_inference_mode_and_inner_models(group):
    whole, model = whole_and_sharded(group)
    ids = prompt(group)
    with torch.inference_mode():
        torch.testing.assert_close(model.model(ids).last_hidden_state, whole.model(ids).last_hidden_state)
    assert_same_logits(whole, model, ids)


def test_ranks_decode_in_different_ways(group):
    whole, model = whole_and_sharded(group)
    ids = prompt(group)
    third_token = int(whole.generate(ids, max_new_tokens=3)[0, -1])
    ways = [
        {"eos_token_id": third_token},
        {"num_beams": 3},
        {"prefill_chunk_size": 2},
        {"prompt_lookup_num_tokens": 2},
    ]
    for turn in range(len(ways)):
        way = ways[turn - group.rank]
        text = assert_same_text(whole, model, ids, max_new_tokens=7, **way)
        assert (text.shape[1] < ids.shape[1] + 7) == ("eos_token_id" in way)


def test_ranks_at_different_layers(group):
    whole, model = whole_and_sharded(group, "switch_transformers")
    with ubep.hf.serving(model):
        for turn in range(3):
            # One rank is back in the encoder while the other is still in the decoder.
            assert_same_text(whole, model, prompt(group, 3 + turn), max_new_tokens=1 + 2 * group.rank)


@pytest.mark.parametrize("calls", [(0, 2), (3, 1), (0, 0)])
def test_serving_allows_any_number_of_calls(group, calls):
    whole, model = whole_and_sharded(group)
    with ubep.hf.serving(model):
        for call in range(calls[group.rank]):
            assert_same_logits(whole, model, prompt(group, 2 + call))
            assert_same_text(whole, model, prompt(group), max_new_tokens=2)
    assert_same_logits(whole, model, prompt(group))


def test_a_decode_step_is_one_dispatch_and_one_combine_per_layer(group):
    model = shard(tiny(), group)
    logits(model, prompt(group))

    def spy(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    def count_calls(steps):
        with (
            spy(ubep.Group, "share") as gather,
            spy(ubep.Buffer, "dispatch") as dispatch,
            spy(ubep.Buffer, "combine") as combine,
        ):
            model.generate(prompt(group), max_new_tokens=steps if group.rank else 2)
        return torch.tensor([gather.call_count, dispatch.call_count, combine.call_count])

    layers = SIZES["num_hidden_layers"]
    assert (count_calls(9) - count_calls(4)).tolist() == [0, 5 * layers, 5 * layers]


def test_a_frozen_model_needs_no_gradients(group):
    model = shard(tiny(), group).requires_grad_(False)
    assert not model(prompt(group)).logits.requires_grad


def test_the_topology_reaches_the_buffer(group):
    whole, topology = tiny(), ubep.Topology.cluster(2, 1)
    model = ubep.hf.shard_experts(copy.deepcopy(whole), group, topology=topology, timeout=20)
    assert_same_logits(whole, model, prompt(group))
    assert not ubep.hf.buffer(model).can_be_captured
    with pytest.raises(ValueError, match="topology"):
        ubep.hf.shard_experts(whole, group, topology=ubep.Topology.cluster(3, 1))


@pytest.mark.parametrize("peer_tokens", [1, 8], ids=["peer finished", "peer decoding"])
def test_an_exception_reaches_the_other_rank_and_the_model_stays_usable(group, peer_tokens):
    whole, model = whole_and_sharded(group)

    def fail_at_third_token(ids, scores):
        if ids.shape[1] == 7:
            raise KeyError("no such word")
        return scores

    if group.rank == 1:
        with pytest.raises(KeyError, match="no such word"):
            model.generate(prompt(group), max_new_tokens=8, logits_processor=[fail_at_third_token])
    else:
        with pytest.raises(ubep.CommError, match="rank 1 raised KeyError: 'no such word'"):
            model.generate(prompt(group), max_new_tokens=peer_tokens)
    assert_same_text(whole, model, prompt(group), max_new_tokens=3)


def test_an_exception_caught_inside_serving_stays_on_its_rank(group):
    whole, model = whole_and_sharded(group)
    with ubep.hf.serving(model):
        if group.rank == 1:
            with pytest.raises(IndexError):
                logits(model, prompt(group) + SIZES["vocab_size"])
        assert_same_logits(whole, model, prompt(group))


@pytest.mark.parametrize("calls", [True, False], ids=["in a call", "while serving"])
def test_an_exception_between_dispatch_and_combine_reaches_the_other_rank(group, calls):
    model = shard(tiny(), group)
    if group.rank == 1:
        model.model.layers[1].mlp.experts.act_fn.forward = mock.Mock(side_effect=MemoryError)
    failure = pytest.raises(MemoryError) if group.rank else pytest.raises(ubep.CommError, match="dispatch")
    with failure as raised, ubep.hf.serving(model):
        [logits(model, prompt(group, 20)) for _ in range(calls or not group.rank)]
    assert "silent" not in str(raised.value)


def test_a_rank_that_never_calls_is_named(group):
    model = ubep.hf.shard_experts(tiny(), group, timeout=1)
    if group.rank == 0:
        with pytest.raises(ubep.CommError, match="rank 1"):
            logits(model, prompt(group))
    group.all_gather(None)


def test_a_rank_that_has_left_is_named(group):
    model = shard(tiny(), group)
    if group.rank == 1:
        ubep.hf.buffer(model).close()
    else:
        with pytest.raises(ubep.CommError, match=r"rank 1.*closed"):
            logits(model, prompt(group))


def last_experts(model):
    return model.model.layers[-1].mlp.experts


def with_scales(model):
    last_experts(model).register_buffer("down_proj_scale", torch.ones(8))
    return model


def with_freed_storage(model):
    last_experts(model).down_proj.untyped_storage().resize_(0)
    return model


def with_last_experts_in(target):
    model = tiny()
    last_experts(model).to(target)
    return model


REFUSALS = {
    "has no expert layers": lambda: tiny("llama"),
    "JetMoeMoA does not use": lambda: tiny("jetmoe", kv_channels=8),
    "cannot tell how to shard .*down_proj_scale": lambda: with_scales(tiny()),
    "float8_e4m3fn; load the model unquantised": lambda: with_last_experts_in(torch.float8_e4m3fn),
    "meta device": lambda: with_last_experts_in("meta"),
    "down_proj has no plain storage": lambda: with_freed_storage(tiny()),
    "one dtype and one device": lambda: with_last_experts_in(torch.bfloat16),
    r"rank 0 has .*\[8, 32, 16\] where rank 1 has .*\[4, 32, 16\]": lambda: tiny(num_local_experts=4),
    "rank 0 has no further layer where rank 1 has": lambda: tiny(num_hidden_layers=3),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_one_ranks_bad_model_raises_on_all_and_changes_nothing(group, message):
    model = REFUSALS[message]() if group.rank else tiny()
    shapes = [parameter.shape for parameter in model.parameters()]
    with pytest.raises(ValueError, match=message):
        shard(model, group)
    assert [parameter.shape for parameter in model.parameters()] == shapes
    assert not any("forward" in vars(module) for module in model.modules())


def test_misuse(group):
    model = tiny()
    with pytest.raises(TypeError, match=r"ubep\.init"):
        ubep.hf.shard_experts(model, None)
    with pytest.raises(TypeError, match="model is a str"):
        shard("ibm-granite/granite-3.1-1b-a400m-instruct", group)
    with pytest.raises(ValueError, match="abacus"):
        ubep.hf.shard_experts(model, group, backend="abacus")
    with pytest.raises(ValueError, match="int3"):
        ubep.hf.shard_experts(model, group, quant="int3")
    with pytest.raises(ValueError, match="rank 0 has quant=None where rank 1 has quant='int8'"):
        ubep.hf.shard_experts(model, group, quant="int8" if group.rank else None)
    with pytest.raises(ValueError, match="not sharded"):
        ubep.hf.serving(model)
    shard(model, group)
    with pytest.raises(ValueError, match="already sharded"):
        shard(model, group)
    with pytest.raises(ValueError, match="save it before"):
        model.save_pretrained("unused")
    assert_same_logits(tiny(), model, prompt(group))
