"""The rows that a combine returns, and the order in which their owner adds them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ubep.backends._call import Call
from ubep.backends._layouts import TOKENS
from ubep.backends.collective._handle import Origins
from ubep.backends.networked.memory import Host, Words, as_bytes
from ubep.backends.networked.sums import Terms, add_up
from ubep.scheduler._fast import Ints
from ubep.scheduler._plan import Plan


def rows_to_return(call: Call, origins: Origins, rank: int, spare: int, host: Host) -> tuple[Tensor, Words]:
    """The experts' rows as uint8, by home rank and slot, or token, and the rank of each.

    This rank's own come last, and `spare` rows follow them, so that they need not move to join the arrivals.
    """
    order, x = (origins.sources == rank).argsort(kind="stable"), call.x.flatten(0, -2)
    sources, tokens, rows = (each[order] for each in origins)
    is_first = np.diff(tokens, prepend=-1) != 0 if call.returns_by_rank else slice(None)
    sources = sources[is_first]
    returned = x.new_empty(len(sources) + spare, x.shape[1])
    if call.returns_by_rank and call.layout.kind != TOKENS:
        _presum(call, x, rows, is_first, returned[: len(sources)], host)
    else:
        own = as_bytes(returned)[: len(sources)]
        torch.index_select(as_bytes(x), 0, host.upload(rows[is_first]), out=own)
    return as_bytes(returned), sources


def _presum(call: Call, x: Tensor, rows: Words, is_first: Any, sums: Tensor, host: Host) -> None:
    token, firsts = is_first.cumsum() - 1, is_first.nonzero()[0]
    turn = np.arange(len(rows)) - firsts[token]
    places = np.full((len(firsts), turn.max(initial=-1) + 1), -1, np.int32)
    places[token, turn] = rows
    terms = Terms(host.upload(places.clip(max=0)), host.upload(places.clip(0)))
    add_up(sums, x, terms, None if call.weights is None else call.weights.flatten()[terms.places], 1)


def terms_at_home(call: Call, ids: Words, ranks: Ints, plan: Plan, host: Host) -> tuple[Terms, Ints]:
    """And the rows from each rank, its own first. `ranks` has each slot's, or the number of ranks."""
    num_ranks = plan.num_ranks
    if call.returns_by_rank:
        ranks = np.sort(ranks, 1)
        ranks[:, 1:][ranks[:, 1:] == ranks[:, :-1]] = num_ranks
        ranks = np.sort(ranks, 1)[:, :num_ranks]
        ids = np.where(ranks < num_ranks, 0, -1)
    has_row = ranks < num_ranks
    places = (
        np.where(ranks == plan.rank, -1, ranks).argsort(None, "stable").argsort().reshape(ranks.shape)
        * has_row
    )
    received = np.bincount(ranks.ravel(), minlength=num_ranks + 1)[:-1]
    return Terms(host.upload(ids), host.upload(places), bool(has_row.all())), received
