"""`elastic_info`: the ops run on the ranks that are left, under their new numbers, with the old shapes."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ubep._checks import dense
from ubep._group import Group
from ubep._settings import accelerator
from ubep._torch_state import is_traced
from ubep.cann import _buffers
from ubep.cann._arguments import INT32
from ubep.cann._dispatch import DispatchOptions, Outputs, lengths
from ubep.cann._sizes import Sizes, check_sizes, with_rows

_HEAD_WORDS = 4
# By the old ranks in their new order.
_shrunk: weakref.WeakKeyDictionary[Group, dict[tuple[int, ...], Group]] = weakref.WeakKeyDictionary()


def promised(sizes: Sizes) -> Sizes:
    """Any rank may become a routed or a shared one, so its outputs have room for both."""
    slots = sizes.routed_experts // (sizes.ranks - sizes.shared_ranks)
    rows = sizes.max_tokens * sizes.ranks * min(slots, sizes.top_k)
    return with_rows(sizes, max(rows, sizes.rows))._replace(local_experts=slots)


def apply(group: Group, sizes: Sizes, info: Any, x: Tensor) -> tuple[Group, Sizes]:
    """The group that serves, and its sizes. Collective the first time that it sees those ranks."""
    _, is_capturing = accelerator(_buffers.BACKEND or "auto", x.device) or (None, bool)
    if is_traced() or is_capturing() or (x.requires_grad and torch.is_grad_enabled()):
        raise NotImplementedError(
            "ubep reads elastic_info on the host, so the op cannot be in a graph; run it eagerly, in no_grad"
        )
    words = dense("elastic_info", info, INT32, x.device, (_HEAD_WORDS + 2 * sizes.ranks,)).tolist()
    (is_shrunk, ranks, shared_ranks, experts), room = words[:_HEAD_WORDS], promised(sizes)
    if not is_shrunk:
        return group, with_rows(sizes, room.rows)
    new_ranks, order = words[_HEAD_WORDS:][: sizes.ranks], tuple(words[-sizes.ranks :][: max(ranks, 0)])
    if (
        not order
        or new_ranks != [order.index(old) if old in order else -1 for old in range(sizes.ranks)]
        or (sum(new >= 0 for new in new_ranks) != ranks)
    ):
        raise ValueError(
            f"elastic_info has {ranks} ranks, with the new numbers {new_ranks} and the old ones "
            f"{list(order)}; each table must undo the other, with -1 for a removed rank"
        )
    if group.rank not in order:
        raise ValueError(f"elastic_info has removed rank {group.rank}; call the op on the other ranks only")
    if experts != room.local_experts * (ranks - shared_ranks):
        raise ValueError(
            f"elastic_info has {experts} experts on {ranks - shared_ranks} routed ranks; "
            f"each must keep its {room.local_experts}"
        )
    counts = experts, sizes.shared_experts * bool(shared_ranks), shared_ranks
    batch = (sizes.tokens, sizes.top_k), sizes.max_tokens * ranks
    shrunk = check_sizes(ranks, order.index(group.rank), *batch, counts, sizes.special_experts)
    return _group_of(group, order), with_rows(shrunk, room.rows)


def _group_of(group: Group, order: tuple[int, ...]) -> Group:
    known = _shrunk.setdefault(group, {})
    if order not in known:
        if (buffer := _buffers.first_of(group)) is None:
            raise RuntimeError(
                "elastic_info has removed ranks, and the others meet again through a buffer from before; "
                "run the ops once on all ranks, and do not call reset() after a loss"
            )
        survivors = buffer.survivors(set(range(group.size)) - set(order))
        known[order] = survivors.split([sorted(order).index(old) for old in order])
    return known[order]


def as_promised(outputs: Outputs, sizes: Sizes, served: Sizes, options: DispatchOptions) -> Outputs:
    """An expert or a source that the shrunk group lacks gets no rows."""
    rows, scales, assist, counts, by_source, *rest = outputs

    def extended(sums: Tensor, length: int) -> Tensor:
        return torch.cat([sums, sums[-1:].expand(length - len(sums))])

    room = promised(sizes)
    if options.expert_token_nums_type == 0:
        counts = extended(counts, room.local_experts)
    counts = pad(counts, (0, room.local_experts - len(counts)))
    by_source = extended(by_source[: served.local_experts * served.ranks], lengths(room, options)[0])
    return rows, scales, assist, counts, by_source, rest[0], rest[1]
