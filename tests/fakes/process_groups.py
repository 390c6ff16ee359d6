"""torch's ProcessGroupNCCL and torch_npu's ProcessGroupHCCL on the fake streams. Gloo moves their rows."""

import contextlib
import copy
import math
import threading
import time
import types
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from fakes.streams import Device

from ubep.backends.native._engine import NativeEngine
from ubep.backends.native._packing import pack_call


class Work:
    def __init__(self, device, end, output):
        self._device, self._end, self._output, self.queued_at = device, end, output, time.monotonic()

    def is_completed(self):
        return self._end.query()

    def wait(self, timeout=None):
        """The host goes on."""
        self._device.current.wait_event(self._end, [self._output])
        return True


class _ProcessGroup:
    """It connects at its first call. Work that lacks a peer stays on the device, and gives no error."""

    def __init__(self, device, store, rank, size, options):
        self._device, self._place, self.options = device, (store, rank, size), options
        self._stream, self._gloo, self._kernels_end = device.Stream(), None, threading.Event()
        self.watched, self.state = [], "open"
        device.process_groups.append(self)

    def alltoall_base(self, output, input, received, sent, options):
        assert self.state == "open"
        self._gloo = gloo = self._gloo or dist.ProcessGroupGloo(*self._place, timedelta(hours=1))

        def kernel():
            work = gloo.alltoall_base(output, input, received, sent, dist.AllToAllOptions())
            while not work.is_completed():
                if self._kernels_end.wait(0.001):
                    return
            try:
                work.wait()
            except RuntimeError:
                self._kernels_end.wait()

        if self._device.graph is not None:
            self._device.graph.append(kernel)
        self._stream.wait_stream(self._device.current)
        self._stream.put(kernel)
        self.watched.append(Work(self._device, self._stream.record_event(), output))
        return self.watched[-1]

    def watchdog_kills(self, after=math.inf):
        """Whether it ends the process if nothing changes for that many seconds. No call's timeout counts."""
        limit = time.monotonic() + after - self.options._timeout.total_seconds()
        return any(work.queued_at < limit and not work.is_completed() for work in self.watched)

    def shutdown(self):
        self._stream.synchronize()
        self.state = "shut down"


class Nccl(_ProcessGroup):
    class Options:
        _timeout, global_ranks_in_group, group_name = timedelta(minutes=10), (), ""

    def abort(self):
        self._kernels_end.set()
        self._stream.synchronize()
        self.state = "aborted"


class Hccl(_ProcessGroup):
    def __init__(self, device, given):
        options = types.SimpleNamespace(
            _timeout=given.timeout, global_ranks_in_group=given.global_ranks_in_group
        )
        super().__init__(device, given.store, given.group_rank, given.group_size, options)
        if not given.global_ranks_in_group:
            device.world = self  # from which the program's later groups are derived

    def abort(self):
        """ProcessGroupHCCL's own takes a reason, and so does not override Backend's, which is empty."""

    def abort_hccl_comm(self, reason):
        """HcclCommDestroy, which does not promise to end queued work. The watchdog still has that."""
        self.state = "aborted"
        if self._device.hccl_timeout is not None:
            threading.Timer(self._device.hccl_timeout, self._kernels_end.set).start()

    def clear_workmeta_list(self):
        self.watched.clear()


class ProgramsGroup(dist.ProcessGroup):
    """A group of that library, as `new_group` gives it, over the ranks and the store of a Gloo one."""

    def __init__(self, device, gloo, timeout=600.0):
        super().__init__(gloo.rank(), gloo.size())
        self._gloo, self._device, self.calls = gloo, device, 0
        self._options = types.SimpleNamespace(_timeout=timedelta(seconds=timeout))

    def get_group_store(self):
        return self._gloo.get_group_store()

    def _get_backend(self, device):
        return types.SimpleNamespace(options=self._options, name=lambda: self._device.library)

    def alltoall_base(self, *arguments):
        self.calls += 1
        return self._gloo.alltoall_base(*arguments)

    all_to_all_single = alltoall_base


@contextlib.contextmanager
def pretend(library):
    """Make "nccl" or "hccl" serve CPU tensors. Yields the `Device`, which must have refused nothing."""
    device = Device()
    device.library, device.process_groups, device.world = library, [], None
    device.hccl_timeout, launch = None, NativeEngine._run

    def launch_in_order(engine, call):
        device.current.synchronize()
        launch(engine, call)
        if device.graph is not None:
            packed = pack_call(call)
            held = copy.copy(call), copy.copy(call.options)
            device.graph.append(lambda: held and engine._launch(engine._buffer, packed, 0))

    def reading(name):
        real = getattr(torch.Tensor, name)
        return mock.patch.object(torch.Tensor, name, lambda it: device.note_host_read(name) or real(it))

    def nccl(store, rank, size, options):
        if isinstance(timeout := options, timedelta):
            options = Nccl.Options()
            options._timeout = timeout
        return Nccl(device, store, rank, size, options)

    nccl.Options = Nccl.Options
    hccl = dist.Backend._BackendPlugin(lambda given, _: Hccl(device, given), True)
    with (
        mock.patch.dict(dist.Backend.default_device_backend_map, cpu=library),
        mock.patch.dict(dist.Backend._plugins, HCCL=hccl),
        mock.patch.object(dist, "ProcessGroupNCCL", nccl, create=True),
        reading("numpy"),
        reading("tolist"),
        mock.patch.object(NativeEngine, "_run", launch_in_order),
        mock.patch.object(torch, "get_device_module", return_value=device),
        mock.patch.object(torch.Tensor, "record_stream", lambda *given: device.record_stream(*given)),
        # A real device's operators lie beneath the program's modes, which ubep turns off.
        mock.patch("ubep._torch_state._disable_current_modes", contextlib.nullcontext),
        mock.patch("ubep._torch_state._dispatch_modes", return_value=0),
        device,
    ):
        yield device
    assert not device.refusals, device.refusals
