"""All-to-all exchanges of rows between fabrics, directly or in FAST's stages."""

import itertools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from ubep import _log
from ubep._alltoall.communicator import stream_module
from ubep._alltoall.network import NetworkMover
from ubep.scheduler._fast import Ints
from ubep.scheduler._route import choose_steps, in_parts, links_for
from ubep.scheduler._steps import Step
from ubep.scheduler._topology import Topology

Runs = list[slice]  # of rows of the output


class Exchanger:
    """One rank's exchanges with a group. They run one at a time, in inference mode."""

    def __init__(self, mover: NetworkMover, rank: int, name: str) -> None:
        self._mover, self._rank, self._name = mover, rank, name
        self._staging: dict[int, Tensor] = {}
        self._logger = _log.logger()
        self._routes: set[str] = set()

    def exchange(
        self,
        output: Tensor,
        rows: Tensor,
        matrix: Ints,
        way: tuple[Topology, str],
        pass_on: Callable[[Runs], None] | None = None,
    ) -> None:
        """Move `matrix[a, b]` uint8 rows from each rank a to each rank b, by the given route. Collective.

        If that takes several steps, `pass_on` gets every row once, while the next step is under way.
        """
        rank, (topology, route) = self._rank, way
        steps = None
        if route != "direct":
            steps = choose_steps(
                matrix, topology, rank, rows.shape[1], route, links_for(rows.device.type, topology)
            )
        self.report("direct" if steps is None else "fast")
        if steps is None and pass_on is not None:
            steps = in_parts(matrix, rank, rows.shape[1])
        if steps is None:
            self._mover.begin(output, rows, Step(matrix[rank].tolist(), matrix[:, rank].tolist()))()
            return
        own, first, into = (
            int(matrix[rank, rank]),
            int(matrix[rank, :rank].sum()),
            int(matrix[:rank, rank].sum()),
        )
        output[into : into + own] = rows[first : first + own]
        self._take_steps(output, rows, steps, [slice(into, into + own)], pass_on or (lambda _: None))

    def report(self, route: str) -> None:
        """The level `info` has each route's first exchange, and `debug` all of them."""
        if route not in self._routes or self._logger.isEnabledFor(logging.DEBUG):
            _log.decision(self._rank or route in self._routes, "%s takes route %s", self._name, route)
            self._routes.add(route)

    def _take_steps(
        self, output: Tensor, rows: Tensor, steps: list[Step], come: Runs, pass_on: Callable[[Runs], None]
    ) -> None:
        held = rows[:0]
        # Fresh host memory costs page faults. A device's allocator caches, and keeps the streams apart.
        staging = {} if stream_module(rows.device) else self._staging
        # The arrivals of one step are sent on in the next, so two areas take turns.
        for step, area in zip(steps, itertools.cycle((1, 2))):
            leaving = _area(staging, 0, sum(step.sent), rows)
            arrivals = _area(staging, area, sum(step.received), rows)
            if step.sources:
                torch.cat(
                    [(held if passed else rows)[at : at + count] for passed, at, count in step.sources],
                    out=leaving,
                )
            finish = self._mover.begin(arrivals, leaving, step)
            pass_on(come)
            finish()
            for at, into, count in step.deliveries:
                output[into : into + count] = arrivals[at : at + count]
            held, come = arrivals, [slice(into, into + count) for _, into, count in step.deliveries]
        pass_on(come)


def _area(staging: dict[int, Tensor], index: int, count: int, like: Tensor) -> Tensor:
    size = count * like.shape[1]
    if index not in staging or len(staging[index]) < size:
        staging[index] = like.new_empty(size)
    return staging[index][:size].view(count, like.shape[1])
