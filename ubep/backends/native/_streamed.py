"""A buffer on an accelerator: its calls are queued on the current stream, and closing it is collective."""

import atexit
import contextlib
import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ubep._errors import CommError
from ubep._group import Group
from ubep.backends import _watchdog
from ubep.backends._abi import constants, ffi
from ubep.backends._call import COMBINE, FINISH, NO_OPTIONS, Call
from ubep.backends._engine import engines
from ubep.backends._registry import Backend
from ubep.backends._runtimes import after_lost_peer, lost_peers, refuse_in_capture, runtime, stream_attribute
from ubep.backends.native import _teardown
from ubep.backends.native._engine import NativeEngine
from ubep.backends.native._library import Device, load
from ubep.scheduler._plan import Plan


class StreamedEngine(NativeEngine):
    def __init__(
        self, group: Group, backend: Backend, device: torch.device, devices: list[Device], plan: Plan
    ) -> None:
        assert backend.runtime is not None
        self._runtime = runtime(backend.runtime)
        self._longest_wait = devices[plan.rank].longest_wait_ns / 1e9
        self._teardown = _teardown.Teardown(group, load(backend), device, plan.timeout)
        self._waits, self._has_external_stream = self._teardown.waits, False
        weakref.finalize(self, self._teardown.drop).atexit = False
        _close_at_exit()
        super().__init__(group, backend, device, devices, plan)
        lost_peers.pop(device, None)
        self._launch = _launch_on_current_stream(
            self._launch,
            self._teardown,
            self._runtime.current_stream,
            device,
            stream_attribute(backend.runtime),
        )

    def _create(self, devices: list[Device]) -> bytes:
        with after_lost_peer(self.device):
            return super()._create(devices)

    def _connect(self, ipc_handles: list[bytes]) -> None:
        with after_lost_peer(self.device):
            super()._connect(ipc_handles)

    def _own(self, buffer: Any) -> None:
        self._teardown.own(buffer)
        _watchdog.add(self._teardown, self._long_waits.look)

    def _run(self, call: Call) -> None:
        super()._run(call)
        options = call.options
        if (
            options.part == FINISH
        ):  # its tensors are from the stream of its start, and it may have been dropped
            for tensor in (
                call.handle,
                call.weights,
                call.out,
                call.counts,
                call.scales,
                options.out_weights,
                options.out_ids,
            ):
                if tensor is not None:
                    self._protect(tensor)
        # The handle may be from a dispatch on another stream, and only `wrap_handle`'s caller can reach it.
        elif (call.operation == COMBINE or options is not NO_OPTIONS) and call.layout.num_offsets:
            self._protect(call.handle)

    def _protect(self, tensor: Tensor) -> None:
        """From being given out again before the last launch has finished."""
        if self._has_external_stream and not self._runtime.is_current_stream_capturing():
            return self._waits.hold(tensor)
        try:
            tensor.record_stream(self._teardown.stream)
        except RuntimeError:  # torch_npu tracks only its own streams, and does not say which those are
            self._has_external_stream = True
            self._waits.hold(tensor)
        return None

    def _on_error(self, error: RuntimeError) -> None:
        if self._refusal is None and not isinstance(error, torch.OutOfMemoryError):
            explained = error if isinstance(error, CommError) else self._waits.explain(str(error))
            raise self._failed(self._after_any_fault(explained)) from error

    def _after_any_fault(self, error: CommError) -> CommError:
        if (fault := self._library.ubep_find_fault(self._buffer)) == ffi.NULL:
            return error
        first = self._explain(fault)
        ranks = {*first.ranks, *error.ranks}
        return CommError(f"{first}. Then {error}", ranks=ranks, call=first.call, phase=first.phase)

    def on_failure(self, report: Callable[[str], None]) -> None:
        def look() -> bool:
            fault = self._library.ubep_find_fault(self._buffer)
            # Not sooner, since a question to the runtime might spoil a capture on another thread.
            if fault == ffi.NULL and self._processes.gone():
                with contextlib.suppress(CommError):
                    self._waits.is_over()
            error = self._waits.device_error if fault == ffi.NULL else self._explain(fault)
            if error is not None:
                report(str(self._with_remedy(error)))
            return error is not None

        _watchdog.add(self._teardown, look)

    def interrupt(self) -> None:
        if self._teardown.pending:
            self._library.ubep_set_abort_flag(self._buffer, constants.UBEP_INTERRUPTED, self.plan.rank)

    def read_word(self, words: Tensor, index: int) -> None:
        return None

    def _explain(self, fault: Any) -> CommError:
        error = super()._explain(fault)
        if fault.kind == constants.UBEP_TIMEOUT and 0 < self._longest_wait < self.plan.timeout:
            error.args = (
                f"{error}. The device's limit on a kernel's run time cuts timeout={self.plan.timeout:g} "
                f"to {self._longest_wait:g} s, so raise that first, with torch.npu.set_op_timeout_ms",
            )
        return error

    def _synchronize(self) -> None:
        refuse_in_capture(self._runtime, "synchronize()")
        self._waits.closing = self.closing
        try:
            self._teardown.synchronize()
        except CommError as error:
            raise self._failed(self._after_any_fault(error)) from None
        self._raise_any_fault()

    def _close(self) -> None:
        if self.in_call or not self._teardown.pending:
            return super()._close()
        refuse_in_capture(self._runtime, "close()")
        buffer = self._waits.buffer
        has_fault = buffer is not None and self._library.ubep_find_fault(buffer) != ffi.NULL
        failed = has_fault or isinstance(self._refusal, CommError)
        super()._close()
        if self._is_abandoned:
            self._teardown.abandon()
        elif problem := self._teardown.run(in_trouble=failed or sys.exc_info()[0] is not None):
            warnings.warn(
                f"rank {self.plan.rank} keeps a window of {self.window_bytes >> 20} MiB until it exits, "
                f"since a kernel may still write it ({problem}); close a buffer on all ranks together",
                stacklevel=4,
            )
        return None


@functools.cache
def _close_at_exit() -> None:
    """Registered after the device's runtime has loaded, and so run before that shuts down."""

    @atexit.register
    def close_all() -> None:
        for engine in engines:
            if isinstance(engine, StreamedEngine):
                with engine._lock:
                    NativeEngine._close(engine)  # refuses further calls
        _teardown.free_all()
        _watchdog.forget_all()


def _launch_on_current_stream(
    launch: Any, teardown: _teardown.Teardown, current_stream: Any, device: torch.device, handle: str
) -> Any:
    """The result must not keep its engine alive."""

    def on_stream(buffer: Any, call: bytes, _: int) -> Any:
        teardown.stream = stream = current_stream(device)
        # torch_npu submits operators from a thread, and reading the handle waits until it has submitted all.
        # So the handle is never kept, and no operator comes between this and the launch.
        return launch(buffer, call, getattr(stream, handle))

    return on_stream
