"""A call as tensors, for any engine. common/abi.h says what each field of ubep_call means."""

from typing import NamedTuple

from torch import Tensor


class DispatchCall(NamedTuple):
    x: Tensor
    expert_ids: Tensor
    mask: Tensor | None
    quant: str | None
    out: Tensor
    scales: Tensor | None
    counts: Tensor
    handle: Tensor
    waits: Tensor | None = None
    cumulative: bool = False
    source_counts: Tensor | None = None
    special_experts: tuple[int, int, int] = (0, 0, 0)


class CombineCall(NamedTuple):
    x: Tensor
    num_rows: int
    handle: Tensor
    weights: Tensor
    out: Tensor
    waits: Tensor | None = None
    special_experts: tuple[int, int, int] = (0, 0, 0)
    own_x: Tensor | None = None
    const_rows: Tensor | None = None
    addend: Tensor | None = None
    second_addend: Tensor | None = None
    float_out: bool = False
