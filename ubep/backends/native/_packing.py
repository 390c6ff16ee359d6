"""A call and a plan in the terms of the C interface."""

import struct
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor

from ubep import _log
from ubep.backends._abi import DTYPES, constants, ffi
from ubep.backends._call import NO_EXTRAS, NO_OPTIONS, UNSET, Call, Extras, Options
from ubep.backends._formats import row_format
from ubep.backends._layouts import bare_layout
from ubep.scheduler._plan import Plan

_DERIVED = {
    "id_bytes": "0 if (it := call.expert_ids) is None else it.itemsize",
    "mask_width": "0 if (it := call.mask) is None else it.shape[1:].numel()",
}


def _expression(name: str) -> str:
    """The Python that gives this field of ubep_call, from a `Call` named `call`."""
    if name in _DERIVED:
        return _DERIVED[name]
    for path, kind in {"call": Call, "call.options": Options, "call.extras": Extras}.items():
        if hasattr(kind, name):
            annotation = kind.__annotations__.get(name)
            if Tensor in (annotation, *get_args(annotation)):
                return f"0 if (it := {path}.{name}) is None else it.data_ptr()"
            return f"{path}.{name}.packed" if hasattr(annotation, "packed") else f"{path}.{name}"
    raise AttributeError(f"ubep_call has the field {name}, which ubep.backends._call lacks; build ubep again")


def _compile_packer() -> Callable[[Call], bytes]:
    """Generated from the header, because cffi takes eight times as long to fill the struct."""
    fields = {_expression(name): ffi.sizeof(field.type) for name, field in ffi.typeof("ubep_call").fields}
    assert sum(fields.values()) == ffi.sizeof("ubep_call")
    names: dict[str, Any] = {"NO_OPTIONS": NO_OPTIONS, "NO_EXTRAS": NO_EXTRAS}

    def packing(*absent: str) -> str:
        """Most calls have no options or extras, and padding gives their zeros for nothing."""
        kept = [field for field in fields if not any(f"call.{each}." in field for each in absent)]
        codes = (
            f"{size}x" if field not in kept else "Q" if size == 8 else f"{size}s"
            for field, size in fields.items()
        )
        names[name := "_".join(["pack", *absent])] = struct.Struct("".join(codes)).pack
        return f"{name}({', '.join(kept)})"

    def either(*absent: str) -> str:
        return f"({packing('options', *absent)} if call.options is NO_OPTIONS else {packing(*absent)})"

    source = f"lambda call: {either('extras')} if call.extras is NO_EXTRAS else {either()}"
    packer: Callable[[Call], bytes] = eval(source, names)
    return packer


pack_call = _compile_packer()


def copying(operation: int, tensor: Tensor) -> Call:
    """UBEP_PLACE of that tensor, or UBEP_REPORT into it."""
    x, out = (tensor, UNSET) if operation == constants.UBEP_PLACE else (UNSET, tensor)
    form = row_format(1, torch.float32), bare_layout(0, 0), NO_OPTIONS, NO_EXTRAS
    return Call(operation, tensor.nbytes // 4, x, *form, out=out)


def native_plan(plan: Plan) -> Any:
    """The struct's fields are those of the plan, its shapes and its roles that have their names."""
    ends = plan.segment_ends
    values = vars(plan) | vars(plan.shapes) | plan.roles._asdict()
    values |= {
        "num_ranks": plan.num_ranks,
        "num_ids": plan.num_ids,
        "max_local_experts": plan.shapes.most_local_experts(plan.num_ranks),
        "dtype": DTYPES[plan.shapes.dtype],
        "protocol": getattr(constants, f"UBEP_{plan.protocol.upper()}"),
        "segment_ends": ends + ends[-1:] * (constants.UBEP_MAX_SEGMENTS - len(ends)),
        "timeout_ns": round(plan.timeout * 1e9),
        "warning_ns": round(_log.LONG_WAIT * 1e9),
    }
    return ffi.new("ubep_plan*", {name: values[name] for name, _ in ffi.typeof("ubep_plan").fields})
