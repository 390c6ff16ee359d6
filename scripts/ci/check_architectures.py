#!/usr/bin/env python3
"""Shard a tiny random text model of every MoE architecture in transformers, and compare with the whole one.

mpirun -n 2 python scripts/ci/check_architectures.py [NAME ...]
"""

import argparse
import collections
import contextlib
import copy
import importlib
import re
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import ubep
import ubep.hf

TESTS = runpy.run_path(str(Path(__file__).resolve().parents[2] / "tests/hf/tiny_models.py"))
HAS_EXPERTS = re.compile(r"@use_experts_implementation|class \w*(Experts|Mo[EeA])\w*\(")
# For the fields of a config whose names match. Heads keep their width, on which rotary sections depend.
SIZES = {
    r"(unpadded_)?vocab_size\w*|ngram_vocab_size_base": TESTS["SIZES"]["vocab_size"],
    r"hidden_size|d_model": 256,
    r"\w*intermediate_size\w*|\w*(ffn|moe)_hidden_size|\w*ffn_dim|share_expert_dim": 32,
    r"\w*_lora_rank": 32,
    r"num_(hidden_)?layers|(en|de)coder_layers": 6,
    r"\w*num_(sliding_)?(attention|key_value)_heads": 2,
    r"(index|indexer|linear)_n(um)?_(key_|value_)?heads": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 16,
    r"num_experts_per_tok|top_k_experts|moe_topk|indexer_compress_ratio": 2,
    r"n_group|topk_group|n_shared_experts": 1,
    r"(pad|bos|eos)_token_id": 0,
}
# What an architecture's defaults lack, or tie to its full size.
CHANGES: dict[str, dict[str, Any]] = {
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 3},
    "doge": {"is_moe": True},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 16]},
    "gemma4": {"enable_moe_block": True},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3, "mamba_chunk_size": 8},
    "hunyuan_v1_moe": {"head_dim": 128},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp": {"indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8},
    "step3p7": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def build(name: str) -> Any:
    if name in TESTS["ARCHITECTURES"]:
        return TESTS["tiny"](name)
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    models = [getattr(module, each) for each in module.__all__ if "PreTrained" not in each]
    configs = [each.config_class for each in models if hasattr(each, "config_class")]
    usual = next(each for each in configs if not re.search("Vision|Audio", each.__name__))().get_text_config()
    sizes = {key: n for key in usual.to_dict() for names, n in SIZES.items() if re.fullmatch(names, key)}
    config = type(usual)(**sizes | CHANGES.get(name, {}))
    fitting = [each for each in models if getattr(each, "config_class", None) is type(config)]
    model = max(fitting, key=lambda each: (each.can_generate(), each.__name__.endswith("Model")))
    return TESTS["random_model"](model, config)


def is_same(whole: Any, model: Any, group: ubep.Group) -> bool:
    matches = False
    with ubep.hf.serving(model), contextlib.suppress(AssertionError):
        TESTS["assert_same_on_uneven_batches"](whole, model, group)
        matches = True
    return all(group.all_gather(matches))


def check(name: str, group: ubep.Group) -> tuple[str, str]:
    """Return the outcome and its reason. Collective."""
    try:
        whole = build(name)
        TESTS["assert_same_on_uneven_batches"](whole, whole, group)
    except Exception as error:
        return "not buildable", repr(error)
    try:
        model = TESTS["shard"](copy.deepcopy(whole), group)
    except ValueError as error:
        return "refused", str(error)
    if not is_same(whole, model, group):
        return "DIFFERENT", ""
    for slots in (None, 64):
        TESTS["skew"](model, group, tokens=200)
        ubep.hf.rebalance(model, slots=slots)
        if not is_same(whole, model, group):
            return "DIFFERENT", f"after rebalance with slots={slots}"
    return "matched in forward" + " and generate" * whole.can_generate(), ""


def main() -> int:
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    names = [file.parent.name for file in files if HAS_EXPERTS.search(file.read_text())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=names, metavar="NAME", help="default: all")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    group, outcomes = ubep.init(), collections.defaultdict(list)
    for name in parser.parse_args().names:
        outcome, reason = check(name, group)
        outcomes[outcome].append(name)
        if group.rank == 0:
            print(f"{name}: {outcome} {reason:.200}", flush=True)
    if group.rank == 0:
        print(f"\ntransformers {transformers.__version__} on {group.size} ranks")
        print(*(f"{len(each)} {outcome}: {', '.join(each)}" for outcome, each in outcomes.items()), sep="\n")
    return int("DIFFERENT" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
