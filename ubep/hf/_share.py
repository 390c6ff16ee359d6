"""A state dict's value for a rank's experts, where no `DTensor` can say which they are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from ubep.hf._layers import by_expert

_COPIES = (torch.ops.aten.detach, torch.ops.aten.clone, torch.ops.aten._to_copy)


class Share(Tensor):
    """Has the whole weight's shape, and in `local` the rows of `experts`."""

    local: Tensor
    experts: list[int]
    num_experts: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, local: Tensor, experts: list[int], num_experts: int) -> Share:
        shape = (len(local) // len(experts) * num_experts, *local.shape[1:])
        share = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        vars(share).update(local=local, experts=list(experts), num_experts=num_experts)
        return share

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Share:  # type: ignore[override]
        if op.overloadpacket is torch.ops.aten.new_empty and tuple(args[1]) == args[0].shape:
            args = args[0], args[0].local.shape  # async_save copies into one
        elif op.overloadpacket not in _COPIES:
            raise TypeError(
                f"cannot run {op} on one rank's share of the experts; use its .local and .experts, "
                "or ubep.hf.save_pretrained for the whole weights"
            )
        share, *rest = args
        return Share(op(share.local, *rest, **kwargs or {}), share.experts, share.num_experts)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Share(experts={self.experts}, num_experts={self.num_experts}, local={self.local})"

    # torch.distributed.checkpoint's protocol. With a chunk for each expert, it writes replicas once.

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [
            ChunkStorageMetadata(torch.Size([expert * len(rows)] + [0] * (self.ndim - 1)), rows.shape)
            for expert, rows in by_expert(self.local, self.experts).items()
        ]

    def __create_write_items__(self, key: str, _: object) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(self.local)
        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return by_expert(self.local, self.experts)[index.offset[0] * self.num_experts // len(self)]
