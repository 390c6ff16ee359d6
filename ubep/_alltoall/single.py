"""`ubep.all_to_all_single`: torch.distributed's, through FAST where that pays."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ubep import _log
from ubep._alltoall.communicator import stream_module
from ubep._alltoall.exchanges import Exchanges, Keywords
from ubep._alltoall.tensors import Transfer, are_usual, check_tensors
from ubep._bootstrap.channels import SETUP_TIMEOUT
from ubep._checks import one_of, whole_number
from ubep._group import Group
from ubep._torch_state import is_traced, isolated, uncompiled
from ubep.scheduler._fast import Ints, traffic_matrix
from ubep.scheduler._route import ROUTES, check_route
from ubep.scheduler._topology import Topology, check_topology, fabrics

_exchanges: weakref.WeakKeyDictionary[Any, Exchanges] = weakref.WeakKeyDictionary()
# By device, topology and route, an earlier call's keywords, or None for torch's own call, and the ranks.
_ways: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], tuple[Keywords | None, int]]] = (
    weakref.WeakKeyDictionary()
)
_TORCHS_OPTIONS = dist.distributed_c10d.AllToAllOptions(), dist.distributed_c10d.AllToAllOptions()
_TORCHS_OPTIONS[False].asyncOp = False


class _Work(dist.Work):
    """An exchange that the group's thread finishes. Its rows are then there for every stream."""

    def __init__(self, future: Future[None], output: Tensor) -> None:
        super().__init__()
        self._future, self._output = future, output

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._future.result(timeout.total_seconds() or None)
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self._future.done()

    def result(self) -> list[Tensor]:
        return [self._output]

    def get_future(self) -> Any:
        result: Any = torch.futures.Future()

        def finish(done: Future[None]) -> None:
            error = done.exception()
            result.set_exception(error) if error else result.set_result([self._output])

        self._future.add_done_callback(finish)
        return result


class _TorchsWork(_Work):
    """torch's own call on the bytes, and then the copy into an output that is not dense."""

    def __init__(self, work: dist.Work, transfer: Transfer) -> None:
        dist.Work.__init__(self)
        self._work, self._transfer, self._output = work, transfer, transfer.output
        self._copied = None if transfer.is_in_place else self.get_future()

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._work.wait(timeout)
        if self._copied is not None:
            self._copied.wait()
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed() and (self._copied is None or self._copied.done())

    def get_future(self) -> Any:
        transfer = self._transfer

        @isolated
        def finish(done: Any) -> list[Tensor]:
            done.value()
            transfer.deliver()
            return [transfer.output]

        return vars(self).get("_copied") or self._work.get_future().then(finish)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | Group | None = None,
    async_op: bool = False,
    *,
    topology: Topology | None = None,
    route: str = "auto",
    matrix: Any = None,
) -> dist.Work | None:
    """As `torch.distributed.all_to_all_single`. All ranks give the same `topology` and `route`.

    `topology` says which ranks share a server; by default, those of one host. `route` is "auto", "direct" or
    "fast". `matrix[a][b]` is the rows that rank a sends to rank b, which is checked against the split sizes.
    """
    splits = output_split_sizes, input_split_sizes
    if matrix is None and not is_traced() and are_usual(output, input):
        # The checks and the choice would take longer than a small exchange does.
        try:
            known: Any = dist.group.WORLD if group is None else group
            keywords, size = _ways[known][input.device, topology, route]
            received, sent = _usual_split(output, splits[0], size), _usual_split(input, splits[1], size)
        except (KeyError, TypeError, ValueError):
            pass
        else:
            if keywords is None and not async_op and output.dim() > 1 and input.dim() > 1:
                # A matrix of bytes keeps its rows, and so its split sizes.
                arrivals, leaving = output.view(torch.uint8), input.view(torch.uint8)
                if work := known.alltoall_base(arrivals, leaving, received, sent, _TORCHS_OPTIONS[False]):
                    work.wait()
                return None
            transfer = Transfer(
                output, input, _in_bytes(output, received, size), _in_bytes(input, sent, size)
            )
            if keywords is None:
                return _torchs_call(transfer, splits, known, async_op)
            return _run(_exchanges[known], transfer, keywords, async_op)
    return _check_and_run((output, input), splits, group, async_op, (topology, route, matrix))


def _usual_split(tensor: Tensor, sizes: Any, ranks: int) -> list[int]:
    """As torch takes it, or else a `ValueError`."""
    if sizes is None:
        is_right = tensor.shape[0] % ranks == 0
    else:
        is_right = type(sizes) is list and len(sizes) == ranks and {*map(type, sizes)} == {int}
        is_right = is_right and sum(sizes) == tensor.shape[0] and min(sizes) >= 0
    if not is_right:
        raise ValueError
    return sizes or []


def _in_bytes(tensor: Tensor, sizes: list[int], ranks: int) -> list[int]:
    row_bytes = tensor.nbytes // tensor.shape[0]
    return [each * row_bytes for each in sizes] or [tensor.nbytes // ranks] * ranks


def _run(state: Exchanges, transfer: Transfer, keywords: Keywords, async_op: bool) -> dist.Work | None:
    future = state.run(transfer, keywords, async_op)
    return None if future is None else _Work(future, transfer.output)


@uncompiled
def _check_and_run(tensors: Any, splits: Any, group: Any, async_op: bool, given: Any) -> dist.Work | None:
    (output, input), (topology, route, matrix) = tensors, given
    one_of("route", route, ROUTES)
    splits = as_list(splits[0]), as_list(splits[1])
    if (place := place_in(group)) is None:
        dist.distributed_c10d._warn_not_in_group("all_to_all_single")
        return None
    group, rank, size = place
    transfer = _checked(*check_tensors(output, input), splits[0], splits[1], size)
    known = None if matrix is None else _check_matrix(matrix, _row_bytes(input), rank, transfer)
    topology = check_topology(topology, size)
    ways, way = _ways.setdefault(group, {}), (input.device, topology, route)
    if (state := _exchanges_for(group, input.device, topology, route)) is None:
        if way not in ways:
            _log.decision(rank, "all_to_all_single is torch's own call")
        module = stream_module(input.device)
        if not (module and module.is_current_stream_capturing()):
            ways[way] = None, size
        return isolated(_torchs_call)(transfer, splits, group, async_op)
    check_route(route, topology := topology or state.topology)
    if route == "fast" and not state.can_plan and len(fabrics(topology)) > 1:
        raise RuntimeError(
            "route='fast' needs FAST's planner, which is not built on every rank; use route='auto'"
        )
    if not stream_module(input.device):  # elsewhere a capture changes the choice
        ways[way] = Keywords.of(route, topology, None), size
    return _run(state, transfer, Keywords.of(route, topology, known), async_op)


def place_in(given: Any) -> tuple[Any, int, int] | None:
    """The group, this rank and the size. None on a rank that is not a member."""
    if isinstance(given, Group):
        return given, given.rank, given.size
    if isinstance(given, int) and given == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    group = dist.distributed_c10d._get_default_group() if given is None else given
    if not isinstance(group, dist.ProcessGroup | torch._C._distributed_c10d.Backend):
        raise TypeError(f"group={given!r} must be a torch.distributed process group, a ubep.Group or None")
    return group, group.rank(), group.size()


def _timeout(group: Any, device: torch.device) -> float | None:
    """None for a group whose library is not the one in which ubep makes its communicators."""
    if isinstance(group, Group):
        return SETUP_TIMEOUT
    try:
        backend, _ = group._get_backend(device), group.get_group_store().timeout
    except (AttributeError, RuntimeError):
        return None
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    is_known = backend.name() == dist.get_default_backend_for_device(device)
    return float(backend.options._timeout.total_seconds()) if is_known else None


@isolated
def _exchanges_for(
    group: Any, device: torch.device, topology: Topology | None, route: str
) -> Exchanges | None:
    """None where the call is torch's own."""
    if (timeout := _timeout(group, device)) is None:
        return None
    module = stream_module(device)
    if module and isinstance(group, Group) and module.is_current_stream_capturing():
        raise RuntimeError("a graph cannot capture an all-to-all on a ubep.Group; pass a process group")
    # On streams torch's call needs no wait on the host, so ubep's serves only where FAST may pay.
    may_queue = module and not isinstance(group, Group)
    if may_queue and (route == "direct" or module.is_current_stream_capturing()):
        return None
    if (state := _exchanges.get(group)) is None:
        state = _exchanges[group] = Exchanges(group, device, timeout)
    is_direct = len(fabrics(topology or state.topology)) == 1 or (route == "auto" and not state.can_plan)
    return None if may_queue and is_direct else state


def _torchs_call(transfer: Transfer, splits: tuple[Any, Any], group: Any, async_op: bool) -> dist.Work | None:
    # Libraries have a quicker way for even splits.
    received, sent = (transfer.received, transfer.sent) if any(splits) else ([], [])
    options = _TORCHS_OPTIONS[bool(async_op)]
    work = group.alltoall_base(transfer.arrivals, transfer.leaving, received, sent, options)
    if async_op:
        return _TorchsWork(work, transfer)
    if work is not None:
        work.wait()
    transfer.deliver()
    return None


@isolated
def _checked(output: Tensor, input: Tensor, received: Any, sent: Any, size: int) -> Transfer:
    sent = _split_bytes("input", input, sent, size)
    return Transfer(output, input, _split_bytes("output", output, received, size), sent)


def as_list(sizes: Any) -> list[int] | None:
    return None if sizes is None else [whole_number("a split size", size, least=0) for size in sizes]


def _row_bytes(tensor: Tensor) -> int:
    return tensor.shape[1:].numel() * tensor.element_size()


def _split_bytes(name: str, tensor: Tensor, sizes: list[int] | None, size: int) -> list[int]:
    rows, row_bytes = len(tensor), _row_bytes(tensor)
    if not sizes:
        if rows % size:
            raise ValueError(
                f"{name} has {rows} rows, which do not divide among {size} ranks; pass {name}_split_sizes"
            )
        sizes = [rows // size] * size
    if len(sizes) != size or sum(sizes) != rows:
        raise ValueError(
            f"{name}_split_sizes={sizes} must have {size} entries that add up to {name}'s {rows} rows"
        )
    return [each * row_bytes for each in sizes]


def _check_matrix(matrix: Any, row_bytes: int, rank: int, transfer: Transfer) -> Ints:
    rows, size = traffic_matrix(matrix), len(transfer.sent)
    sizes = rows * row_bytes
    if (
        len(rows) != size
        or (rows < 0).any()
        or (sizes[rank].tolist(), sizes[:, rank].tolist()) != (transfer.sent, transfer.received)
    ):
        raise ValueError(
            f"matrix must be [{size}, {size}] and not negative, with rank {rank}'s "
            f"input_split_sizes as row {rank} and its output_split_sizes as column {rank}; "
            "correct it, or leave it out"
        )
    return sizes
