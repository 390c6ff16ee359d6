"""Tiny random transformers models, and comparisons of a sharded one with the same one whole."""

import copy
import math

import torch

import ubep.hf
from ubep.hf._blocks import route

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# One of each way to store or call experts, and the models most in use.
ARCHITECTURES = {
    "mixtral": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 3},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
    },
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
    "nemotron_h": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
        "moe_latent_size": 24,
        "layers_block_type": ["attention", "moe"],
    },
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 16, "head_dim": 16},
    "dbrx": {
        "d_model": 32,
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 16, "moe_num_experts": 8, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
    },
    "switch_transformers": {
        "d_ff": 16,
        "num_decoder_layers": 2,
        "num_sparse_encoder_layers": 2,
        "num_sparse_decoder_layers": 2,
        "expert_capacity": 1,
        "decoder_start_token_id": 0,
    },
}


def tiny(kind="mixtral", seed=0, **changes):
    # Imported here, so that only the ranks that build a model pay for it.
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    config = AutoConfig.for_model(kind, **SIZES | ARCHITECTURES.get(kind, {}) | changes)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return random_model(auto.from_config, config, seed)


def random_model(make, config, seed=0):
    torch.manual_seed(seed)
    model = make(config).eval()
    # The default weights are so small that the logits would hardly depend on the experts.
    for name, parameter in model.named_parameters():
        if any(word in name for word in (".experts.", "gate.", "router.")):
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def shard(model, group):
    return ubep.hf.shard_experts(model, group, backend="cpu", timeout=20)


def whole_and_sharded(group, kind="mixtral", **changes):
    whole = tiny(kind, **changes)
    return whole, shard(copy.deepcopy(whole), group)


def prompt(group, length=5, batch=1):
    generator = torch.Generator().manual_seed(group.rank)
    return torch.randint(2, SIZES["vocab_size"], (batch, length), generator=generator)


def logits(model, ids):
    """Of a model without a head, the last hidden state."""
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(ids, **decoder)[0].float()


def skew(model, group, experts=(0, 1), tokens=1000):
    """Sends so many tokens to each of `experts`, in every layer, and one to each expert."""
    exchange = vars(model)["_ubep_exchange"]
    with ubep.hf.serving(model), torch.no_grad():
        for index, layer in enumerate(exchange.layers if group.rank == 0 else []):
            ids = torch.tensor([*experts * tokens, *range(layer.num_experts)]).unsqueeze(1)
            route(exchange, index, torch.zeros(len(ids), layer.hidden), ids, torch.ones(ids.shape))


def rebalanced(model, group, **options):
    """With experts moved in every layer."""
    skew(model, group)
    assert all(each.moved for each in ubep.hf.rebalance(model, **options).values())
    return model


def assert_same_logits(whole, model, ids, tolerance=1e-4):
    expected = logits(whole, ids)
    assert (logits(model, ids) - expected).abs().max() <= tolerance * expected.abs().max()


def assert_same_text(whole, model, ids, **options):
    expected = whole.generate(ids, **options)
    assert torch.equal(model.generate(ids, **options), expected)
    return expected


def assert_same_on_uneven_batches(whole, model, group):
    rank = group.rank
    assert_same_logits(whole, model, prompt(group, length=4 + 5 * rank, batch=2 - rank))
    if whole.can_generate():
        assert_same_text(whole, model, prompt(group, length=6 - rank), max_new_tokens=2 + 3 * rank)


def loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def mean_loss(whole, batches):
    return sum(loss(whole, ids) for ids in batches) / len(batches)


def assert_trains_alike(whole, model, group, wrapped=None):
    """SGD, unlike Adam, shows a gradient of the wrong scale. `wrapped` averages gradients itself."""
    rate = 0.1 if wrapped else 0.3  # its steps are mostly unclipped
    optimizers = [torch.optim.SGD(each.parameters(), lr=rate, momentum=0.5) for each in (whole, model)]
    ids = prompt(group, 4 + group.rank)
    batches, losses = group.all_gather(ids), []
    for step in range(4):
        expected, own = mean_loss(whole, batches), loss(wrapped or model, ids)
        losses.append(sum(group.all_gather(own.item())) / group.size)
        assert math.isclose(losses[-1], expected.item(), rel_tol=1e-5)
        expected.backward()
        own.backward()
        if not wrapped or step == 2:
            norm = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5).item()
            assert math.isclose(ubep.hf.reduce_gradients(model, max_norm=0.5), norm, rel_tol=1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < 0.95 * losses[0]


def assert_same_weights(first, second):
    first, second = (dict(each.named_parameters()) for each in (first, second))
    assert first.keys() == second.keys()
    for key, weight in first.items():
        assert weight.dtype == second[key].dtype
        assert torch.equal(weight.float(), second[key].float()), key


def assert_opens_as(whole, path):
    opened, report = type(whole).from_pretrained(path, output_loading_info=True)
    assert not any(report.values())
    assert_same_weights(opened, whole)
