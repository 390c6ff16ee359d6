"""What DeepEP's `Buffer` and sgl-kernel-npu's have in common."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ubep._checks import plain
from ubep.deep_ep import _arguments, _counts
from ubep.deep_ep._events import Event, EventOverlap, current_stream, device_in_use, event_if, wait_for
from ubep.deep_ep._windows import Windows

# Windows size themselves. A hint that never grows keeps clients from making a buffer again.
_SIZE_HINT = 1 << 20


@dataclass
class Config:
    """It tunes DeepEP's kernels, and changes nothing in ubep's."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return _SIZE_HINT

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return _SIZE_HINT


class Base:
    num_sms = 20
    _in_rank_dtype = torch.bool

    def __init__(
        self, group: Any, comm: Any, num_nvl_bytes: int, num_rdma_bytes: int, low_latency_mode: bool
    ):
        if group is None and comm is None:
            raise ValueError("group=None needs comm=; pass a process group, or an mpi4py communicator")
        self._windows = Windows(comm if group is None else group)
        self.group = comm if group is None else group
        self.rank, self.group_size = self._windows.group.rank, self._windows.group.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Base.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return event_if(True)

    @staticmethod
    def is_sm90_compiled() -> bool:
        """DeepEP's users ask this before they send fp8."""
        return True

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Base.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return _SIZE_HINT

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """This rank's tokens for each rank, server and expert, and whether a token goes to a rank."""
        ids, num_experts = _arguments.expert_ids(topk_idx), _arguments.experts(num_experts, self.group_size)
        wait_for(previous_event)
        per_expert, in_rank = _counts.count(ids, num_experts, self.group_size)
        per_server = None
        if len(self._windows.servers) > 1:
            in_server = torch.stack([in_rank[:, ranks].any(1) for ranks in self._windows.servers])
            per_server = in_server.sum(1, dtype=torch.int32)
        per_rank, in_rank = in_rank.sum(0, dtype=torch.int32), in_rank.to(self._in_rank_dtype)
        return per_rank, per_server, per_expert, in_rank, self._event(async_finish)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The two modes share no window, so there is nothing to clean."""

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: Any = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """New zeros, and never a window, since vLLM writes into it."""
        elements = (self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes) // dtype.itemsize
        return torch.zeros(elements - offset if size is None else size, dtype=dtype, device=device_in_use())

    def get_comm_stream(self) -> Any:
        return current_stream()

    def destroy(self) -> None:
        """Free the windows. Collective."""
        self._windows.close()

    _event = staticmethod(event_if)

    def _num_experts(self, num_tokens_per_expert: Any) -> int:
        return _arguments.experts(
            plain("num_tokens_per_expert", num_tokens_per_expert).numel(), self.group_size
        )
