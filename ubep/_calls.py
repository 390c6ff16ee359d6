"""From the arguments of a buffer's methods to a call for its engine, or an error before anything is sent."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ubep._checks import dense, one_of, plain, refuse_overlap, refuse_shape, whole_number, writable
from ubep._results import Dispatched, Handle
from ubep._settings import MOST_ROWS
from ubep.backends._call import (
    COMBINE,
    DISPATCH,
    NO_EXTRAS,
    NO_OPTIONS,
    UNSET,
    Call,
    Extras,
    Options,
    kept_ids,
)
from ubep.backends._choice import Settings
from ubep.backends._engine import Engine
from ubep.backends._formats import (
    BYTE_DTYPES,
    SCALE_DTYPES,
    RowFormat,
    most_payload_bytes,
    row_format,
    supplied_format,
)
from ubep.backends._layouts import (
    LAYOUT_NAMES,
    LAYOUTS,
    PACKED,
    PADDED,
    TOKENS,
    Geometry,
    Layout,
    column_rows,
    trimmed,
    weights_shape,
)
from ubep.backends._outputs import scale_strides

_ID_DTYPES = (torch.int64, torch.int32)
_WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MASK_DTYPES = (torch.bool,)
_numbers = itertools.count(2)  # a compiler takes 0 and 1 for constants


def _make_layout(geometry: Geometry, name: Any, align: Any, max_tokens: Any) -> Layout:
    kind, align, most = (
        LAYOUTS[one_of("layout", name, LAYOUTS)],
        whole_number("align", align),
        geometry.max_tokens,
    )
    if align != 1 and kind != PACKED:
        raise ValueError(f"align={align} is for layout='packed', not {name!r}; leave it out")
    tokens = most if max_tokens is None else whole_number("max_tokens", max_tokens, 0, most)
    shape, capacity = geometry.room(kind, align, tokens)
    if (rows := max(math.prod(shape), capacity)) > MOST_ROWS:
        raise ValueError(
            f"layout={name!r} with align={align} and max_tokens={tokens} needs {rows} rows, "
            f"over the limit of {MOST_ROWS}; lower align or max_tokens"
        )
    return Layout(kind, shape, capacity, tokens, align, geometry.local_experts + 1)


class Calls:
    def __init__(self, settings: Settings, engine: Engine, ranks: int) -> None:
        """`ranks` counts the excluded ones too, so that outputs keep their shapes."""
        self._shapes = shapes = settings.shapes
        self._device, self._dtypes, self._engine = settings.device, (shapes.dtype,), engine
        self._quants = (None, *engine.backend.profile.quants)
        self.plain = row_format(shapes.hidden, shapes.dtype)
        experts = engine.plan.num_local_experts
        is_usual = settings.capacity == shapes.usual_capacity(ranks, shapes.max_tokens)
        slots = shapes.usual_capacity(ranks, 1) // ranks if is_usual else shapes.top_k
        sizes = (shapes.hidden, shapes.top_k, shapes.max_tokens, shapes.dtype)
        self.geometry = Geometry(ranks, experts, *sizes, settings.capacity, slots)
        make = functools.partial(_make_layout, self.geometry)
        self._layouts = functools.lru_cache(maxsize=1024, typed=True)(make)
        self.usual_layout = make("packed", 1, None)
        # Handles hold this and not the buffer, so that they do not keep its windows alive.
        self.owner = next(_numbers)

    def layout(self, name: Any, align: Any, max_tokens: Any) -> Layout:
        is_hashable = (
            type(name) is str and type(align) is int and (max_tokens is None or type(max_tokens) is int)
        )
        return (self._layouts if is_hashable else self._layouts.__wrapped__)(name, align, max_tokens)

    def format(self, quant: str | None, x: Tensor | None = None, scales: Tensor | None = None) -> RowFormat:
        if scales is None or x is None:
            return row_format(self._shapes.hidden, self._shapes.dtype, one_of("quant", quant, self._quants))
        return self._within_limit(supplied_format(x.dtype, x.shape[1], scales.dtype, tuple(scales.shape[1:])))

    def dispatch(
        self,
        x: Any,
        expert_ids: Any,
        mask: Any,
        quant: Any,
        scales: Any,
        layout: Layout,
        extras: Extras = NO_EXTRAS,
    ) -> Call:
        shapes, device = self._shapes, self._device
        if scales is None:
            x, options = dense("x", x, self._dtypes, device), NO_OPTIONS
            shape = x.shape
            if len(shape) != 2 or shape[1] != shapes.hidden:
                refuse_shape("x", x, f"[tokens, {shapes.hidden}]")
        else:
            x, scales = self._supplied(x, scales, quant)
            shape, options = x.shape, Options(x_scales=scales)
        expert_ids = dense("expert_ids", expert_ids, _ID_DTYPES, device)
        tokens = shape[0]
        if tokens > layout.max_tokens:
            remedy = "make a larger buffer" if layout.max_tokens == shapes.max_tokens else "raise that bound"
            raise ValueError(
                f"x has {tokens} tokens but max_tokens={layout.max_tokens}; split the batch, or {remedy}"
            )
        slots = (tokens, shapes.top_k)
        if expert_ids.shape != slots:
            refuse_shape("expert_ids", expert_ids, f"[tokens, top_k] = {list(slots)}")
        if mask is not None:
            mask = dense("mask", mask, _MASK_DTYPES, device, slots[:1], slots)
        row = self.plain if quant is None and scales is None else self.format(quant, x, scales)
        return Call(DISPATCH, tokens, x, row, layout, options, extras, UNSET, None, expert_ids, mask)

    def redispatch(self, x: Any, handle: Handle, scales: Any) -> Call:
        tokens, layout = handle._tokens, handle._layout
        if plain("x", x).shape[:1] != (tokens,):
            refuse_shape("x", x, f"[{tokens}, ...], with a row for each token of the handle's dispatch")
        ids = kept_ids(handle._routing, layout, tokens, self._shapes.top_k)
        call = self.dispatch(x, ids, None, None, scales, layout)
        call.handle, call.options = handle._routing, dataclasses.replace(call.options, replays=True)
        return call

    def add_options(self, call: Call, weights: Any, column_major_scales: Any, out: Any) -> None:
        """To a dispatch or a redispatch."""
        call.options = options = Options() if call.options is NO_OPTIONS else call.options
        if weights is not None:
            slots = (call.num_tokens, self._shapes.top_k)
            call.weights, options.weighted = self._weights(weights, slots, "[tokens, top_k]"), True
        if one_of("column_major_scales", column_major_scales, (False, True)):
            if call.format.scale_dtype is None:
                raise ValueError("column_major_scales=True needs scales; pass quant= or scales=")
            if call.format.scale_shape:
                options.column_rows = column_rows(call.layout.shape, call.format.scale_item_bytes)
        if out is not None:
            self._reuse(call, out)

    def combine(
        self,
        x: Any,
        handle: Any,
        weights: Any,
        presum: Any = False,
        out: Any = None,
        extras: Extras = NO_EXTRAS,
    ) -> Call:
        handle = self.own(handle)
        shapes, layout, tokens = self._shapes, handle._layout, handle._tokens
        x = dense("x", x, self._dtypes, self._device)
        if x.shape != (*layout.shape, shapes.hidden):
            layout = self._trimmed(x, handle, shapes.hidden)
        options = NO_OPTIONS
        if presum is not False and one_of("presum", presum, (False, True)):
            options = Options(presum=True)
        if weights is None:
            pass
        elif layout.kind == TOKENS:
            raise ValueError(
                "a row of the tokens layout stands for all of its token's experts on this rank, so combine "
                "cannot weigh it; apply got.weights in the experts, and pass weights=None"
            )
        elif options is NO_OPTIONS:
            weights = self._weights(weights, (tokens, shapes.top_k), "[tokens, top_k]")
        else:
            whole = handle._layout.shape
            shape = whole if getattr(weights, "shape", None) == whole else layout.shape
            weights = self._weights(weights, shape, "one for each row of x, with presum=True")
        call = Call(COMBINE, tokens, x, self.plain, layout, options, extras, handle._routing, weights)
        if out is not None:
            call.out = writable("out", out, shapes.dtype, self._device, (tokens, shapes.hidden))
            refuse_overlap({"out": call.out}, {"x": x, "weights": weights})
        return call

    def combine_backward(
        self, gradient: Tensor, y: Tensor, handle: Handle, weights: Tensor | None, presum: bool
    ) -> Call:
        """From a combine's arguments, and the gradient of its result."""
        call = self.redispatch(gradient, handle, None)
        options = call.options
        options.zeroes = True
        if y.shape[:-1] != call.layout.shape:
            call.layout = self._trimmed(y, handle, self._shapes.hidden)
        if weights is not None:
            forward = self.combine(y, handle, weights, presum)
            call.weights, options.expert_rows = forward.weights, forward.x
            options.backward, options.presum, options.weighted = True, presum, not presum
        return call

    def collect(self, x: Tensor, handle: Handle, extras: Extras) -> Call:
        layout, width = handle._layout, x.shape[-1]
        if x.shape[:-1] != layout.shape:
            layout = self._trimmed(x, handle, width)
        row = self._within_limit(supplied_format(torch.uint8, width * x.itemsize))
        out = x.new_zeros(handle._tokens, self._shapes.top_k, width)
        return Call(
            COMBINE,
            handle._tokens,
            x.contiguous(),
            row,
            layout,
            NO_OPTIONS,
            extras,
            handle._routing,
            out=out,
        )

    def own(self, handle: Any) -> Handle:
        if not isinstance(handle, Handle):
            raise TypeError(
                f"handle is a {type(handle).__name__}; pass the `.handle` of what dispatch returned"
            )
        if handle._owner != self.owner:
            raise ValueError(
                "the handle is another buffer's, or from before an exclude(); "
                "combine on the buffer that dispatched"
            )
        own: Handle = handle._source or handle
        if type(spec := own._layout) is not Layout and not is_compiling():
            own._layout = self.layout(LAYOUT_NAMES[spec.kind], spec.align, spec.max_tokens)
        return own

    def _supplied(self, x: Any, scales: Any, quant: Any) -> tuple[Tensor, Tensor]:
        if quant is not None:
            raise ValueError(f"scales= says that x is quantised already, so quant={quant!r} must be None")
        x, scales = self._as_bits("x", x, BYTE_DTYPES), self._as_bits("scales", scales, SCALE_DTYPES)
        if (x.requires_grad or scales.requires_grad) and torch.is_grad_enabled():
            raise ValueError(
                "supplied rows and scales carry no gradient; detach them, or let quant= quantise"
            )
        if x.dim() != 2 or not 1 <= x.shape[1] <= self._shapes.hidden:
            refuse_shape("x", x, f"[tokens, 1 to {self._shapes.hidden}]")
        if scales.dim() not in (1, 2) or len(scales) != len(x):
            refuse_shape("scales", scales, f"[{len(x)}] or [{len(x)}, scales of a row]")
        return x, scales

    def _as_bits(self, name: str, given: Any, dtypes: Collection[torch.dtype]) -> Tensor:
        """`dense`, also for the dtypes of one byte that torch cannot copy."""
        tensor = plain(name, given).resolve_conj()
        if tensor.dtype in BYTE_DTYPES and not tensor.is_contiguous():
            tensor = tensor.view(torch.uint8).contiguous().view(tensor.dtype)
        return dense(name, tensor, dtypes, self._device)

    def _within_limit(self, row: RowFormat) -> RowFormat:
        if row.payload_bytes > (most := most_payload_bytes(self._shapes.hidden, self._shapes.dtype)):
            raise ValueError(
                f"a row of {row.value_bytes} bytes with {row.scale_bytes} bytes of scales takes "
                f"{row.payload_bytes}, over this buffer's limit of {most}; "
                "use fewer scales, or a larger hidden"
            )
        return row

    def _weights(self, given: Any, shape: tuple[int, ...], meaning: str) -> Tensor:
        weights = dense("weights", given, _WEIGHT_DTYPES, self._device)
        if weights.shape != shape:
            refuse_shape("weights", weights, f"{meaning} = {list(shape)}")
        return weights if weights.dtype is torch.float32 else weights.float()

    def _trimmed(self, x: Tensor, handle: Handle, width: int) -> Layout:
        """The layout of an `x` without the unused rows at its end, or an error."""
        layout, shape = handle._layout, x.shape
        if layout.kind == PADDED:
            refuse_shape("x", x, f"{[*layout.shape, width]}, as its dispatch returned")
        if len(shape) != 2 or shape[1] != width or shape[0] > layout.num_rows:
            refuse_shape("x", x, f"[{layout.num_rows}, {width}], or only the valid rows of that")
        received = layout.num_offsets and self._engine.read_word(handle._routing, 2 * layout.num_offsets - 2)
        if shape[0] < (received or 0):
            raise ValueError(f"x has {shape[0]} rows but its dispatch received {received}; pass all of them")
        return trimmed(layout, shape[0])

    def _reuse(self, call: Call, out: Any) -> None:
        """Make an earlier result's tensors the call's outputs."""
        if not isinstance(out, Dispatched):
            raise TypeError(f"out is a {type(out).__name__}; pass what an earlier dispatch returned")
        handle, layout, row, options = self.own(out.handle), call.layout, call.format, call.options
        device, top_k = self._device, self._shapes.top_k
        forms = {
            "layout": (handle._layout.kind, layout.kind),
            "scales": (out.scales is None, row.scale_dtype is None),
        }
        if not options.replays:
            forms["weights"] = (handle._weights is not None, options.weighted)
        for name, (had, needed) in forms.items():
            if had != needed:
                raise ValueError(
                    f"out differs from this call's result in its {name}; pass one of the same form"
                )
        call.out = writable("out.x", out.x, row.dtype, device, (*layout.shape, row.width))
        call.counts = writable("out.counts", out.counts, torch.int64, device, (layout.num_offsets - 1,))
        if row.scale_dtype is not None:
            shape = (*layout.shape, *row.scale_shape)
            call.scales = writable(
                "out.scales",
                out.scales,
                row.scale_dtype,
                device,
                shape,
                scale_strides(shape, options.column_rows),
            )
        if not options.replays and handle is out.handle:
            if options.weighted:
                shape = weights_shape(layout.kind, layout.shape, top_k)
                options.out_weights = writable("out.weights", handle._weights, torch.float32, device, shape)
            if layout.kind == TOKENS:
                shape = (layout.num_rows, top_k)
                options.out_ids = writable("out.expert_ids", handle._expert_ids, torch.int64, device, shape)
            if len(handle._routing) >= self._engine.outputs.handle_words(layout):
                call.handle = handle._routing
        written = {
            "x": call.out,
            "scales": call.scales,
            "weights": options.out_weights,
            "expert_ids": options.out_ids,
        }
        read = {
            "x": call.x,
            "scales": options.x_scales,
            "weights": call.weights,
            "expert_ids": call.expert_ids,
        }
        refuse_overlap({f"out.{name}": each for name, each in written.items()}, read)
