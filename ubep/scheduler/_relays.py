"""Which rank of a fabric takes a token in from the network. That *relay* then dispatches it as its own.

An expert's rows lie by source rank and token, whoever has relayed them. So for each receiving fabric the
sources are cut into *bands*: consecutive ranks of one fabric, and no more than the receiver has. A band's
tokens go to the relays in order, and the kernels order their rows by band, and then by relay.
"""

import numpy as np

from ubep.scheduler._fast import Ints
from ubep.scheduler._topology import Topology, fabrics


class Relays:
    def __init__(self, topology: Topology) -> None:
        self.fabrics = fabrics(topology)
        sizes = np.array([len(members) for members in self.fabrics])
        ranks = np.arange(sizes.sum())
        self.fabric_of, self.lane_of = np.empty((2, len(ranks)), np.int64)
        for fabric, members in enumerate(self.fabrics):
            self.fabric_of[members], self.lane_of[members] = fabric, range(len(members))
        self._lanes = sizes[self.fabric_of]
        # These three are by source rank and receiving fabric.
        self._opens = (np.diff(self.fabric_of, prepend=-1) != 0)[:, None] | (
            self.lane_of[:, None] % sizes == 0
        )
        self._first = np.maximum.accumulate(self._opens * ranks[:, None])
        closes = np.roll(self._opens, -1, 0)
        self._last = np.minimum.accumulate(np.where(closes, ranks[:, None], len(ranks))[::-1])[::-1]

    def band_firsts(self, fabric: int) -> Ints:
        """The first rank of each band."""
        return np.flatnonzero(self._opens[:, fabric])

    def balanced(self, needed: Ints) -> Ints:
        """The tokens from each rank to each relay, given those from each rank to each fabric.

        The relays share each band evenly, so no row has to move again for the sake of a receiver's link.
        """
        ends = needed.cumsum(0)
        before = np.take_along_axis(ends - needed, self._first, 0)
        totals = np.take_along_axis(ends, self._last, 0) - before
        ends, totals, counts = (each[:, self.fabric_of] for each in (ends - before, totals, needed))
        low, high = (totals * (self.lane_of + edge) // self._lanes for edge in (0, 1))
        matrix: Ints = (np.minimum(ends, high) - np.maximum(ends - counts, low)).clip(0)
        matrix[self.fabric_of[:, None] == self.fabric_of] = 0
        np.fill_diagonal(matrix, counts.diagonal())
        return matrix

    def counterparts(self) -> Ints:
        """1 where a rank has its one relay in a fabric, whatever the routing. In its own, that is itself."""
        return np.asarray(self.lane_of[:, None] % self._lanes == self.lane_of, np.int64)

    def most_tokens(self, fabric: int, max_tokens: int) -> int:
        """That one of its relays takes in, with its own, by either rule."""
        members, firsts = self.fabrics[fabric], self.band_firsts(fabric)
        others = np.diff(firsts, append=len(self.fabric_of))[self.fabric_of[firsts] != fabric]
        shared = max_tokens + (-(-others * max_tokens // len(members))).sum()
        return int(max(shared, self.counterparts()[:, members].sum(0).max() * max_tokens))
