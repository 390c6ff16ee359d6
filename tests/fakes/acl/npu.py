"""`torch_npu.npu` on the fake, as far as ubep uses it. Its tensors are CPU tensors."""

import contextlib
import ctypes
import dataclasses
import sys
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from fakes import relays

from ubep.backends import _registry
from ubep.backends.native import _library, _teardown


class Die(NamedTuple):
    """As in fake.h. The limit is the one that torch_npu sets."""

    pod: int
    server: int
    chip: int
    id: int
    cores: int = 48
    limit_ms: int = 547_000


class Acl:
    """The fake's functions, without `aclrt` or `fake_acl_`. Those of ACL raise where they fail."""

    def __init__(self, folder):
        self.library = ctypes.CDLL(str(Path(folder, "libubep_ascend.so")))
        self.library.aclGetRecentErrMsg.restype = self.library.fake_acl_refusals.restype = ctypes.c_char_p

    def __getattr__(self, name):
        if name.islower():
            return getattr(self.library, f"fake_acl_{name}")
        function = getattr(self.library, f"aclmdl{name}" if name.startswith("RI") else f"aclrt{name}")

        def call(*arguments):
            if function(*(ctypes.c_int64(each) if isinstance(each, int) else each for each in arguments)):
                raise RuntimeError(self.library.aclGetRecentErrMsg().decode())

        return call

    def new(self, name, *arguments, at=0):
        """Call a function that has one result, at that place among its arguments."""
        result = ctypes.c_uint64()
        getattr(self, name)(*arguments[:at], ctypes.byref(result), *arguments[at:])
        return result.value


class Stream(NamedTuple):
    """On an external one, torch_npu refuses queries, waits, events and `Tensor.record_stream`."""

    npu_stream: int
    external: bool = False


class Npu:
    def __init__(self, acl):
        self.acl, self.recorded, self.held = acl, [], []
        self.streams = [Stream(acl.new("CreateStream")) for _ in range(3)]
        self._current, self._capturing = self.streams[0], False

    def record_stream(self, stream):
        if stream.external:
            raise RuntimeError("record_stream is not supported on an external stream")
        self.recorded.append(stream)

    def is_available(self):
        return True

    def current_device(self):
        """CPU tensors have no index, and all lie on the die."""
        return 0

    @contextlib.contextmanager
    def device(self, index):
        before = self.acl.new("GetDevice")
        self.acl.SetDevice(index)
        try:
            yield
        finally:
            self.acl.SetDevice(before)

    def current_stream(self, device):
        return self._current

    def is_current_stream_capturing(self):
        return self._capturing

    def synchronize(self, device=None):
        with self.device(0):
            self.acl.SynchronizeDevice()

    @contextlib.contextmanager
    def stream(self, stream):
        with mock.patch.object(self, "_current", stream):
            yield

    def wait_stream(self, waiter, other):
        event = self.acl.new("CreateEventExWithFlag", 1)
        try:
            self.acl.RecordEvent(event, other.npu_stream)
            self.acl.StreamWaitEvent(waiter.npu_stream, event)
        finally:
            self.acl.DestroyEvent(event)

    @contextlib.contextmanager
    def graph(self):
        """Captures on a side stream, as torch_npu does, and yields a function that replays."""
        self.synchronize()
        handle = self.streams[1].npu_stream
        self.acl.RICaptureBegin(handle, 0)
        try:
            with self.stream(self.streams[1]), mock.patch.object(self, "_capturing", True):
                yield lambda: self.acl.RIExecuteAsync(graph, self._current.npu_stream)
        finally:
            graph = self.acl.new("RICaptureEnd", handle, at=1)


def install(folder, die):
    """Make `backend="ascend"` run on that die until the returned stack is closed."""
    acl = Acl(folder)
    acl.place((ctypes.c_int64 * len(die))(*die))
    acl.SetDevice(0)
    npu, stack = Npu(acl), contextlib.ExitStack()
    backend = dataclasses.replace(_registry.BACKENDS["ascend"], device_type="cpu")
    sys.modules["torch_npu"] = types.SimpleNamespace(npu=npu)
    stack.callback(sys.modules.pop, "torch_npu")
    stack.enter_context(mock.patch.dict(_registry.BACKENDS, ascend=backend))
    stack.enter_context(mock.patch.object(_library, "FOLDER", Path(folder)))
    record = lambda tensor, stream: npu.record_stream(stream)  # noqa: E731
    stack.enter_context(mock.patch.object(torch.Tensor, "record_stream", record))
    # torch_npu's allocator gives memory out again only behind the stream's work. The CPU's would at once.
    held, data_ptr = npu.held, torch.Tensor.data_ptr
    hold = lambda tensor: held.append(tensor) or data_ptr(tensor)  # noqa: E731
    stack.enter_context(mock.patch.object(torch.Tensor, "data_ptr", hold))
    stack.enter_context(relays.awaited_by(npu))
    return npu, stack


@contextlib.contextmanager
def pretend(folder, die, keeps=False):
    """Yields the `Npu`. ACL must have refused nothing, and all must be released unless it `keeps`."""
    npu, stack = install(folder, die)
    with stack:
        before = npu.acl.resources()
        yield npu
        assert npu.acl.refusals() == b""
        assert not _teardown._pending
        assert (npu.acl.resources() > before) == keeps
