"""torch.distributed as a mover of rows: Gloo, NCCL, RCCL or HCCL."""

import contextlib
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from ubep._channels import SETUP_TIMEOUT, own_store
from ubep._group import Group
from ubep.scheduler._steps import Step

_SLICE = timedelta(milliseconds=50)


class NetworkMover:
    """`timeout` is the library's own. `watch` gets the seconds waited so far, and may raise to end a wait."""

    def __init__(
        self, process_group: Any, timeout: float, watch: Callable[[float], None] | None = None
    ) -> None:
        self.process_group, self._options = process_group, c10d.AllToAllOptions()
        self._watch = watch
        self._options.timeout = timedelta(seconds=timeout)

    def start(self, arrivals: Tensor, rows: Tensor, received: list[int], sent: list[int]) -> Any:
        return self.process_group.alltoall_base(arrivals, rows, received, sent, self._options)

    def finish(self, work: Any) -> None:
        """Waits in slices, between which Ctrl-C works. With no `watch`, only a device's stream waits."""
        start, is_gloo = time.monotonic(), isinstance(self.process_group, dist.ProcessGroupGloo)
        while (is_gloo or self._watch) and not work.is_completed():
            if self._watch:
                self._watch(time.monotonic() - start)
            if is_gloo:
                with contextlib.suppress(RuntimeError):  # an error of the work itself comes again below
                    work.wait(_SLICE)
            else:
                time.sleep(min((time.monotonic() - start) / 32, 0.005))
        work.wait()

    def move(self, arrivals: Tensor, rows: Tensor, step: Step) -> None:
        self.finish(self.start(arrivals, rows, step.received, step.sent))


def connect(group: Group, device: torch.device) -> Any:
    """A communicator of ubep's own, so that the program's collectives never come between ours. Collective."""
    store, limit = own_store(group._channel, group.rank), timedelta(seconds=SETUP_TIMEOUT)
    library = dist.get_default_backend_for_device(device)
    # Connecting cannot be interrupted, so wait for late ranks here, and leave only when all have finished.
    group.all_gather(None)
    if library in ("gloo", "nccl"):
        kind = getattr(dist, "ProcessGroupGloo" if library == "gloo" else "ProcessGroupNCCL")
        made = kind(store, group.rank, group.size, limit)
    else:
        made = _from_plug_in(dist.Backend._plugins[library.upper()], store, group, limit)
    group.all_gather(None)
    return made


def _from_plug_in(plug_in: Any, store: Any, group: Group, limit: timedelta) -> Any:
    """As torch makes the process groups of a library that another package registers, such as HCCL."""
    if not plug_in.extended_api:
        return plug_in.creator_fn(store, group.rank, group.size, limit)
    options = c10d._DistributedBackendOptions()  # type: ignore[attr-defined]
    options.store, options.timeout = store, limit
    options.group_rank, options.group_size = group.rank, group.size
    options.group_id, options.global_ranks_in_group = f"ubep-{id(store)}", []
    return plug_in.creator_fn(options, None)
