#!/usr/bin/env python3
"""Show each rank's peak memory in ubep.hf.from_pretrained and one call, over the interpreter's own.

mpirun -n 4 python scripts/bench/load_memory.py
"""

import argparse
import re
import statistics
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

import ubep
import ubep.hf


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def watch(samples: list[int], done: threading.Event) -> None:
    """Linux keeps no peak of private memory."""
    while not done.wait(0.001):
        samples.append(memory("RssAnon"))


def show_rebalancing(name: str, model: Any, group: ubep.Group, slots: int | None) -> None:
    """Plans on passages of Python's help, and then counts on others."""
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    tokenizer, step = AutoTokenizer.from_pretrained(name), len(text) // (8 * group.size)
    starts = range(step * group.rank, step * 8 * group.size, step * group.size)
    ids = torch.tensor([tokenizer(text[start : start + 2000]).input_ids[:128] for start in starts])
    seen, unseen = ids[::2], ids[1::2]
    logits = model(seen, logits_to_keep=8).logits
    started = time.perf_counter()
    planned = ubep.hf.rebalance(model, slots=slots).values()
    seconds = time.perf_counter() - started
    model(unseen, logits_to_keep=1)
    counted = ubep.hf.rebalance(model, slots=slots).values()
    change = max(group.all_gather((model(seen, logits_to_keep=8).logits - logits).abs().max().item()))
    loads = {
        "before": [layer.before for layer in planned],
        "planned": [layer.after for layer in planned],
        "after, on other text": [layer.before for layer in counted],
    }
    if group.rank == 0:
        for when, each in loads.items():
            print(f"load {when}: mean {statistics.mean(each):.3f}, worst layer {max(each):.3f}")
        moved = sum(layer.moved for layer in planned)
        print(f"{moved} experts moved in {seconds:.1f} s; the logits changed by at most {change:.2g}")


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="auto", help="default: the checkpoint's")
    parser.add_argument("--compare", action="store_true", help="then check the logits against shard_experts")
    parser.add_argument(
        "--rebalance",
        nargs="?",
        type=int,
        const=0,
        metavar="SLOTS",
        help="then show how rebalance evens the load",
    )
    given = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    group = ubep.init()
    with torch.device("meta"):  # the architecture's imports belong to the interpreter
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(given.model))
    ids = torch.arange(16).unsqueeze(0) + group.rank

    private, resident, done = [memory("RssAnon")], memory("VmRSS"), threading.Event()
    threading.Thread(target=watch, args=(private, done), daemon=True).start()
    model = ubep.hf.from_pretrained(given.model, group, dtype=given.dtype)
    logits = model(ids).logits
    done.set()
    kept = sum(parameter.nbytes for parameter in model.parameters())
    peaks = {"private": max(private) - private[0], "with mapped files": memory("VmHWM") - resident}
    line = f"rank {group.rank} keeps {kept / 1e6:.0f} MB in {model.dtype}; peak "
    line += ", ".join(f"{name} {size / 1e6:.0f} MB ({size / kept:.2f}x)" for name, size in peaks.items())

    if given.rebalance is not None:
        show_rebalancing(given.model, model, group, given.rebalance or None)
    is_same = True
    if given.compare:
        model = AutoModelForCausalLM.from_pretrained(given.model, dtype=given.dtype)
        is_same = torch.equal(ubep.hf.shard_experts(model, group)(ids).logits, logits)
        line += f"; shard_experts gives {'the same' if is_same else 'OTHER'} logits"
    lines = group.all_gather(line)
    if group.rank == 0:
        print(*lines, sep="\n")
    return int(not is_same)


if __name__ == "__main__":
    raise SystemExit(main())
