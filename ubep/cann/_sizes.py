"""What follows from an op's shapes and integers: where the experts are, and how large outputs are."""

import functools
import itertools
from typing import NamedTuple

from ubep._checks import one_of, whole_number
from ubep._settings import MAX_EXPERTS, MAX_TOKENS, MAX_TOP_K

_ASSIST_WORDS_PER_ROW = 128
_MOST_SHARED_EXPERTS = 4
# The Ascend kernel compares ids as fp32, and both kernels number the const experts' rows in 32 bits.
_MOST_ZERO_OR_COPY_EXPERTS = 2**20
_MOST_CONST_EXPERTS = 2**14

Three = tuple[int, int, int]


class Sizes(NamedTuple):
    """To a buffer, each shared-expert rank has one expert. These take the first ids, and the last slots."""

    is_v1: bool
    ranks: int
    rank: int
    tokens: int
    top_k: int
    max_tokens: int
    routed_experts: int
    shared_experts: int  # that have ranks
    shared_ranks: int
    special_experts: Three  # zero, copy and const
    placement: tuple[range, ...] | None
    local_experts: int
    rows: int
    assist_words: int


@functools.lru_cache(maxsize=4096)
def check_sizes(
    ranks: int,
    rank: int,
    shape: tuple[int, int],
    global_bs: int,
    experts: Three,
    special_experts: Three | None,
) -> Sizes:
    """`shape` is that of `expert_ids`. `experts` counts the routed ones, the shared ones and their ranks."""
    (tokens, top_k), is_v1 = shape, special_experts is None
    zeros, copies, consts = special_experts or (0, 0, 0)
    shared_experts, shared_ranks = _check_shared(is_v1, ranks, *experts[1:])
    routed = _check_routed(experts[0], ranks - shared_ranks, shared_ranks)
    special = (
        whole_number("zero_expert_num", zeros, 0, _MOST_ZERO_OR_COPY_EXPERTS),
        whole_number("copy_expert_num", copies, 0, _MOST_ZERO_OR_COPY_EXPERTS),
        whole_number("const_expert_num", consts, 0, _MOST_CONST_EXPERTS),
    )
    most_slots = min(MAX_TOP_K - shared_experts, routed + sum(special))
    if not 1 <= top_k <= most_slots:
        raise ValueError(f"expert_ids has {top_k} slots for each token; it must have 1 to {most_slots}")
    max_tokens = _check_batch(tokens, ranks, global_bs)
    per_rank = routed // (ranks - shared_ranks)
    if is_v1 and shared_ranks and max_tokens * ranks % shared_ranks:
        raise ValueError(
            f"the global batch of {max_tokens * ranks} does not divide among "
            f"shared_expert_rank_num={shared_ranks} ranks; pad it, or use the v2 ops"
        )
    if rank >= shared_ranks:
        rows = max_tokens * ranks * min(per_rank, top_k)
    elif is_v1:
        rows = max_tokens * ranks // shared_ranks
    else:
        rows = max_tokens * -(-ranks // (shared_ranks // shared_experts))
    first_expert = (*range(shared_ranks), *range(shared_ranks, shared_ranks + routed + 1, per_rank))
    return Sizes(
        is_v1=is_v1,
        ranks=ranks,
        rank=rank,
        tokens=tokens,
        top_k=top_k,
        max_tokens=max_tokens,
        routed_experts=routed,
        shared_experts=shared_experts,
        shared_ranks=shared_ranks,
        special_experts=special,
        placement=tuple(itertools.starmap(range, itertools.pairwise(first_expert))) if shared_ranks else None,
        local_experts=1 if rank < shared_ranks else per_rank,
        rows=rows,
        # A handle takes at most 73 words a row, so it fits.
        assist_words=max(tokens * top_k, _ASSIST_WORDS_PER_ROW * rows),
    )


def with_rows(sizes: Sizes, rows: int) -> Sizes:
    return sizes._replace(rows=rows, assist_words=max(sizes.assist_words, _ASSIST_WORDS_PER_ROW * rows))


def _check_shared(is_v1: bool, ranks: int, count: int, shared_ranks: int) -> tuple[int, int]:
    shared_ranks = whole_number("shared_expert_rank_num", shared_ranks, 0, ranks - 1)
    if shared_ranks == 0:
        one_of("with shared_expert_rank_num=0, shared_expert_num", count, (0, 1))
        return 0, 0
    count = whole_number("shared_expert_num", count, 1, 1 if is_v1 else _MOST_SHARED_EXPERTS)
    if shared_ranks % count:
        raise ValueError(
            f"shared_expert_rank_num={shared_ranks} must be a multiple of shared_expert_num={count}"
        )
    return count, shared_ranks


def _check_routed(moe_expert_num: int, routed_ranks: int, shared_ranks: int) -> int:
    routed = whole_number("moe_expert_num", moe_expert_num, most=MAX_EXPERTS - shared_ranks)
    if routed % routed_ranks:
        raise ValueError(
            f"moe_expert_num={routed} must be a multiple of the {routed_ranks} ranks that have routed experts"
        )
    return routed


def _check_batch(tokens: int, ranks: int, global_bs: int) -> int:
    """Return the most tokens that any rank has."""
    global_bs = whole_number("global_bs", global_bs, 0, MAX_TOKENS * ranks)
    if global_bs == 0:
        if not 1 <= tokens <= MAX_TOKENS:
            raise ValueError(
                f"expert_ids has {tokens} tokens; with global_bs=0, every rank must have the same number, "
                f"from 1 to {MAX_TOKENS}"
            )
        return tokens
    if global_bs % ranks or global_bs < tokens * ranks:
        raise ValueError(
            f"global_bs={global_bs} must be ep_world_size={ranks} times the largest batch of any rank, "
            f"and this rank has {tokens} tokens"
        )
    return global_bs // ranks
