"""The split of a rank's workers between counting and sending."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Costs:
    """One worker's times in the UBEP paper's cost model, in microseconds."""

    per_expert: float  # beta
    per_byte: float  # alpha, for a row of one byte
    metadata_start: float  # b1
    send_start: float  # b2


class Load(NamedTuple):
    num_experts: int
    num_slots: int
    row_bytes: int


class Roles(NamedTuple):
    """Workers [0, num_metadata) count and workers [first_sender, n) send; the two may overlap."""

    num_metadata: int
    first_sender: int


def finish_time(roles: Roles, workers: int, load: Load, costs: Costs) -> float:
    """When the slower group has sent everything."""
    metadata = costs.per_expert * load.num_experts / roles.num_metadata + costs.metadata_start
    send = (
        costs.per_byte * load.row_bytes * load.num_slots / (workers - roles.first_sender) + costs.send_start
    )
    return metadata + send if roles.first_sender < roles.num_metadata else max(metadata, send)


def split_roles(workers: int, num_ranks: int, load: Load, costs: Costs) -> Roles:
    """The fastest of the paper's splits, or all workers sending where even one is too many to spare.

    A header is one worker's job, so more metadata workers than ranks would idle.
    """
    apart = [Roles(count, count) for count in range(1, min(workers - 1, num_ranks) + 1)]
    return min([*apart, Roles(1, 0)], key=lambda roles: finish_time(roles, workers, load, costs))
