"""The tensors that calls return."""

import collections
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ubep.scheduler._plan import Shapes

Allocate = Callable[..., Tensor]

# From about this size on, malloc returns freed memory to the system.
_RECYCLE_BYTES = 128 << 10
_LINE_BYTES = 64
# What getrefcount gives for a block that only its container holds.
_UNUSED = 2


class Outputs:
    """A quick `torch.empty(*shape)` for each kind of output of one buffer."""

    def __init__(self, shapes: Shapes, device: torch.device, quants: tuple[str, ...]) -> None:
        def plain(dtype: torch.dtype) -> Allocate:
            return torch.empty(0, dtype=dtype, device=device).new_empty

        def for_rows(dtype: torch.dtype, rows: int) -> Allocate:
            large = rows * shapes.hidden * dtype.itemsize >= _RECYCLE_BYTES
            return _Recycler(dtype).empty if large and device.type == "cpu" else plain(dtype)

        slots = shapes.max_tokens * shapes.top_k
        formats = {None: shapes.dtype, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
        # A device without a format may refuse even an empty tensor of it.
        self.rows = {quant: for_rows(formats[quant], slots) for quant in (None, *quants)}
        self.sums = for_rows(shapes.dtype, shapes.max_tokens)
        self.float_sums = for_rows(torch.float32, shapes.max_tokens)
        self.counts, self.scales, self.routing = plain(torch.int64), plain(torch.float32), plain(torch.int32)


class _Recycler:
    """Hands out again the memory of an output that nobody holds any longer.

    Fresh memory costs a page fault for every 4 KiB, which takes longer than the call that fills it. Each
    block is a NumPy array because a tensor made from one, and every view of that, keeps a reference to it.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        # A loop still holds the last call's output while it makes the next call.
        self._blocks: collections.deque[np.ndarray[Any, Any]] = collections.deque(maxlen=2)

    def empty(self, *shape: int) -> Tensor:
        blocks = self._blocks
        for index in range(len(blocks)):
            if blocks[index].shape == shape and sys.getrefcount(blocks[index]) == _UNUSED:
                return torch.from_numpy(blocks[index]).view(self._dtype)
        size = math.prod(shape) * self._dtype.itemsize
        if size < _RECYCLE_BYTES:
            return torch.empty(shape, dtype=self._dtype, device="cpu")
        memory = np.empty(size + _LINE_BYTES, np.uint8)
        start = -memory.ctypes.data % _LINE_BYTES
        blocks.appendleft(memory[start : start + size].view(f"i{self._dtype.itemsize}").reshape(shape))
        return torch.from_numpy(blocks[0]).view(self._dtype)
