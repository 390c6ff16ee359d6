"""torch's module for an accelerator, such as `torch.npu`, which owns its devices and streams."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch


def runtime(name: str) -> Any:
    """`name` is a device type whose support for torch comes in the package `torch_<name>`."""
    package = f"torch_{name}"
    try:
        module = getattr(importlib.import_module(package), name)
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"device={name!r} needs {package}, which does not load ({error}); install the release of "
            f"{package} for torch {torch.__version__}, and source CANN's set_env.sh"
        ) from error
    if not module.is_available():
        raise RuntimeError(
            f"{package} finds no device; check the driver with `npu-smi info`, and ASCEND_RT_VISIBLE_DEVICES"
        )
    return module


def refuse_in_capture(module: Any, action: str) -> None:
    if module.is_current_stream_capturing():
        raise RuntimeError(f"{action} waits for the device; call it before or after the graph capture")


@contextlib.contextmanager
def selected(name: str | None, device: torch.device) -> Iterator[int]:
    """Make a device current for the native library, yield its index, and restore the program's own."""
    if name is None:
        yield device.index or 0
        return
    module = runtime(name)
    index = module.current_device() if device.index is None else device.index
    with module.device(index):
        torch.empty(1, device=device)  # torch_npu may open a device only at its first use
        yield index
