"""One buffer in a native library: its set-up, its launches and its teardown."""

import threading
import weakref
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from ubep._bootstrap.processes import Processes
from ubep._errors import CommError
from ubep._group import Group
from ubep._torch_state import neutral
from ubep.backends._abi import constants, ffi
from ubep.backends._call import Call
from ubep.backends._engine import Engine, engines
from ubep.backends._faults import Fault, explain, warn_of_wait
from ubep.backends._registry import Backend
from ubep.backends._runtimes import selected
from ubep.backends.native._lending import Lender
from ubep.backends.native._library import Device, check, load
from ubep.backends.native._packing import copying, native_plan, pack_call
from ubep.scheduler._fast import Ints
from ubep.scheduler._plan import Plan
from ubep.scheduler._split import Split

# What a signal handler raised inside a thread's launch.
_interruptions: dict[int, BaseException] = {}


def _keep_exception(_: type[BaseException], error: BaseException, __: TracebackType | None) -> None:
    _interruptions[threading.get_ident()] = error


@ffi.callback("ubep_interrupt", error=1, onerror=_keep_exception)  # type: ignore[untyped-decorator]
def _run_signal_handlers() -> int:
    """Entering any Python function runs the pending handlers; if one raises, the call is abandoned.

    Only a call that has waited a while gets here.
    """
    return any(engine.should_give_up() for engine in list(engines) if isinstance(engine, NativeEngine))


class LongWaits:
    """Warns of each call whose kernel has said that it waits long."""

    def __init__(self, library: Any, buffer: Any, ranks: int, processes: Processes) -> None:
        self._library, self._buffer = library, buffer
        self._ranks, self._processes, self._told = ranks, processes, 0

    def look(self) -> bool:
        """As the watchdog takes it: never finished."""
        wait = self._library.ubep_find_long_wait(self._buffer)
        # A fault takes the place of that record.
        if (
            wait != ffi.NULL
            and wait.call > self._told
            and self._library.ubep_find_fault(self._buffer) == ffi.NULL
        ):
            self._told = wait.call
            warn_of_wait(Fault.read(wait, self._ranks), self._processes)
        return False


class NativeEngine(Engine):
    """Each call is one launch, which returns when it is done."""

    can_be_captured = splits_calls = True
    _lender: Lender | None = None

    def __init__(
        self, group: Group, backend: Backend, device: torch.device, devices: list[Device], plan: Plan
    ) -> None:
        self._library = library = load(backend)
        super().__init__(backend, device, plan, library.ubep_handle_words)
        self._processes = group.processes
        self._launch = ffi.cast("int (*)(ubep_buffer*, const char*, uint64_t)", library.ubep_launch)
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self.protocol, self.window_bytes = plan.protocol, library.ubep_window_bytes(native_plan(plan))
        self.workers, self.roles = plan.num_workers, Split.of(plan.roles, plan.num_workers)
        try:
            ipc_handles = group.on_every_rank(lambda: self._create(devices), plan.timeout)
            # Its exchange is also the barrier after which peers may write.
            group.on_every_rank(lambda: self._connect(ipc_handles), plan.timeout)
        except BaseException:
            self.close()
            raise
        engines.add(self)

    def summary(self) -> str:
        return f"{super().summary()}, {self.workers} workers as {self.roles}"

    def _check_memory(self, devices: list[Device]) -> None:
        own = devices[self.plan.rank]
        sharing = sum((each.location, each.die) == (own.location, own.die) for each in devices)
        staged = self._library.ubep_staging_bytes(native_plan(self.plan)) if own.workers_per_sm else 0
        if sharing * (self.window_bytes + staged) > own.free_bytes:
            beside = f", each with {staged >> 20} MiB of staged rows," if staged else ""
            raise RuntimeError(
                f"{sharing} windows of {self.window_bytes >> 20} MiB{beside} exceed the "
                f"{own.free_bytes >> 20} MiB that are free; lower max_tokens or free some memory"
            )

    def _create(self, devices: list[Device]) -> bytes:
        self._check_memory(devices)
        made, ipc_handle = ffi.new("ubep_buffer**"), ffi.new("ubep_ipc_handle*")
        with selected(self.backend.runtime, self.device) as index:
            status = self._library.ubep_create(
                native_plan(self.plan), devices, index, _run_signal_handlers, made, ipc_handle
            )
        check(self._library, status)
        self._buffer = made[0]
        self._long_waits = LongWaits(self._library, self._buffer, self.plan.num_ranks, self._processes)
        self._own(self._buffer)
        return bytes(ffi.buffer(ipc_handle))

    def _own(self, buffer: Any) -> None:
        """The peers' mappings keep a window in host memory alive, so a rank frees its buffer alone."""
        self._finalizer = weakref.finalize(self, self._library.ubep_destroy, buffer)
        self._finalizer.atexit = False  # close_idle knows which are safe to destroy

    def _connect(self, ipc_handles: list[bytes]) -> None:
        arrays = [ffi.new("int32_t[]", table) for table in (self.plan.first_expert, self.plan.rank_of_key)]
        packed = ffi.from_buffer("ubep_ipc_handle[]", b"".join(ipc_handles))
        check(
            self._library, self._library.ubep_connect(self._buffer, ffi.new("ubep_tables*", arrays), packed)
        )

    def _run(self, call: Call) -> None:
        if self._lender is not None:
            self._lender.before_launch(call)
        status = self._launch(self._buffer, pack_call(call), 0)
        if status != 0 or _interruptions:
            self._raise_any_fault()
            check(self._library, status)

    def _place(self, table: Ints) -> None:
        with neutral():
            self._copy(constants.UBEP_PLACE, torch.from_numpy(table).to(self.device, torch.int32))

    def _read_stats(self) -> tuple[Ints, Ints]:
        plan = self.plan
        slots = plan.shapes.most_local_experts(plan.num_ranks)
        with neutral():
            self._copy(
                constants.UBEP_REPORT, stats := self.outputs.empty[torch.int64](slots + plan.num_ranks)
            )
            counted = stats.cpu().numpy()
        counted[slots + plan.rank] = 0  # the leader also waits for its own rank's workers
        return counted[: plan.num_local_experts], counted[slots:]

    def _copy(self, operation: int, tensor: Tensor) -> None:
        self._synchronize()  # which a capture refuses
        status = self._launch(self._buffer, pack_call(copying(operation, tensor)), 0)
        self._synchronize()
        check(self._library, status)

    def read_word(self, words: Tensor, index: int) -> int | None:
        return int(ffi.cast("int32_t*", words.data_ptr())[index])

    def _lend(self, shape: tuple[int, ...]) -> Tensor | None:
        if self._lender is None and self.plan.lent_rows:
            self._lender = Lender(self._library, self._buffer, self.plan.shapes.dtype)
        return None if self._lender is None else self._lender.take(shape)

    def should_give_up(self) -> bool:
        """Only the thread that is in a call can take the lock, and be sure that the buffer stays."""
        if not (self.in_call and self._lock.acquire(False)):
            return False
        try:
            if self.in_call:
                self._long_waits.look()
            return self.in_call and self.closing.is_set()
        finally:
            self._lock.release()

    def find_fault(self) -> Fault | None:
        fault = (
            ffi.NULL
            if self._is_abandoned or isinstance(self._refusal, ValueError)
            else self._library.ubep_find_fault(self._buffer)
        )
        return None if fault == ffi.NULL else Fault.read(fault, self.plan.num_ranks)

    def _explain(self, fault: Any) -> CommError:
        return explain(Fault.read(fault, self.plan.num_ranks), self.plan, self._processes)

    def _raise_any_fault(self) -> None:
        fault = self._library.ubep_find_fault(self._buffer)
        if fault != ffi.NULL:
            self._failed(self._explain(fault))
        if (interruption := _interruptions.pop(threading.get_ident(), None)) is not None:
            raise interruption
        if fault != ffi.NULL:
            self._refuse()

    def _synchronize(self) -> None:
        self._raise_any_fault()

    def _close(self) -> None:
        super()._close()
        self._lender = None
        if self._finalizer is not None and not self.in_call:
            self._finalizer()

    def disown(self) -> None:
        super().disown()
        self._lender = None
        # Its mappings would keep the windows' memory taken after the parent had closed them, or died.
        if self._finalizer is not None and self._finalizer.detach():
            self._library.ubep_disconnect(self._buffer)
