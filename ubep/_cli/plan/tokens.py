"""Each rank's expert ids, from a file or drawn for a model's sizes."""

import argparse
from typing import NamedTuple

import numpy as np

from ubep._cli import ids, routing
from ubep._cli.output import counted
from ubep.scheduler._fast import Ints

DEFAULT_TOKENS, DEFAULT_EXPERTS = 128, 256
_MOST_SLOTS = 2**24


class Tokens(NamedTuple):
    name: str
    experts: int
    expert_ids: Ints  # [ranks, tokens, top_k]


def chosen(options: argparse.Namespace, ranks: int) -> Tokens:
    recording = None if options.routing in (None, "uniform") else ids.load(options.routing)
    experts = (
        ids.count_experts(options.experts, recording) if recording else options.experts or DEFAULT_EXPERTS
    )
    top_k = routing.choose_top_k(options.top_k, recording, experts, min(routing.DEFAULT_TOP_K, experts))
    shape = ranks, options.tokens or DEFAULT_TOKENS, top_k
    if ranks * shape[1] * top_k > _MOST_SLOTS:
        raise ValueError(
            f"--tokens {shape[1]} is over the limit for top-{top_k} on {ranks} ranks; "
            f"use at most {_MOST_SLOTS // (ranks * top_k)}"
        )
    if recording:
        return _dealt(options, recording, experts, shape)
    if options.layer is not None:
        raise ValueError(f"--layer {options.layer} is for a file of expert ids; add --routing FILE")
    seed = options.seed or 0
    name = f"Uniform routing{f' for {options.preset}' if options.preset else ''}, seed {seed}"
    return Tokens(name, experts, _drawn(experts, shape, seed))


def _dealt(
    options: argparse.Namespace, recording: routing.Recording, experts: int, shape: tuple[int, int, int]
) -> Tokens:
    layer, (layers, tokens, _) = ids.check_layer(options.layer or 0, recording), recording.expert_ids.shape
    if options.seed is not None:
        raise ValueError(f"--seed is for uniform routing; leave out either it or {options.routing}")
    if options.preset and 2 * recording.num_experts <= experts:
        raise ValueError(
            f"{options.routing} names {recording.num_experts} experts, which leaves most of "
            f"{options.preset}'s {experts} idle; give --hidden in place of --preset"
        )
    taken = recording.take(layer, 0, shape[0] * shape[1])[0].numpy()
    name = f"{options.routing}, layer {layer} of {layers}, {counted(tokens, 'token')}"
    return Tokens(name, experts, taken.reshape(shape))


def _drawn(experts: int, shape: tuple[int, int, int], seed: int) -> Ints:
    """Floyd's sampling, whose cost does not grow with the experts."""
    random, drawn = np.random.default_rng(seed), np.empty(shape, np.int64)
    for slot, most in enumerate(range(experts - shape[2], experts)):
        draw = random.integers(0, most + 1, shape[:2])
        drawn[..., slot] = np.where((drawn[..., :slot] == draw[..., None]).any(-1), most, draw)
    return drawn
