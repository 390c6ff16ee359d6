"""Rows as bytes, and words on their way between the host and a device."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ubep import reference
from ubep._alltoall.communicator import stream_module
from ubep.backends._call import Call
from ubep.backends._formats import RowFormat

Words = NDArray[np.signedinteger[Any]]

# Kernels load whole vectors from a row that starts at such a multiple of bytes.
_ROW_ALIGNMENT = 16


def as_bytes(rows: Tensor) -> Tensor:
    """Each row's bytes, in place."""
    rows = rows if rows.dim() > 1 else rows[:, None]
    if rows.stride(-1) != 1:  # it has one column, or no element
        rows = rows.as_strided(rows.shape, (*rows.stride()[:-1], 1))
    return rows.view(torch.uint8).flatten(0, -2)


def masked_ids(call: Call) -> Tensor:
    ids, mask = call.expert_ids, call.mask
    return ids if mask is None else ids.where(mask if mask.dim() == 2 else mask[:, None], -1)


def quantize(call: Call) -> tuple[Tensor, Tensor | None]:
    """A dispatch's values and scales."""
    quant = call.format.quant
    return reference.quantize(call.x, quant) if quant else (call.x, call.options.x_scales)


class Fields:
    """Of a token's row on the network: its values, its scales, and then so many words of each kind."""

    def __init__(self, row: RowFormat, num_weights: int, num_ids: int = 0) -> None:
        self.values = slice(0, row.value_bytes)
        self.scales = slice(self.values.stop, self.values.stop + row.scale_bytes)
        first = -(-self.scales.stop // 4) * 4
        self.weights = slice(first, first + 4 * num_weights)
        self.ids = slice(self.weights.stop, self.weights.stop + 4 * num_ids)
        self.row_bytes = -(-self.ids.stop // _ROW_ALIGNMENT) * _ROW_ALIGNMENT

    def write(self, rows: Tensor, values: Tensor, scales: Tensor | None, weights: Tensor | None) -> None:
        """Into each matrix of `rows`."""
        for field, part in ((self.values, values), (self.scales, scales), (self.weights, weights)):
            if part is not None and field.start < field.stop:
                rows[..., field] = as_bytes(part)


class Host:
    """The host's side of one device. Only `read`, and `recall` of a handle that has moved, wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_apart = device, stream_module(device) is not None
        self.suspect: Callable[[Tensor], None] = lambda _: None

    def read(self, tensor: Tensor) -> NDArray[Any]:
        return (tensor.to("cpu", copy=True) if self._is_apart else tensor).numpy()

    def upload(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        return (
            tensor if self._device.type == "cpu" else tensor.pin_memory().to(self._device, non_blocking=True)
        )

    def keep(self, handle: Tensor, first: int, words: Words) -> None:
        """Write the words into a handle. Its storage carries a copy for the host, for as long as it lives."""
        if not self._is_apart:
            handle.numpy()[first : first + len(words)] = words
            return
        handle[first : first + len(words)] = self.upload(words)
        vars(handle.untyped_storage())[f"ubep {handle.storage_offset()}"] = words

    def recall(self, handle: Tensor, first: int) -> Words:
        """What `keep` has written, and perhaps more."""
        kept = (
            vars(handle.untyped_storage()).get(f"ubep {handle.storage_offset()}") if self._is_apart else None
        )
        if kept is None:
            return self.read(handle)[first:]
        self.suspect((handle[first : first + len(kept)] != self.upload(kept)).any())
        return cast(Words, kept)


def as_words(number: int) -> list[int]:
    return [*divmod(number, 2**31)]


def as_number(words: Words) -> int:
    return int(words[0]) << 31 | int(words[1])
