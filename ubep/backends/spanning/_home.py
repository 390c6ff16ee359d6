"""What a rank does to its own tokens: quantise them before they cross, and sum the rows that come back."""

from dataclasses import replace

import torch
from torch import Tensor

from ubep._torch_state import keeping_subnormals
from ubep.backends._call import COMBINE, DISPATCH, NO_EXTRAS, NO_OPTIONS, Call
from ubep.backends._engine import Engine
from ubep.backends._layouts import bare_layout, trimmed
from ubep.backends.networked import memory, sums


class Home:
    """`kernels` are those of a lone rank with all the experts. Without them, torch serves."""

    def __init__(self, kernels: Engine | None, num_experts: int) -> None:
        self._kernels, self._num_experts = kernels, num_experts
        if kernels is not None:
            shapes, zeros = kernels.plan.shapes, kernels.outputs.empty[torch.int32]
            self._no_rows = bare_layout(0, shapes.max_tokens)
            self._zeros = zeros(kernels.outputs.handle_words(self._no_rows)).zero_()
            self._first_slots = zeros(shapes.max_tokens, shapes.top_k).fill_(-1)
            self._first_slots[:, 0] = 0

    def quantize(self, call: Call) -> tuple[Tensor, Tensor | None]:
        if self._kernels is None or call.format.quant is None:
            return keeping_subnormals(lambda: memory.quantize(call), call.x.device)
        tokens = call.num_tokens
        layout = bare_layout(tokens, tokens)
        own = Call(DISPATCH, tokens, call.x, call.format, layout, NO_OPTIONS, NO_EXTRAS)
        own.expert_ids = self._first_slots[:tokens]
        self._kernels.run(own)
        return own.out, own.scales

    def reduce(self, call: Call, rows: Tensor, terms: sums.Terms) -> None:
        extras, by_fabric = call.extras, call.returns_by_rank
        # The kernels would add these last.
        if self._kernels is None or (by_fabric and not (extras.addend is extras.second_addend is None)):
            return keeping_subnormals(lambda: sums.reduce(call, rows, terms, self._num_experts), rows.device)
        ids, places = terms.ids.flatten(), terms.places.flatten().int()
        spare = len(self._zeros) - 2 * self._first_slots.numel()
        handle = torch.cat([ids, places, self._zeros[:spare]])
        form = (
            call.format,
            trimmed(self._no_rows, len(rows)),
            NO_OPTIONS,
            extras if extras.waits is None else replace(extras, waits=None),
        )
        weights = None if by_fabric else call.weights
        return self._kernels.run(Call(COMBINE, call.num_tokens, rows, *form, handle, weights, out=call.out))

    def close(self) -> None:
        if self._kernels is not None:
            self._kernels.close()
