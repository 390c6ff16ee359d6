"""Generates text with Granite's experts spread over the ranks, and checks it against the whole model's.

    mpirun -n 2 python examples/granite.py

The first run downloads 2.7 GB. Each rank needs about 7 GB of memory while it holds the whole model.
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import ubep
import ubep.hf

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [
    "In one sentence, what is a mixture-of-experts model?",
    "What is the capital of France?",
    "Write a haiku about a fast network.",
    "Name three prime numbers.",
]


def answer(model: Any, tokenizer: Any, prompt: str) -> str:
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False)
    return str(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def gigabytes(model: torch.nn.Module) -> float:
    return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters()) / 1e9


def main() -> int:
    group = ubep.init()
    # Ranks that each take every core only slow one another down.
    torch.set_num_threads(max(1, torch.get_num_threads() // group.size))
    if group.rank:
        logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(MODEL, clean_up_tokenization_spaces=False)
    # In bf16 the order of a sum can tip the choice between two likely words.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = PROMPTS[group.rank % len(PROMPTS)]

    whole_text, whole_size = answer(model, tokenizer, prompt), gigabytes(model)
    ubep.hf.shard_experts(model, group)
    text = answer(model, tokenizer, prompt)

    results = group.all_gather((prompt, text, whole_text))
    if group.rank == 0:
        buffer = ubep.hf.buffer(model)
        print(f"ranks: {group.size}, back end: {buffer.backend}, protocol: {buffer.protocol}")
        print(f"weights on each rank: {gigabytes(model):.2f} GB of {whole_size:.2f} GB")
        for rank, (prompt, text, whole_text) in enumerate(results):
            verdict = "the same text" if text == whole_text else f"a different text: {whole_text}"
            print(f"\nrank {rank}: {prompt}\n{text}\n(the whole model gives {verdict})")
    return int(any(text != whole_text for _, text, whole_text in results))


if __name__ == "__main__":
    sys.exit(main())
