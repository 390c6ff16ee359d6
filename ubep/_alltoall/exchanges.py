"""What a group keeps from one `all_to_all_single` to the next, and the course of one."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import socket
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist

from ubep._alltoall import Exchanger
from ubep._alltoall.communicator import stream_module
from ubep._alltoall.mailbox import Bytes, most_enclosed
from ubep._alltoall.peers import ROLL_CALL, Cause, Peers, StalledError, is_stall
from ubep._alltoall.tensors import Transfer
from ubep._bootstrap import waiting
from ubep._bootstrap.processes import Processes, name_ranks
from ubep._errors import CommError
from ubep._group import Group, init
from ubep._log import logger
from ubep._torch_state import isolated
from ubep.scheduler import _fast
from ubep.scheduler._fast import Ints
from ubep.scheduler._route import ROUTES
from ubep.scheduler._topology import Topology, by_host, fabrics

# A header's words: the keywords', whether the body has the rows, and the bytes to and from each rank.
_ENCLOSES, _SIZES = 3, 4
# Between servers, rows that came in vain would hold up those of a schedule.
_MOST_ENCLOSED_ON_THE_NETWORK = 4 << 10
_PHASES = ("headers", "rows")
_REMEDY = "This group's all-to-all stays failed; make a new group on every rank"


class Keywords(NamedTuple):
    """What all ranks must agree on."""

    route: str
    topology: Topology
    words: list[int]  # that stand for these two in a header, and for the matrix if one is given
    is_one_server: bool

    @classmethod
    def of(cls, route: str, topology: Topology, matrix: Ints | None) -> Keywords:
        # Tuples of numbers hash alike in all processes.
        place = hash((topology._locations, topology._network_gbps or 0))
        return cls(
            route, topology, [ROUTES.index(route), place, _digest(matrix)], len(fabrics(topology)) == 1
        )


def _digest(matrix: Ints | None) -> int:
    return -1 if matrix is None else zlib.crc32(matrix.tobytes())


def _warn(wait: Cause, processes: Processes) -> None:
    text = "%s has waited %.0f s in all_to_all_single %d, phase %s, for %s"
    waiter, awaited = processes.name([wait.finder]), processes.name(wait.ranks)
    logger().warning(text, waiter, wait.waited, wait.call, _PHASES[wait.phase], awaited)


def _all_came(process_group: Any) -> bool:
    """Until ubep has connections of its own, only the program's show that a rank has died."""
    arrivals, rows = torch.zeros(2, process_group.size(), dtype=torch.uint8, device="cpu")
    try:
        waiting.wait(waiting.start(lambda: process_group.alltoall_base(arrivals, rows, [], []).wait()))
    except RuntimeError:
        return False
    return True


class Exchanges:
    """Making one is collective. It does not keep the caller's group alive."""

    def __init__(self, given: Group | dist.ProcessGroup, device: torch.device, timeout: float) -> None:
        self._group = cast(Group, weakref.proxy(given)) if isinstance(given, Group) else init(given)
        has_failed = not (isinstance(given, Group) or stream_module(device) or _all_came(given))
        own = socket.gethostname(), _fast.is_built()
        hosts, built = zip(*self._group.share(own, 2 * ROLL_CALL if has_failed else timeout), strict=True)
        self.topology, self.can_plan, self._timeout = by_host(list(hosts)), all(built), timeout
        self._rank = self._group.rank
        self._exchangers: dict[torch.device, Exchanger] = {}
        self._streams: dict[torch.device, Any] = {}
        self._thread = ThreadPoolExecutor(1, "ubep-all-to-all")
        self._last: Future[None] | None = None  # the last exchange of host memory in the background
        self._refusal: CommError | None = None
        self._failing = threading.Lock()

    @functools.cached_property
    def _peers(self) -> Peers:
        size = self._group.size
        peers = Peers(self._group, self._timeout, _warn, (_SIZES + 2 * size, most_enclosed(size)))
        weakref.finalize(self, peers.leave).atexit = False
        return peers

    def run(self, transfer: Transfer, keywords: Keywords, in_background: bool) -> Future[None] | None:
        """In the order of the calls, which is the same on every rank."""
        device = transfer.output.device
        if device not in self._streams:
            self._connect(device)
        is_queued = self._streams[device] is not None
        if self._last is not None and (is_queued or not in_background):
            self._last.exception()
        if self._refusal is not None:
            raise copy.copy(self._refusal)
        if is_queued:
            job = self._queue(transfer, keywords)
        else:
            job = functools.partial(self._exchange_on_host, transfer, keywords)
        if not in_background:
            job()
            return None
        future = self._thread.submit(job)
        self._last = None if is_queued else future
        return future

    @isolated
    def _connect(self, device: torch.device) -> None:
        if self._last is not None:
            self._last.exception()
        if self._refusal is not None:
            raise copy.copy(self._refusal)
        mover, module = self._peers.connect(self._group, device), stream_module(device)
        self._exchangers[device] = Exchanger(mover, self._rank, "all_to_all_single")
        self._streams[device] = module and module.Stream(device)

    def _exchange_on_host(self, transfer: Transfer, keywords: Keywords) -> None:
        most = most_enclosed(len(transfer.sent))
        most = most if keywords.is_one_server else min(most, _MOST_ENCLOSED_ON_THE_NETWORK)
        bodies = []
        if max(transfer.sent) <= most and (keywords.is_one_server or keywords.route != "fast"):
            flat, ends = transfer.leaving.numpy(), list(itertools.accumulate(transfer.sent))
            bodies = [(flat[end - size : end],) for end, size in zip(ends, transfer.sent, strict=True)]
        told, received = self._meet(transfer, keywords, bodies)
        if not told[:, _ENCLOSES].all():
            with self._in_phase("rows"):
                return self._move(transfer, keywords, told)
        received[self._rank] = bodies[self._rank][0]
        parts = [body[:size] for body, size in zip(received, transfer.received, strict=True)]
        np.concatenate(parts, out=transfer.arrivals.numpy())
        self._exchangers[transfer.output.device].report("direct")
        return None if transfer.is_in_place else isolated(transfer.deliver)()

    @isolated
    def _queue(self, transfer: Transfer, keywords: Keywords) -> Callable[[], None]:
        """Queue the steps, and return what waits for them.

        The caller's thread queues them, so that they keep their order among the program's collectives. They
        go on a stream of their own and the host waits, so that no stream of the program's waits for a lost
        peer, or goes on to read rows that never came.
        """
        device, (told, _) = transfer.output.device, self._meet(transfer, keywords, [])
        module, stream, peers = stream_module(device), self._streams[device], self._peers
        with self._in_phase("rows"):
            stream.wait_stream(module.current_stream(device))
            for tensor in (transfer.output, transfer.arrivals, transfer.leaving):
                tensor.record_stream(stream)
            with module.stream(stream):
                self._move(transfer, keywords, told)
            done = stream.record_event()

        def finish() -> None:
            with self._in_phase("rows"), module.device(device):
                waiting.poll(done.query, peers.watch)
                if peers.own is not None:  # aborted work counts as done
                    raise StalledError

        return finish

    @isolated
    def _move(self, transfer: Transfer, keywords: Keywords, told: Ints) -> None:
        sizes = told[:, _SIZES : _SIZES + len(told)]
        # The largest unit that divides every split serves as a row, whatever the shapes on each rank.
        unit = int(np.gcd.reduce(sizes, axis=None, initial=512))
        arrivals, leaving = transfer.arrivals.view(-1, unit), transfer.leaving.view(-1, unit)
        route = keywords.route if self.can_plan and not keywords.is_one_server else "direct"
        self._exchangers[arrivals.device].exchange(
            arrivals, leaving, sizes // unit, (keywords.topology, route)
        )
        transfer.deliver()

    def _meet(self, transfer: Transfer, keywords: Keywords, bodies: Any) -> tuple[Ints, list[Bytes]]:
        """The headers and bodies. Ranks that disagree all raise, and stay in step."""
        peers, size = self._peers, len(transfer.sent)
        peers.call += 1
        with self._in_phase("headers"):
            told, received = peers.swap(
                [*keywords.words, bool(bodies), *transfer.sent, *transfer.received], bodies
            )
        sizes, expected = told[:, _SIZES:-size], told[:, -size:]
        is_usual = told[:, :_ENCLOSES].tobytes() == np.array(keywords.words).tobytes() * size
        if not (is_usual and keywords.words[-1] < 0 and sizes.tobytes() == expected.T.tobytes()):
            self._compare(told, sizes, expected)
        return told, received

    def _compare(self, told: Ints, sizes: Ints, expected: Ints) -> None:
        def refuse(text: str, *ranks: int) -> CommError:
            return CommError(text, ranks=set(ranks), call=self._peers.call, phase="headers")

        for name, words in (("route", told[:, 0]), ("topology", told[:, 1])):
            if odd := np.flatnonzero(words != words[0]).tolist():
                raise refuse(f"{name}= on {name_ranks(odd)} is not rank 0's; pass the same on all", 0, *odd)
        if (differ := sizes != expected.T).any():
            a, b = np.argwhere(differ)[0]
            text = (
                f"rank {a} sends rank {b} {sizes[a, b]} bytes, but that one expects {expected[b, a]}; "
                "make each rank's output_split_sizes match the others' input_split_sizes"
            )
            raise refuse(text, a, b)
        if (given := told[:, 2] >= 0).any() and (
            odd := np.flatnonzero(given & (told[:, 2] != _digest(sizes))).tolist()
        ):
            text = f"matrix= on {name_ranks(odd)} is not what the ranks send; correct it, or leave it out"
            raise refuse(text, *odd)

    @contextlib.contextmanager
    def _in_phase(self, phase: str) -> Iterator[None]:
        """Whatever stops this rank here, the others are out of step with it."""
        peers = self._peers
        peers.phase = _PHASES.index(phase)
        try:
            yield
        except BaseException as error:
            with self._failing:
                if self._refusal is None:
                    cause = peers.give_up(error, in_wait=is_stall(error))
                    cause = peers.find_cause(error) if is_stall(error) else cause
                    phase = _PHASES[cause.phase]
                    where = f"all_to_all_single {cause.call}, phase {phase}"
                    self._refusal = cause.error(where, phase, peers.processes, _REMEDY)
            if is_stall(error):
                raise copy.copy(self._refusal) from error
            raise
