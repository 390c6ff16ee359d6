"""The tensors that calls return."""

import collections
import functools
import math
import sys
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from ubep._torch_state import neutral
from ubep.backends._call import COMBINE, NO_OPTIONS, UNSET, Call
from ubep.backends._layouts import TOKENS, Layout, weights_shape
from ubep.scheduler._plan import Plan

Allocate = Callable[..., Tensor]

# From about this size on, malloc returns freed memory to the system.
_RECYCLE_BYTES = 128 << 10
_use_count = torch._C._storage_Use_Count


def scale_strides(shape: tuple[int, ...], column_rows: int) -> tuple[int, ...] | None:
    """None unless they are column-major."""
    return (column_rows * shape[-1], 1, column_rows)[3 - len(shape) :] if column_rows else None


def empty_scales(empty: Allocate, shape: tuple[int, ...], column_rows: int) -> Tensor:
    if (strides := scale_strides(shape, column_rows)) is None:
        return empty(shape)
    return empty(math.prod(shape[:-2]) * column_rows * shape[-1]).as_strided(shape, strides)


class _Allocators(dict[torch.dtype, Allocate]):
    """A quick `torch.empty` for each dtype. Each is made on first use, since a device may refuse some."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __missing__(self, dtype: torch.dtype) -> Allocate:
        with neutral():
            self[dtype] = torch.empty(0, dtype=dtype, device=self._device).new_empty
        return self[dtype]


class Outputs:
    def __init__(
        self, plan: Plan, device: torch.device, handle_words: Callable[[int, int, int], int]
    ) -> None:
        self._top_k, self._local_experts = plan.shapes.top_k, plan.num_local_experts
        self.count_words = functools.lru_cache(maxsize=256)(handle_words)
        # For any number of tokens, so that `out=` keeps its memory.
        top_k = self._top_k
        self.handle_words: Callable[[Layout], int] = functools.lru_cache(maxsize=256)(
            lambda layout: handle_words(layout.num_offsets, layout.max_tokens * top_k, layout.capacity)
        )
        self.empty = _Allocators(device)
        self._recycled_from = _RECYCLE_BYTES if device.type == "cpu" else math.inf
        # A loop still holds the last call's output while it makes the next. Experts' outputs are rows too.
        self._rows, self._sums = _Recycler(4), _Recycler(2)

    def rows(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        is_small = math.prod(shape) * dtype.itemsize < self._recycled_from
        return self.empty[dtype](*shape) if is_small else self._rows.empty(shape, dtype)

    def allocate(self, call: Call) -> None:
        """Give the call the outputs that it lacks."""
        row, layout, empty = call.format, call.layout, self.empty
        if call.operation == COMBINE:
            if call.out is UNSET:
                tokens, dtype = call.num_tokens, torch.float32 if call.extras.float_out else row.dtype
                is_small = tokens * row.value_bytes < self._recycled_from
                call.out = (
                    empty[dtype](tokens, row.width)
                    if is_small
                    else self._sums.empty((tokens, row.width), dtype)
                )
                if type(call.out) is not Tensor:
                    _refuse_mode(call.out)
            return
        if call.out is UNSET:
            shape = (*layout.shape, row.width)
            is_small = layout.num_rows * row.value_bytes < self._recycled_from
            call.out = empty[row.dtype](*shape) if is_small else self._rows.empty(shape, row.dtype)
            call.counts = empty[torch.int64](self._local_experts)
            if row.scale_dtype is not None:
                shape = (*layout.shape, *row.scale_shape)
                call.scales = empty_scales(empty[row.scale_dtype], shape, call.options.column_rows)
        if type(call.counts) is not Tensor:
            _refuse_mode(call.counts)
        if call.options is not NO_OPTIONS:
            self._allocate_for_options(call)
        if call.handle is UNSET:
            call.handle = empty[torch.int32](self.handle_words(layout))
            return
        words = self.count_words(layout.num_offsets, call.num_tokens * self._top_k, layout.capacity)
        if call.handle.numel() < words:
            raise ValueError(f"the handle has {call.handle.numel()} words; this call needs {words}")

    def release(self) -> None:
        self._rows.blocks.clear()
        self._sums.blocks.clear()

    def _allocate_for_options(self, call: Call) -> None:
        options, layout = call.options, call.layout
        if (options.weighted or options.backward) and options.out_weights is None:
            options.out_weights = self.empty[torch.float32](
                weights_shape(layout.kind, layout.shape, self._top_k)
            )
        if layout.kind == TOKENS and not options.replays and options.out_ids is None:
            options.out_ids = self.empty[torch.int64](layout.num_rows, self._top_k)


def _refuse_mode(output: Tensor) -> NoReturn:
    raise TypeError(
        f"a torch mode has made the output a {type(output).__name__}; call ubep outside that mode"
    )


class Block:
    """Memory that shows whether anything else holds it, or has resized or exported it."""

    __slots__ = ("_fresh", "_storage", "form", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.form, self.tensor, self._storage = (
            (tuple(tensor.shape), tensor.dtype),
            tensor,
            tensor.untyped_storage(),
        )
        self._fresh = self._state()

    def _state(self) -> tuple[int, ...]:
        storage = self._storage
        return _use_count(storage._cdata), sys.getrefcount(storage), storage.nbytes(), storage.resizable()

    def is_free(self) -> bool:
        return self._state() == self._fresh


class _Recycler:
    """Hands out again the memory of an output that nobody holds any longer.

    Fresh memory costs a page fault for every 4 KiB, which takes longer than the call that fills it.
    """

    def __init__(self, most: int) -> None:
        self.blocks: collections.deque[Block] = collections.deque(maxlen=most)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        form = shape, dtype
        for block in self.blocks:
            if block.form == form and block.is_free():
                return block.tensor.data
        with neutral():  # it outlives this call, and the caller's modes
            self.blocks.appendleft(Block(torch.empty(shape, dtype=dtype, device="cpu")))
        return self.blocks[0].tensor.data
