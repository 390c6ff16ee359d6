"""The two tensors of an all-to-all as dense bytes, which every library moves alike."""

import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ubep._checks import plain

_USUAL_DTYPES = {
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
}


def in_memory(name: str, given: Any) -> Tensor:
    """The same memory as a plain tensor, in which a sign or a conjugation may still be pending."""
    tensor = plain(name, given)
    if tensor.is_quantized or tensor.is_meta:
        kind = "meta" if tensor.is_meta else "quantized"
        raise TypeError(f"{name} is a {kind} tensor, without plain storage; pass a plain, dense torch.Tensor")
    if tensor.dim() == 0:
        raise ValueError(f"{name} has no dimension to split; pass a tensor with at least one")
    return given if given.is_neg() else tensor  # for which `plain` gives a copy


def are_usual(output: Any, input: Any) -> bool:
    """A quick test for tensors that need no other check, and that any library takes as they are."""
    if not (type(output) is type(input) is Tensor and output.dtype is input.dtype in _USUAL_DTYPES):
        return False
    try:
        first, second = output.data_ptr(), input.data_ptr()
        return bool(
            first and second and (first + output.nbytes <= second or second + input.nbytes <= first)
            and output.is_contiguous() and input.is_contiguous() and output.dim() and input.dim()
            and not (output.is_neg() or input.is_neg() or output.requires_grad or input.requires_grad)
            and output.stride(-1) == input.stride(-1) == 1 and output.device == input.device
            and not (output.is_nested or input.is_nested)
        )  # fmt: skip
    except RuntimeError:  # one has no storage
        return False


def check_tensors(output: Any, input: Any) -> tuple[Tensor, Tensor]:
    output, input = in_memory("output", output), in_memory("input", input)
    if (output.dtype, output.device) != (input.dtype, input.device):
        raise ValueError(
            f"output is {output.dtype} on {output.device} but input is {input.dtype} on {input.device}; "
            "use the same"
        )
    if _overlaps_itself(output):
        raise ValueError(
            f"output has shape {list(output.shape)} and strides {list(output.stride())}, so its elements "
            "overlap; pass a tensor of its own, as from torch.empty"
        )
    if np.shares_memory(_addresses(output), _addresses(input)):
        raise ValueError("output and input overlap; pass a new output, or input.clone()")
    return output, input


def _addresses(tensor: Tensor) -> Any:
    """An array with its layout, which must never be read."""
    size = tensor.element_size()
    layout = {
        "data": (tensor.data_ptr() or 1, True),
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.stride()),
        "typestr": f"|V{size}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=layout))


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach, axes = 0, sorted(each for each in zip(tensor.stride(), tensor.shape, strict=True) if each[1] > 1)
    for stride, length in axes:
        if stride <= reach:  # the axes interleave, which need not be an overlap
            offsets = sum(np.ix_(*(stride * np.arange(length) for stride, length in axes)))
            return not stride or len(np.unique(offsets)) < tensor.numel()
        reach += stride * (length - 1)
    return False


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _bytes(dense: Tensor) -> Tensor:
    """An axis of one element may have any stride."""
    if not dense.numel():
        return dense.new_empty(0, dtype=torch.uint8)
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


class Transfer:
    """What leaves and where it arrives, with the bytes for and from each rank. Use it in inference mode."""

    def __init__(self, output: Tensor, input: Tensor, received: list[int], sent: list[int]) -> None:
        self.output, self.received, self.sent = output, received, sent
        self._dense = output if _is_dense(output) else output.new_empty(output.shape)
        self.is_in_place = self._dense is output
        self.arrivals = _bytes(self._dense)
        self.leaving = _bytes(input if _is_dense(input) else input.new_empty(input.shape).copy_(input))

    def deliver(self) -> None:
        """Once the rows have arrived."""
        if not self.is_in_place:
            self.output.copy_(self._dense)
