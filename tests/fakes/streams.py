"""An accelerator's streams under torch's own operators. Its tensors are CPU tensors.

Each stream is a thread. A copy on a busy stream is queued behind that stream's work. Any other operator runs
at once, after whatever its own stream has queued on its tensors. No stream waits for another by itself.
"""

import collections
import contextlib
import threading
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_QUEUED = (aten.copy_.default, aten.cat.out)
_MAY_COPY = ("to", "contiguous", "reshape", "flatten")
# On floats, a device may fuse their product and sum, or add in any order or with fewer bits.
_INEXACT = {
    *("addcmul", "addcdiv", "lerp", "addmm", "mm", "bmm", "matmul", "einsum", "embedding_bag"),
    *("sum", "cumsum", "scatter_add", "scatter_reduce", "index_reduce"),
}
# Their result, or its shape, depends on values.
_READ_ON_THE_HOST = {
    *(
        "_local_scalar_dense",
        "item",
        "is_nonzero",
        "equal",
        "allclose",
        "nonzero",
        "nonzero_numpy",
        "argwhere",
    ),
    *("masked_select", "bincount", "repeat_interleave", "_unique2", "unique_consecutive", "unique_dim"),
}


def _is_bool(given):
    return isinstance(given, torch.Tensor) and given.dtype == torch.bool


def _repeat(operator, arguments, keywords, result):
    """Into the same memory."""
    if "empty" in operator.overloadpacket.__name__:
        return
    for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **keywords)), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


def _flushed(values):
    return values.where(values.abs() >= torch.finfo(values.dtype).tiny, values * 0)


def atomic_add(total, dim, index, terms):
    """PTX's atom.add.f32 flushes subnormal inputs and results to zero."""
    sums = _flushed(total.index_select(dim, index)) + _flushed(terms)
    return total.index_copy_(dim, index, _flushed(sums))


def _storage(held):
    return held.untyped_storage() if isinstance(held, torch.Tensor) else held


class Event:
    def __init__(self):
        self.reached = threading.Event()

    def query(self):
        return self.reached.is_set()


class Stream:
    def __init__(self):
        self._tasks, self._changed = collections.deque(), threading.Condition()

    def put(self, task, tensors=()):
        with self._changed:
            self._tasks.append((task, set(map(_storage, tensors))))
            if len(self._tasks) == 1:
                threading.Thread(target=self._work, daemon=True).start()

    def _work(self):
        while True:
            with torch.inference_mode():
                self._tasks[0][0]()
            with self._changed:
                self._tasks.popleft()
                self._changed.notify_all()
                if not self._tasks:
                    return

    def sleep(self, seconds):
        """As a long kernel."""
        self.put(lambda: time.sleep(seconds))

    def query(self):
        return not self._tasks

    def synchronize(self, tensors=None):
        storages = tensors is not None and {each.untyped_storage() for each in tensors}
        with self._changed:
            self._changed.wait_for(
                lambda: not any(tensors is None or used & storages for _, used in self._tasks)
            )

    def record_event(self):
        event = Event()
        event.reached.set() if self.query() else self.put(event.reached.set)
        return event

    def wait_event(self, event, tensors=()):
        if not event.query():
            self.put(event.reached.wait, tensors)

    def wait_stream(self, other):
        with other._changed:
            used = set().union(*(storages for _, storages in other._tasks))
        self.wait_event(other.record_event(), used)


class Device(TorchDispatchMode):
    """`torch.cuda` or `torch.npu`, and as a mode their operators."""

    def __init__(self):
        super().__init__()
        self.streams, self.refusals, self.capturing = [], [], False
        self.graph = None  # while one is captured, its steps
        self.host_reads = []
        self.current = self.default = self.Stream()

    def Stream(self, device=None):
        self.streams.append(Stream())
        return self.streams[-1]

    def current_stream(self, device=None):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def device(self, device):
        return contextlib.nullcontext()

    def is_current_stream_capturing(self):
        return self.capturing

    @contextlib.contextmanager
    def capture(self):
        """Yields what replays the work, with no Python of ubep's. The work also runs as it is captured."""
        self.graph, self.capturing = (steps := []), True

        def replay():
            self.current.synchronize()
            with _disable_current_modes(), torch.inference_mode():
                for step in steps:
                    step()

        try:
            yield replay
        finally:
            self.graph, self.capturing = None, False

    def note_host_read(self, name):
        (self.refusals if self.graph is not None else self.host_reads).append(name)

    def record_stream(self, tensor, stream):
        self._known_streams(tensor).add(stream)

    def _known_streams(self, tensor):
        """Those for whose work the caching allocator waits before it gives this memory out again."""
        return vars(tensor.untyped_storage()).setdefault(self.default, {self.current})

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, operator.overloadpacket.__name__
        masks = name.startswith("index") and [each for each in tree_leaves(arguments[1]) if _is_bool(each)]
        if name in _READ_ON_THE_HOST or masks:
            self.note_host_read(name)
        result = self._run(operator, arguments, keywords)
        if self.graph is not None:
            self.graph.append(lambda: _repeat(operator, arguments, keywords, result))
        return result

    def _run(self, operator, arguments, keywords):
        stream, name = self.current, operator.overloadpacket.__name__
        tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor)]
        if operator in _QUEUED:
            is_pinned = any(arguments[2:])  # `non_blocking`, of memory that its owner keeps
            if not is_pinned and any(
                each.numel() and stream not in self._known_streams(each) for each in tensors
            ):
                self.refusals.append(f"{name} uses memory that may be freed and used again under it")
            if not stream.query():
                stream.put(lambda: operator(*arguments, **keywords), tensors)
                return keywords.get("out", arguments[0])
        elif name in _MAY_COPY or not (operator.is_view or name in ("new_empty", "empty_like")):
            stream.synchronize(tensors)
        if any(each.is_floating_point() for each in tensors):
            if name == "index_add_":
                return atomic_add(*arguments)
            if name.rstrip("_") in _INEXACT or (name == "index_put_" and any(arguments[3:])):
                self.refusals.append(f"{name} gives other bits on a device")
        result = operator(*arguments, **keywords)
        if isinstance(result, torch.Tensor):
            self._known_streams(result)
        return result
