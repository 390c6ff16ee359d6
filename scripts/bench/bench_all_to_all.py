#!/usr/bin/env python3
"""Time `ubep.all_to_all_single` against torch's on one host: `torchrun --nproc-per-node 2` this file."""

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

import ubep

ROW_BYTES = 4096


class Unknown(dist.ProcessGroup):
    """Gloo as a library that ubep does not know. It then makes torch's own call, as it does over NCCL."""

    def alltoall_base(self, *given: Any) -> Any:
        return dist.distributed_c10d._get_default_group().alltoall_base(*given)

    all_to_all_single = alltoall_base  # type: ignore[assignment]


def measure(group: Any, rows: int) -> list[float]:
    """The median microseconds of torch's and of ubep's, in turns."""
    splits = [rows] * dist.get_world_size()
    output, input = torch.ones(2, sum(splits), ROW_BYTES, dtype=torch.uint8)
    seconds: dict[Any, list[float]] = {dist.all_to_all_single: [], ubep.all_to_all_single: []}
    for _ in range(100 + 2000 // (rows + 1)):
        for call, times in seconds.items():
            dist.barrier()
            start = time.perf_counter()
            call(output, input, splits, splits, group)
            times.append(time.perf_counter() - start)
    return [1e6 * statistics.median(each) for each in seconds.values()]


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    lines = [
        "| KiB for each rank | torch, us | ubep, ending in torch's call | ubep over Gloo |\n|--:|--:|--:|--:|"
    ]
    unknown = Unknown(dist.get_rank(), dist.get_world_size())  # type: ignore[call-arg]
    for rows in (1, 64, 256, 2048):
        (theirs, handed_on), (plain, checked) = measure(unknown, rows), measure(None, rows)
        lines.append(f"| {rows * 4:,} | {plain:,.0f} | {handed_on / theirs:.2f} | {checked / plain:.2f} |")
    if dist.get_rank() == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
