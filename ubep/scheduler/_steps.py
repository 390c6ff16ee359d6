"""One rank's share of a FAST plan, as a pipeline.

A piece of stage k moves to its lane's sender in step k, crosses the network in step k + 1, and moves to its
destination in step k + 2. So each stage runs over the next one's balancing and the last one's redistribution,
and a rank holds others' rows for one step only. Traffic inside a server starts under the first stage.
"""

from dataclasses import dataclass, field

import numpy as np

from ubep.scheduler._fast import FastPlan, Ints


@dataclass
class Step:
    sent: list[int]  # rows, by rank
    received: list[int]
    # What is sent, in order: (from the last step's arrivals and not the input, first row there, rows).
    sources: list[tuple[bool, int, int]] = field(default_factory=list)
    # Arrivals that have reached their destination: (first row among the arrivals, first in the output, rows).
    deliveries: list[tuple[int, int, int]] = field(default_factory=list)


def steps_for(plan: FastPlan, order: Ints, matrix: Ints, rank: int, part: int) -> list[Step]:
    """`order` lists the ranks by server, as the plan numbers them. `matrix` is by rank."""
    lanes, size = plan._lanes, len(order)
    server = int(np.flatnonzero(order == rank)[0]) // lanes
    moves = _moves(plan, server, part)
    # Every rank must take the same number of steps, so this rests on the whole plan.
    tiles = plan._matrix.reshape(-1, lanes, size // lanes, lanes).diagonal(axis1=0, axis2=2)
    most_local = int(tiles[~np.eye(lanes, dtype=bool)].max(initial=0))
    count = max(int((-(-plan._lengths // part)).sum()) + 2, -(-most_local // part) + 1)
    steps = [Step([0] * size, [0] * size) for _ in range(count)]

    moves[:, 1:5] = order[moves[:, 1:5]]
    input_first = (matrix[rank].cumsum() - matrix[rank]).tolist()
    output_first = (matrix[:, rank].cumsum() - matrix[:, rank]).tolist()
    held, arrived = {}, [0] * count
    for index, peer, _, source, destination, piece, first, rows in _sorted(moves[moves[:, 2] == rank], 1):
        steps[index].received[peer] += rows
        if destination == rank:
            steps[index].deliveries.append((arrived[index], output_first[source] + first, rows))
        held[piece] = arrived[index]
        arrived[index] += rows
    for index, _, peer, source, destination, piece, first, rows in _sorted(moves[moves[:, 1] == rank], 2):
        steps[index].sent[peer] += rows
        own = source == rank
        steps[index].sources.append((not own, input_first[destination] + first if own else held[piece], rows))
    return steps[0 if plan._summary.most_balanced else 1 :]


def direct_steps(matrix: Ints, rank: int, part: int) -> list[Step]:
    """A direct exchange, of at most `part` rows between two ranks at a time."""
    crossing = matrix - np.diag(matrix.diagonal())
    inputs, outputs = (each.cumsum() - each for each in (matrix[rank], matrix[:, rank]))
    steps = []
    for first in range(0, int(crossing.max()), part):
        sent, received = ((each - first).clip(0, part) for each in (crossing[rank], crossing[:, rank]))
        sources = np.stack([inputs + first, sent], 1)[sent > 0].tolist()
        deliveries = np.stack([received.cumsum() - received, outputs + first, received], 1)[received > 0]
        steps.append(
            Step(
                sent.tolist(),
                received.tolist(),
                [(False, at, rows) for at, rows in sources],
                deliveries.tolist(),
            )
        )
    return steps


def _sorted(moves: Ints, peer_column: int) -> list[list[int]]:
    """The sort is stable, so the two ends of a link list its moves alike."""
    rows: list[list[int]] = moves[np.lexsort((moves[:, peer_column], moves[:, 0]))].tolist()
    return rows


def _moves(plan: FastPlan, server: int, part: int) -> Ints:
    """[n, 8]: step, from, to, source, destination, piece, first row, rows; of all that touches the server."""
    lanes = plan._lanes
    stage, lane, source, destination, first, rows = plan._pieces(server, part).T
    path = [source, source - source % lanes + lane, destination - destination % lanes + lane, destination]
    rest = [source, destination, np.arange(len(rows)), first, rows]
    hops = [
        np.stack([stage + hop, path[hop], path[hop + 1], *rest], 1)[path[hop] != path[hop + 1]]
        for hop in range(3)
    ]
    members = range(server * lanes, (server + 1) * lanes)
    local = [
        (1 + start // part, a, b, a, b, -1, start, min(part, total - start))
        for a in members
        for b, total in zip(members, plan._matrix[a, members.start : members.stop].tolist(), strict=True)
        if a != b
        for start in range(0, total, part)
    ]
    return np.concatenate([*hops, np.array(local, np.int64).reshape(-1, 8)])
