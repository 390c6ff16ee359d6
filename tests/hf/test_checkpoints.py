"""Loading and saving sharded models, against transformers on the same checkpoints."""

import copy
import io
import json
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import (
    ARCHITECTURES,
    SIZES,
    assert_opens_as,
    assert_same_logits,
    assert_same_weights,
    logits,
    prompt,
    random_model,
    rebalanced,
    shard,
    skew,
    tiny,
    whole_and_sharded,
)

import ubep
import ubep.hf

EXPERT = "model.layers.1.block_sparse_moe.experts.5.w2.weight"


def on_rank_0(group, step):
    group.on_every_rank(lambda: None if group.rank else (step(), None)[1])


def stored(group, path, kind="mixtral", **changes):
    whole = tiny(kind, **changes)
    on_rank_0(group, lambda: whole.save_pretrained(path))
    return whole


def edit(group, path, change):
    def rewrite():
        tensors = {key: each.clone() for key, each in load_file(path / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, path / "model.safetensors", {"format": "pt"})

    on_rank_0(group, rewrite)


def load(path, group, **options):
    return ubep.hf.from_pretrained(path, group, backend="cpu", timeout=20, **options)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loading_equals_sharding_and_saving_gives_the_checkpoint_back(group, kind, tmp_path):
    whole = stored(group, tmp_path / "in", kind)
    model, sharded = load(tmp_path / "in", group, model_class=type(whole)), shard(copy.deepcopy(whole), group)
    assert_same_weights(model, sharded)
    assert_same_logits(whole, model, prompt(group))
    # Weights lie where the file has them, and a matmul's order of sums may depend on their alignment.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    assert torch.equal(logits(model, prompt(group)), logits(sharded, prompt(group)))
    ubep.hf.save_pretrained(model, tmp_path / "out")
    assert_opens_as(whole, tmp_path / "out")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == load_file(tmp_path / "in/model.safetensors").keys()


UNEVEN = [(kind, {}) for kind in ("mixtral", "granitemoe", "gpt_oss", "dbrx", "switch_transformers")]
FEW = [(kind, {"num_local_experts": 2, "num_experts_per_tok": 1}) for kind in ("mixtral", "granitemoe")]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("kind", "changes"), UNEVEN + FEW)
def test_experts_that_do_not_divide_load_and_save(group, kind, changes, tmp_path):
    whole = stored(group, tmp_path / "in", kind, **changes)
    model = load(tmp_path / "in", group, model_class=type(whole))
    assert_same_weights(model, shard(copy.deepcopy(whole), group))
    assert_same_logits(whole, model, prompt(group))
    ubep.hf.save_pretrained(model, tmp_path / "out")
    assert_opens_as(whole, tmp_path / "out")


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_mapped_experts_move_and_are_saved_in_their_own_order(group, kind, tmp_path):
    whole = stored(group, tmp_path / "in", kind)
    before, model = contents(tmp_path / "in"), load(tmp_path / "in", group, model_class=type(whole))
    for slots in (None, 7):
        skew(model, group, experts=(3,) if slots else (0, 1))
        assert all(each.moved for each in ubep.hf.rebalance(model, slots=slots).values())
        assert_same_logits(whole, model, prompt(group))
        ubep.hf.save_pretrained(model, tmp_path / "out")
        assert_opens_as(whole, tmp_path / "out")
    assert contents(tmp_path / "in") == before


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe"], ids=["a tensor for each expert", "stacked"])
def test_a_rank_converts_only_its_own_experts(group, kind, tmp_path):
    from transformers import core_model_loading

    stored(group, tmp_path, kind, tie_word_embeddings=True)
    read, materialize = [], core_model_loading._materialize_copy

    def spy(*args):
        read.append(materialize(*args))
        return read[-1]

    with mock.patch.object(core_model_loading, "_materialize_copy", spy):
        model = load(tmp_path, group, dtype=torch.bfloat16)
    assert sum(each.nbytes for each in read) == sum(each.nbytes for each in model.parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_square_experts_that_transformers_would_transpose_by_their_shape(group, tmp_path):
    from transformers import AutoConfig
    from transformers import AutoModelForImageTextToText as Auto

    text = SIZES | {"num_experts": 4, "moe_intermediate_size": 16}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    whole = random_model(Auto.from_config, config)
    on_rank_0(group, lambda: whole.save_pretrained(tmp_path))
    ubep.hf.save_pretrained(load(tmp_path, group, model_class=Auto), tmp_path)
    assert_opens_as(whole, tmp_path)


DAMAGE = {
    "has 7 of .*w2.* for the 8 experts": lambda tensors: tensors.pop(EXPERT),
    "no weights that fit .*down_proj": lambda tensors: tensors.update({EXPERT: torch.ones(3, 3)}),
    "no weights that fit .*layers.1": lambda tensors: [
        tensors.pop(key) for key in list(tensors) if "1.block_sparse_moe.experts" in key
    ],
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_on_every_rank(group, message, tmp_path):
    stored(group, tmp_path)
    edit(group, tmp_path, DAMAGE[message])
    with pytest.raises(ValueError, match=message):
        load(tmp_path, group)


def test_what_cannot_be_loaded_raises_on_every_rank_and_leaves_transformers_alone(group, tmp_path):
    whole = stored(group, tmp_path / "good", "granitemoe")
    with pytest.raises((OSError, RuntimeError), match="no file named"):
        load(tmp_path / "good", group, variant="other" if group.rank else None)
    with pytest.raises(ValueError, match=r"is \[4, 32, \d+\] in the checkpoint"):
        load(tmp_path / "good", group, num_local_experts=8)
    on_rank_0(group, lambda: torch.save(whole.state_dict(), tmp_path / "good/pytorch_model.bin"))
    with pytest.raises(ValueError, match="not a safetensors checkpoint"):
        load(tmp_path / "good", group, use_safetensors=False)
    assert_opens_as(whole, tmp_path / "good")


def test_ranks_with_different_weights_are_refused(group, tmp_path):
    model = stored(group, tmp_path / "0")
    stored(group, tmp_path / "1")
    edit(group, tmp_path / "1", lambda tensors: tensors[EXPERT].neg_())
    with pytest.raises(ValueError, match="rank 1 has a checkpoint with the checksum"):
        load(tmp_path / str(group.rank), group)
    model.model.layers[1].mlp.experts.down_proj.data[0, 0, 0] += group.rank
    with pytest.raises(
        ValueError, match=r"rank 1 has model.layers.1.mlp.experts.down_proj with the checksum"
    ):
        shard(model, group)
    model = shard(tiny(), group)
    model.lm_head.weight.data[0, 0] += group.rank
    with pytest.raises(ValueError, match=r"lm_head.*reduce_gradients"):
        ubep.hf.save_pretrained(model, tmp_path / "2")
    assert not (tmp_path / "2").exists()


def in_fp8(group, path, block=8):
    """DeepSeek-V3's format: e4m3 weights, each with an fp32 scale for every block."""
    kept = ["lm_head", "self_attn", "shared_experts", "layers.0"]
    quantization = {"quant_method": "fp8", "weight_block_size": [block, block]}
    whole = tiny("deepseek_v3")
    whole.config.quantization_config = quantization | {"modules_to_not_convert": [f".*{k}" for k in kept]}
    on_rank_0(group, lambda: whole.save_pretrained(path))

    def quantise(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            blocks = tensors[key].unflatten(1, (-1, block)).unflatten(0, (-1, block))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[key] = (blocks / scales).view_as(tensors[key]).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous()

    edit(group, path, quantise)
    return type(whole)


def fp8_linear(x, weight, scales, block, *_, **__):
    return x @ (weight.float() * scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)).T


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=["dequantised", "as on a GPU"])
def test_block_scaled_fp8_experts(group, dtype, tmp_path):
    model_class = in_fp8(group, tmp_path / "in")
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    options = {"experts_implementation": "eager"}
    with (
        mock.patch(f"{quantizer}.validate_environment") if dtype.itemsize == 1 else nullcontext(),
        mock.patch("transformers.integrations.finegrained_fp8.fp8_linear", fp8_linear),
    ):
        whole, model = (
            model_class.from_pretrained(tmp_path / "in", **options),
            load(tmp_path / "in", group, **options),
        )
        assert {each.dtype for each in ubep.hf.expert_parameters(model)} == {dtype, torch.float32}
        assert_same_logits(whole, model, prompt(group))
        assert_same_weights(model, shard(model_class.from_pretrained(tmp_path / "in", **options), group))
        ubep.hf.save_pretrained(model, tmp_path / "out")
        assert_opens_as(whole, tmp_path / "out")
        assert_same_logits(whole, rebalanced(model, group, slots=5), prompt(group))
        ubep.hf.save_pretrained(model, tmp_path / "out")
        assert_opens_as(whole, tmp_path / "out")


@pytest.mark.parametrize("kind", ["mixtral", "dbrx", "switch_transformers"])
@pytest.mark.parametrize("moved", [False, True], ids=["contiguous", "rebalanced"])
def test_a_state_dict_loads_only_where_it_belongs(group, kind, moved):
    whole, model = whole_and_sharded(group, kind)
    if moved:
        rebalanced(model, group, slots=5)
    torch.save(model.state_dict(), file := io.BytesIO())
    states = [torch.load(io.BytesIO(each)) for each in group.all_gather(file.getvalue())]
    with pytest.raises(RuntimeError, match=r"does not hold the experts of rank|Missing key"):
        model.load_state_dict(states[1 - group.rank])
    assert_same_logits(whole, model, prompt(group))

    other = tiny(kind, seed=1)
    for assign in (False, True):
        model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        assert_same_logits(other, model, prompt(group))
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in model.parameters())
        model.load_state_dict(states[group.rank])
        assert_same_logits(whole, model, prompt(group))


def test_a_state_dict_from_before_a_move_is_refused(group):
    whole, model = whole_and_sharded(group)
    hot = (0, 1)
    for _ in range(2):
        state = model.state_dict()
        skew(model, group, hot)
        hot = ubep.hf.rebalance(model)["model.layers.0.mlp.experts"].table[0, :2].tolist()
        with pytest.raises(RuntimeError, match="does not hold the experts of rank"):
            model.load_state_dict(state)
        assert_same_logits(whole, model, prompt(group))


def test_a_moved_share_copies_but_does_not_compute(group):
    whole, model = whole_and_sharded(group)
    key = "model.layers.0.mlp.experts.down_proj"
    share = copy.deepcopy(rebalanced(model, group).state_dict())[key].cpu().double()
    assert share.shape == whole.get_parameter(key).shape
    assert torch.equal(share.local, whole.get_parameter(key)[share.experts].double())
    with pytest.raises(TypeError, match="one rank's share"):
        share.sum()


def test_a_share_without_its_label_is_refused(group):
    model = shard(tiny(), group)
    with pytest.raises(RuntimeError, match="or does not say so"):
        model.load_state_dict(dict(model.named_parameters()))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def failing(target, function, call):
    calls = iter(range(100))

    def wrapper(*args):
        if next(calls) == call:
            raise OSError("No space left on device")
        return function(*args)

    return mock.patch(target, wrapper)


def test_a_failed_save_keeps_the_earlier_checkpoint_and_a_good_one_keeps_other_files(group, tmp_path):
    stored(group, tmp_path)
    on_rank_0(group, lambda: (tmp_path / "notes.safetensors").write_text("mine"))
    for seed in (1, 2):  # over one file, then over an index
        whole, model = whole_and_sharded(group, seed=seed, rms_norm_eps=seed / 100)
        before = contents(tmp_path)
        failures = [failing("ubep.hf._saving.save_file", save_file, 1)]
        for failure in failures + [failing("os.replace", os.replace, call) for call in (1, 5)]:
            with failure, pytest.raises(RuntimeError if group.rank else OSError, match="No space left"):
                ubep.hf.save_pretrained(model, tmp_path)
            assert group.rank or contents(tmp_path) == before
        ubep.hf.save_pretrained(model, tmp_path)
        assert_opens_as(whole, tmp_path)
        assert len(list(tmp_path.glob("model*.safetensors"))) == 3
        assert (tmp_path / "notes.safetensors").read_text() == "mine"


def test_saving_over_the_checkpoint_that_the_model_came_from(group, tmp_path):
    whole = stored(group, tmp_path, "granitemoe")
    ubep.hf.save_pretrained(model := load(tmp_path, group), tmp_path)
    assert_opens_as(whole, tmp_path)
    assert_same_logits(whole, model, prompt(group))
    with pytest.raises(TypeError, match="pass the transformers model itself"):
        ubep.hf.save_pretrained(torch.nn.Sequential(model), tmp_path)
    model.lm_head.register_state_dict_post_hook(lambda _, state, *rest: state.update(absmax=torch.ones(1)))
    with pytest.raises(ValueError, match="cannot save absmax"):
        ubep.hf.save_pretrained(model, tmp_path)
