"""Barrier-free expert-parallel dispatch and combine for mixture-of-experts models."""

import importlib
from types import ModuleType

from ubep._errors import CommError
from ubep._version import __version__

# `ubep doctor` must start where torch does not, to say why. Everything else raises this at its first use.
_torch_error: Exception | None = None
try:
    importlib.import_module("torch")
except Exception as error:
    _torch_error = error
else:
    from ubep import reference, scheduler
    from ubep._alltoall.op import all_to_all
    from ubep._alltoall.single import all_to_all_single
    from ubep._buffer import Buffer, Dispatched, Handle, Started, Stats
    from ubep._group import Group, init
    from ubep.scheduler import Topology

__all__ = [
    "Buffer",
    "CommError",
    "Dispatched",
    "Group",
    "Handle",
    "Started",
    "Stats",
    "Topology",
    "__version__",
    "all_to_all",
    "all_to_all_single",
    "init",
    "reference",
    "scheduler",
]


def __getattr__(name: str) -> ModuleType:
    if _torch_error is not None and name in (*__all__, "cann", "deep_ep", "hf"):
        raise _torch_error
    # Adapters import the libraries that they adapt, so they load on first use.
    if name in ("cann", "deep_ep", "hf"):
        return importlib.import_module(f"ubep.{name}")
    raise AttributeError(f"module 'ubep' has no attribute {name!r}")
