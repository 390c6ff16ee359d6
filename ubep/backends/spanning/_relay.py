"""A rank's part as a relay: its fabric's engine dispatches the tokens that it takes in, and combines them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ubep._alltoall import Runs
from ubep.backends._call import (
    AHEAD,
    ANNOUNCE,
    COMBINE,
    DISPATCH,
    FINISH,
    NO_EXTRAS,
    START,
    WHOLE,
    Call,
    Extras,
    Options,
    kept_ids,
)
from ubep.backends._engine import Engine
from ubep.backends._formats import supplied_format
from ubep.backends.networked.memory import Fields, Host, as_bytes
from ubep.backends.spanning._routes import Routing

SPOILT = -(2**31)  # an id by which a relay fails its fabric's call, since its rows never came


class FanOut:
    """One dispatch of the `rows` that arrive. `handle` is the relay's part of the call's."""

    def __init__(
        self,
        inner: Engine,
        routing: Routing,
        host: Host,
        call: Call,
        handle: Tensor,
        rows: Tensor,
        fields: Fields,
    ) -> None:
        self._inner, self._routing, self._host, self._call = inner, routing, host, call
        self._handle, self._rows, self._fields = handle, rows, fields
        self._can_split, self._has_sent = inner.splits_calls and inner.plan.num_ranks > 1, False
        self._band_starts: Tensor | None = None

    def ids(self) -> Tensor:
        if self._call.options.replays:
            return kept_ids(self._handle, self._call.layout, len(self._rows), self._inner.plan.shapes.top_k)
        return self._routing.inner_ids(self._rows[:, self._fields.ids].view(torch.int32))

    def send_ahead(self, runs: Runs) -> None:
        """The other rows may be anything as yet."""
        mask = np.zeros(len(self._rows), bool)
        for run in runs:
            mask[run] = True
        if self._can_split and mask.any():
            self._inner.run(self._inner_call(AHEAD, self.ids(), self._host.upload(mask)))
            self._has_sent = True

    def start(self, ids: Tensor, band_starts: Tensor, is_spoilt: Tensor | None) -> None:
        """Once all rows have come. It waits for no peer."""
        self._ids = ids if is_spoilt is None else ids.masked_fill(is_spoilt, SPOILT)
        self._band_starts = band_starts
        if self._has_sent or (self._can_split and self._call.options.part != WHOLE):
            self._inner.run(self._inner_call(ANNOUNCE if self._has_sent else START, self._ids))
            self._has_sent = True

    def finish(self, extras: Extras = NO_EXTRAS) -> None:
        call = self._inner_call(FINISH if self._has_sent else WHOLE, self._ids)
        call.extras = extras
        self._inner.run(call)
        if not call.options.replays:
            offsets = 2 * call.layout.num_offsets
            self._call.handle[:offsets] = self._handle[:offsets]

    def _inner_call(self, part: int, ids: Tensor, mask: Tensor | None = None) -> Call:
        call, rows, fields, row = self._call, self._rows, self._fields, self._call.format
        options = replace(call.options, part=part, x_pitch=fields.row_bytes, x_scales=None)
        options.band_starts = self._band_starts
        if row.scale_dtype is not None:
            options.x_scales = rows[:, fields.scales].contiguous()
            row = supplied_format(row.dtype, row.width, row.scale_dtype, row.scale_shape)
        weights = (
            rows[:, fields.weights].view(torch.float32).contiguous() if options.weighted else call.weights
        )
        inputs = self._handle, weights, ids, mask
        return Call(
            DISPATCH, len(rows), rows[:, fields.values], row, call.layout, options, NO_EXTRAS, *inputs,
            call.out, call.counts, call.scales,
        )  # fmt: skip


def fan_in(inner: Engine, call: Call, handle: Tensor, tokens: int) -> Tensor:
    """As uint8, the fabric's sum for each of the relay's tokens, or else a row for each of their slots."""
    row, by_fabric = call.format, call.returns_by_rank
    if by_fabric:
        options = Options(presum=call.options.presum)
        own = Call(COMBINE, tokens, call.x, row, call.layout, options, NO_EXTRAS, handle, call.weights)
    else:
        row = supplied_format(torch.uint8, row.value_bytes)
        own = Call(COMBINE, tokens, call.x, row, call.layout, Options(), NO_EXTRAS, handle)
        own.out = inner.outputs.rows((tokens, inner.plan.shapes.top_k, row.width), torch.uint8)
    inner.run(own)
    return as_bytes(own.out)


def live_rows(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    """Those of the slots that have an expert in this fabric. Their known `count` spares the host a look."""
    wanted = torch.arange(1, count + 1, device=ids.device)
    slots = torch.searchsorted((ids.flatten() >= 0).cumsum(0), wanted)
    return rows.index_select(0, slots.clamp_(max=len(rows) - 1))  # a failed dispatch has left any ids
