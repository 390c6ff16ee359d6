"""The tensors that calls return."""

import torch

from ubep.scheduler._plan import Plan


class Outputs:
    def __init__(self, plan: Plan, device: torch.device, handle_head: int) -> None:
        self._shapes, self._device, self._experts = plan.shapes, device, plan.num_local_experts
        self._handle_head = handle_head

    def for_dispatch(
        self, tokens: int, capacity: int, quant: str | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor]:
        shapes, device = self._shapes, self._device
        dtype = {None: shapes.dtype, "int8": torch.int8, "fp8": torch.float8_e4m3fn}[quant]
        scales = None
        if quant is not None:
            size = (capacity,) if quant == "int8" else (capacity, -(-shapes.hidden // 128))
            scales = torch.empty(size, dtype=torch.float32, device=device)
        return (
            torch.empty(capacity, shapes.hidden, dtype=dtype, device=device),
            torch.empty(self._experts, dtype=torch.int64, device=device),
            scales,
            torch.empty(
                self._handle_head + 2 * tokens * shapes.top_k + capacity, dtype=torch.int32, device=device
            ),
        )

    def for_combine(self, tokens: int) -> torch.Tensor:
        return torch.empty(tokens, self._shapes.hidden, dtype=self._shapes.dtype, device=self._device)

    def release(self) -> None:
        pass
