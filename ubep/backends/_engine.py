"""What `Buffer` asks of an engine, and the life that all engines share."""

import abc
import atexit
import contextlib
import copy
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd import profiler

from ubep._errors import CommError, is_loss, reworded
from ubep.backends._call import COMBINE, FINISH, START, UNSET, Call
from ubep.backends._faults import Fault
from ubep.backends._outputs import Outputs
from ubep.backends._registry import Backend
from ubep.scheduler._fast import Ints
from ubep.scheduler._placement import choices
from ubep.scheduler._plan import Plan
from ubep.scheduler._split import Split
from ubep.scheduler._topology import Topology

CLOSED = "this buffer is closed; make a new one"
_FORKED = "this buffer belongs to the process that forked this one; make a new one"
_BUSY = "this buffer is in another call; give each thread its own buffer, with its own name="
_STARTED = "this buffer has a started call; finish() that first, or give each micro-batch its own buffer"


def _usual_remedy(error: CommError) -> str:
    return "make a new one on every rank" + ", or pass the error's ranks to exclude()" * is_loss(error)


class Engine(abc.ABC):
    """Runs calls whose arguments `Buffer` has checked, one at a time. Making one is collective."""

    protocol: str
    window_bytes: int
    workers: int | None = None  # of the kernels, if there are any
    roles: Split | None = None
    can_be_captured: bool  # by a graph, since no call reads a value on the host
    splits_calls: bool  # otherwise the start of a call does all of it
    topology: Topology | None = None  # if it spans several fabrics

    def __init__(
        self, backend: Backend, device: torch.device, plan: Plan, handle_words: Callable[[int, int, int], int]
    ) -> None:
        """`handle_words` gives the size of a handle, from its call's offsets, slots and capacity."""
        self.backend, self.device, self.plan = backend, device, plan
        self.outputs = Outputs(plan, device, handle_words)
        # Re-entrant, because signal handlers run inside a call that waits, and may close the buffer.
        self._lock = threading.RLock()
        self.in_call = False
        self.closing = threading.Event()  # by another thread, for which a long wait gives up
        self.remedy: Callable[[CommError], str] = _usual_remedy
        self.judge: Callable[[CommError], CommError] = lambda error: error  # has the last word on a failure
        self._is_abandoned = False
        self._refusal: Exception | None = None
        self._started: tuple[Call, weakref.ref[object]] | None = None

    def summary(self) -> str:
        plan, shapes = self.plan, self.plan.shapes
        return (
            f"rank {plan.rank} of {plan.num_ranks} made a buffer on {self.device} for {shapes.num_experts} "
            f"experts, hidden={shapes.hidden}, top_k={shapes.top_k}, max_tokens={shapes.max_tokens}: "
            f"back end {self.backend.name}, protocol {self.protocol}, timeout {plan.timeout:g} s, "
            f"a window of {self.window_bytes / 2**20:.1f} MiB"
        )

    def run(self, call: Call) -> None:
        if self.in_call or not self._lock.acquire(False):
            raise RuntimeError(_BUSY)
        try:
            if self._refusal is not None:
                self._refuse()
            if self._started is not None:
                self._finish_dropped_call(*self._started)
            self.outputs.allocate(call)
            self.in_call = True
            self._run_profiled(call) if profiler._is_profiler_enabled else self._run(call)
        except RuntimeError as error:
            self._on_error(error)
            raise
        finally:
            self.in_call = False
            self._lock.release()

    def start(self, call: Call, holder: object) -> None:
        """Once nothing refers to `holder`, the call counts as dropped, and the next call finishes it."""
        if self.splits_calls and self.plan.num_ranks > 1:
            call.options = dataclasses.replace(call.options, part=START)
        # Those of the slots are the one input that a finish reads.
        keeps_weights = call.options.part == START and call.operation == COMBINE and not call.options.presum
        if keeps_weights and call.weights is not None:
            call.weights = call.weights.clone()
        with self._alone():
            self.run(call)
            call.x = call.expert_ids = call.mask = UNSET
            if call.options.part == START:
                call.options.x_scales, call.weights = None, call.weights if keeps_weights else None
            self._started = call, weakref.ref(holder)

    def finish(self, call: Call) -> None:
        with self._alone():
            self._started = None
            if call.options.part == START:
                call.options.part = FINISH
                self.run(call)

    def expert_output(self, shape: tuple[int, ...]) -> Tensor:
        with self._alone():
            lent = self._lend(shape)
            return self.outputs.rows(shape, self.plan.shapes.dtype) if lent is None else lent

    def check_can_place(self) -> None:
        with self._alone():
            if self._started is not None:
                self._finish_dropped_call(*self._started)
            self._synchronize()

    def place(self, held: Ints) -> None:
        """From the next call on, ids name the experts that the slots hold."""
        plan = self.plan
        with self._alone():
            self._place(choices(held, plan.num_ids, plan.rank, plan.rank_of_expert, self.topology))

    def read_stats(self) -> tuple[Ints, Ints]:
        """Since set-up, the rows for each local expert and the microseconds waited for each rank."""
        with self._alone():
            return self._read_stats()

    @property
    def has_failed(self) -> bool:
        return isinstance(self._refusal, CommError) or (
            self._refusal is None and self.find_fault() is not None
        )

    def check_open(self) -> None:
        if self.in_call:
            raise RuntimeError(_BUSY)
        if not isinstance(self._refusal, CommError | None):
            self._refuse()

    def fail(self, error: CommError) -> Exception:
        """For what its owner has found."""
        return self._failed(error)

    def abandon(self, refusal: CommError | None = None) -> None:
        """Close it with no peer's help. Calls then raise the `refusal`, or else its failure."""
        refusal = refusal or (self._refusal if isinstance(self._refusal, CommError) else None)
        self._is_abandoned = True
        self.close()
        self._refusal = refusal or CommError(
            "exclude() has ended this call, or did not finish", phase="exclude"
        )

    def synchronize(self) -> None:
        with self._lock:
            if self._refusal is not None:
                self._refuse()
            self._synchronize()

    def close(self) -> None:
        if not self._lock.acquire(False):
            self.closing.set()
            self._lock.acquire()
            self.closing.clear()
        try:
            self._close()
        finally:
            self._lock.release()

    def disown(self) -> None:
        """A forked child shares its parent's windows but not its threads, so it must not call or destroy."""
        self._lock, self.in_call, self.closing = threading.RLock(), False, threading.Event()
        self._refusal = RuntimeError(_FORKED)

    @abc.abstractmethod
    def read_word(self, words: Tensor, index: int) -> int | None:
        """Of a handle. None where the host would have to wait for the device to know."""

    @abc.abstractmethod
    def find_fault(self) -> Fault | None:
        """For an engine that this one serves. Any thread may ask, and it waits for nothing."""

    def give_up_on(self, alarm: threading.Event) -> None:
        """Long waits on the host end once it is set."""
        self.closing = alarm

    def interrupt(self) -> None:  # noqa: B027
        """The same for waits on a device. Any thread may call it."""

    def on_failure(self, report: Callable[[str], None]) -> None:  # noqa: B027
        """Report a failure that no call may ever raise, as under graph replay, where no Python runs."""

    @abc.abstractmethod
    def _run(self, call: Call) -> None:
        """Run or queue a call that has its outputs. A failure goes through `_failed`."""

    @abc.abstractmethod
    def _place(self, table: Ints) -> None: ...

    @abc.abstractmethod
    def _read_stats(self) -> tuple[Ints, Ints]: ...

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """As `run` does without the cost of a generator."""
        if self.in_call or not self._lock.acquire(False):
            raise RuntimeError(_BUSY)
        try:
            if self._refusal is not None:
                self._refuse()
            yield
        finally:
            self._lock.release()

    def _run_profiled(self, call: Call) -> None:
        name = (
            "combine" if call.operation == COMBINE else "redispatch" if call.options.replays else "dispatch"
        )
        part = {START: "start_", FINISH: "finish_"}.get(call.options.part, "")
        with torch._C._profiler._RecordFunctionFast(f"ubep.{part}{name}"):
            self._run(call)

    def _finish_dropped_call(self, call: Call, holder: weakref.ref[object]) -> None:
        """The peers count it, so this rank must too. The caller may have found another use for its `out=`."""
        if holder() is not None:
            raise ValueError(_STARTED)
        if call.options.part == START:
            call.out = call.options.out_weights = call.options.out_ids = UNSET
        self.finish(call)

    def _lend(self, shape: tuple[int, ...]) -> Tensor | None:
        """A tensor whose rows peers can read in place, if there is one."""
        return None

    def _on_error(self, error: RuntimeError) -> None:  # noqa: B027
        """May raise a better error than the one that has ended a call."""

    @abc.abstractmethod
    def _synchronize(self) -> None: ...

    def _close(self) -> None:
        self._refusal, self._started = ValueError(CLOSED), None
        self.outputs.release()

    def _refuse(self) -> NoReturn:
        raise self._refused()

    def _refused(self) -> Exception:
        assert self._refusal is not None
        return copy.copy(self._refusal)

    def _failed(self, error: CommError) -> Exception:
        """Refuse every call from now on."""
        self._refusal = self._with_remedy(self.judge(error))
        return self._refused()

    def _with_remedy(self, error: CommError) -> Exception:
        if error.phase == "exclude":
            return error
        return reworded(error, f"{error}. This buffer stays failed; {self.remedy(error)}")


# An engine joins these once its set-up is over.
engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _disown_all() -> None:
    for engine in engines:
        engine.disown()


@atexit.register
def close_idle() -> None:
    """A rank that exits under MPI lingers in MPI_Finalize, so only closing shows that it has left."""
    for engine in engines:
        if not engine.in_call:
            engine.close()


os.register_at_fork(after_in_child=_disown_all)
