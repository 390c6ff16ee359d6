"""`torch.cuda` on the fake, as far as ubep uses it. Its tensors are CPU tensors."""

import contextlib
import ctypes
import dataclasses
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from fakes import relays

from ubep.backends import _reach, _registry, _runtimes
from ubep.backends.native import _library, _teardown

BY_VARIABLE, BY_CGROUP = 1, 2


class Place(NamedTuple):
    """As in fake.h. On ROCm, `nvlink` stands for xGMI."""

    host: int = 0
    gpu: int = 0
    gpus: int = 4
    peer_access: bool = True
    nvlink: bool = True
    fabric: bool = False
    hidden: int = 0
    container: int = 0
    blocks_per_sm: int = 2


class Fake:
    """The fake's own functions, without `fake_gpu_`."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.refusals.restype = self.error.restype = ctypes.c_char_p
        self.stream.restype, self.synchronize.restype = ctypes.c_void_p, ctypes.c_bool

    def __getattr__(self, name):
        return getattr(self.library, f"fake_gpu_{name}")


class Stream(NamedTuple):
    cuda_stream: int


class Graph:
    """It holds kernels only: torch's own operators run at once, on the CPU."""

    def __init__(self, cuda):
        self.cuda, self.number, self.kernels = cuda, None, 0

    def replay(self):
        stream = self.cuda.current
        self.cuda.fake.replay(self.number, ctypes.c_void_p(stream.cuda_stream))
        self.cuda.clocks[stream] += self.kernels + 1


class Event:
    """A millisecond for each replay on its stream, and one for each kernel in that."""

    def __init__(self, cuda):
        self.cuda = cuda

    def record(self):
        self.time = self.cuda.clocks[self.cuda.current]

    def elapsed_time(self, end):
        return max(end.time - self.time, 1)


class Cuda:
    def __init__(self, fake, place):
        self.fake, self.place, self.clocks = fake, place, {}
        self.current, self.side, self.capturing = self.Stream(), self.Stream(), False

    def Stream(self, device=None):
        stream = Stream(self.fake.stream())
        self.clocks[stream] = 0
        return stream

    def CUDAGraph(self):
        return Graph(self)

    def Event(self, enable_timing):
        return Event(self)

    def device_count(self):
        return 1 if self.place.hidden else self.place.gpus

    def current_device(self):
        """CPU tensors have no index, and all lie on this process's GPU."""
        return 0 if self.place.hidden else self.place.gpu

    def set_device(self, index):
        self.fake.select(index)

    def get_device_name(self, device):
        return "fake"

    def mem_get_info(self, device):
        return 1 << 30, 1 << 30

    @contextlib.contextmanager
    def device(self, index):
        before = self.fake.select(index)
        try:
            yield
        finally:
            self.fake.select(before)

    def current_stream(self, device):
        return self.current

    def is_current_stream_capturing(self):
        return self.capturing

    def synchronize(self, device=None):
        with self.device(self.current_device()):
            if not self.fake.synchronize():
                raise RuntimeError(self.fake.error().decode())

    def stream(self, stream):
        return mock.patch.object(self, "current", stream)

    @contextlib.contextmanager
    def graph(self, graph, stream=None):
        self.synchronize()
        stream = stream or self.side
        graph.number = self.fake.begin_capture(ctypes.c_void_p(stream.cuda_stream))
        try:
            with self.stream(stream), mock.patch.object(self, "capturing", True):
                yield
        finally:
            graph.kernels = self.fake.end_capture()


@contextlib.contextmanager
def pretend(folder, backend, place, keeps=False):
    """Yields the `Cuda`. The fake must have refused nothing, and hold only its streams unless it `keeps`."""
    fake = Fake(Path(folder, f"libubep_{backend}.so"))
    fake.place((ctypes.c_int64 * len(place))(*place))
    before, cuda = fake.resources(), Cuda(fake, place)
    on_cpu = dataclasses.replace(_registry.BACKENDS[backend], device_type="cpu")
    # torch's allocator gives memory out again only behind the stream's work. The CPU's would at once.
    held, data_ptr = [], torch.Tensor.data_ptr
    with (
        mock.patch.dict(_registry.BACKENDS, {backend: on_cpu}),
        mock.patch.object(_library, "FOLDER", Path(folder)),
        mock.patch.object(_runtimes, "_gpu_runtime", return_value=cuda),
        mock.patch.object(_reach, "_machine", return_value=place.host),
        mock.patch.object(_reach, "_mapped", {}),
        mock.patch.object(torch.Tensor, "record_stream"),
        mock.patch.object(torch.Tensor, "data_ptr", lambda tensor: held.append(tensor) or data_ptr(tensor)),
        relays.awaited_by(cuda),
    ):
        yield cuda
    assert fake.refusals() == b""
    assert not _teardown._pending
    assert (fake.resources() != before + len(cuda.clocks)) == keeps
