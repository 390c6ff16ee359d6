"""Which of a rank's tokens go to which relay: counted on the host, or fixed whatever the routing."""

import numpy as np
import torch
from torch import Tensor

from ubep.backends._call import Call
from ubep.backends.networked.memory import Host, Words
from ubep.backends.networked.sums import Terms
from ubep.scheduler._fast import Ints
from ubep.scheduler._plan import Plan
from ubep.scheduler._relays import Relays


class Routing:
    """A buffer's tables. Those by id have one more entry, the last, for the ids that have no expert."""

    def __init__(self, relays: Relays, plan: Plan, host: Host) -> None:
        self.relays, self._host, self._rank = relays, host, plan.rank
        self.num_experts, self.num_fabrics = plan.shapes.num_experts, len(relays.fabrics)
        self.fabric = int(relays.fabric_of[plan.rank])
        self.members = relays.fabrics[self.fabric]
        self.rank_of = plan.rank_of_expert
        self._fabric_of = np.append(relays.fabric_of[self.rank_of], self.num_fabrics)
        is_inside = self._fabric_of == self.fabric
        self._fabric_table = host.upload(self._fabric_of)
        self._inner_table = host.upload(np.where(is_inside, is_inside.cumsum() - 1, -1))
        self._by_fabric = np.concatenate(relays.fabrics)
        self._band_firsts = relays.band_firsts(self.fabric)

        self.counterparts = relays.counterparts()
        own = self.counterparts[plan.rank].nonzero()[0]
        self._fixed_turns = host.upload(np.append(relays.fabric_of[own].argsort(), 0))
        self._fixed_starts = host.upload(self.band_starts(self.counterparts))
        self.sources = self.counterparts[:, plan.rank].nonzero()[0]
        self.own_place = int(self.sources.searchsorted(plan.rank))
        # Each rank's place among the sources of this fabric's kernels.
        bands, lanes = (
            self._band_firsts.searchsorted(np.arange(plan.num_ranks), "right") - 1,
            len(self.members),
        )
        self.kernel_sources = host.upload(bands * lanes + relays.lane_of % lanes)

    def inner_ids(self, ids: Tensor) -> Tensor:
        """As this fabric's kernels number its experts, and -1 for the others."""
        return self._inner_table[ids.clamp(-1, self.num_experts)]

    def band_starts(self, matrix: Ints) -> Ints:
        """Among the tokens that this rank relays."""
        ends = np.append(0, matrix[:, self._rank].cumsum())
        return ends[[*self._band_firsts, -1]].astype(np.int32)

    def fixed_band_starts(self, bound: int) -> Tensor:
        return self._fixed_starts * bound

    def needs(self, ids: Words) -> Ints:
        """Bool `[fabrics, tokens]`. Its own fabric gets every token, which keeps their numbers."""
        needs = np.zeros((self.num_fabrics + 1, len(ids)), bool)
        needs[self._fabric_of[ids.clip(-1, self.num_experts).T], np.arange(len(ids))] = True
        needs[self.fabric] = True
        return needs[:-1]

    def leaving(self, needs: Ints, sent: Words) -> tuple[Ints, Ints]:
        """The token of each row that leaves, by relay. Then the row of each fabric and token."""
        fabrics, tokens = needs.nonzero()
        order = self._by_fabric.repeat(sent[self._by_fabric]).argsort(kind="stable")
        rows = np.zeros((self.num_fabrics + 1, needs.shape[1]), np.int64)
        rows[fabrics[order], tokens[order]] = np.arange(len(order))
        return tokens[order], rows

    def counted_terms(self, call: Call, ids: Words, sent: Words) -> tuple[Terms, Words]:
        """And the rows that come back from each relay: one for each token, or for each live slot."""
        rows = self.leaving(self.needs(ids), sent)[1]
        fabrics, upload = self._fabric_of[ids.clip(-1, self.num_experts)], self._host.upload
        if call.returns_by_rank:
            return self._terms_by_fabric(upload(fabrics), upload(rows)), sent
        is_live = fabrics < self.num_fabrics
        crossed = np.where(is_live, np.take_along_axis(rows.T, fabrics, 1), sent.sum())
        places = crossed.argsort(None, "stable").argsort().reshape(ids.shape) * is_live
        received = np.bincount(sent.cumsum().searchsorted(crossed[is_live], "right"), minlength=len(sent))
        return Terms(upload(ids), upload(places), bool(is_live.all())), received

    def fixed_terms(self, call: Call, ids: Tensor) -> Terms:
        """Every relay returns a row for each of `max_tokens` tokens, or for each of their slots."""
        (tokens, top_k), device = ids.shape, ids.device
        rows = self._fixed_turns[:, None] * call.layout.max_tokens + torch.arange(tokens, device=device)
        fabrics = self._fabric_table[ids.clamp(-1, self.num_experts)]
        if call.returns_by_rank:
            return self._terms_by_fabric(fabrics, rows)
        return Terms(ids, rows.T.gather(1, fabrics) * top_k + torch.arange(top_k, device=device))

    def _terms_by_fabric(self, fabrics: Tensor, rows: Tensor) -> Terms:
        """A token's fabrics in order, each once."""
        fabrics = fabrics.float().sort(1)[0].long()  # an NPU sorts integers on its far slower CPU
        is_term = (fabrics.diff(dim=1, prepend=fabrics[:, :1] - 1) != 0) & (fabrics < self.num_fabrics)
        return Terms(is_term.int() - 1, rows.T.gather(1, fabrics))
