"""Finding and loading a back end's library, and asking it about a device."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ubep.backends._abi import FOLDER, ffi
from ubep.backends._runtimes import selected
from ubep.scheduler._devices import PROFILES, Profile
from ubep.scheduler._topology import Location


@dataclass(frozen=True)
class Backend:
    name: str
    device_type: str  # of its tensors
    profile: Profile
    needs: str  # to be built
    runtime: str | None = None  # whose streams queue its calls; with None a call returns when it is done


BACKENDS = {
    "cpu": Backend("cpu", "cpu", PROFILES["cpu"], "Linux and a C++17 compiler"),
    "ascend": Backend(
        "ascend", "npu", PROFILES["ascend"], "CANN 8.5 or later, with its set_env.sh sourced", "npu"
    ),
    "cuda": Backend("cuda", "cuda", PROFILES["gpu"], "the CUDA toolkit, with nvcc on PATH", "cuda"),
    "rocm": Backend("rocm", "cuda", PROFILES["gpu"], "ROCm's compiler and its HIP runtime", "rocm"),
    "ascend-sim": Backend("ascend-sim", "cpu", PROFILES["ascend"], "Linux and a C++17 compiler"),
    "simt-sim": Backend("simt-sim", "cpu", PROFILES["gpu"], "Linux and a C++17 compiler"),
}


def backend_for(name: str, device_type: str) -> Backend | None:
    """The back end of that name or, for `auto`, the one that serves such tensors."""
    if name in BACKENDS:
        return BACKENDS[name]
    # torch calls AMD's GPUs "cuda" too.
    other_vendor = "cuda" if torch.version.hip else "rocm"
    serving = (each for each in BACKENDS.values() if each.device_type == device_type)
    return next((each for each in serving if each.name != other_vendor), None)


# It has no library, and serves every device. Its plans take their formats from the CPU's profile.
COLLECTIVE = Backend("collective", "cpu", PROFILES["cpu"], "torch.distributed")


def every_backend() -> dict[str, Backend]:
    return {**BACKENDS, COLLECTIVE.name: COLLECTIVE}


class Device(NamedTuple):
    """A ubep_device that can travel between ranks."""

    fabric: int
    server: int
    package: int
    die: int
    process: int
    free_bytes: int
    num_workers: int
    name: bytes
    longest_wait_ns: int = 0
    workers_per_sm: int = 0
    atomic_bytes: int = 0
    peer_access: int = 0

    @property
    def location(self) -> Location:
        return Location(self.fabric, self.server, self.package)


@functools.cache
def load(backend: Backend) -> Any:
    path = FOLDER / f"libubep_{backend.name.replace('-', '_')}.so"
    if not path.exists():
        how = f" with UBEP_BACKENDS={backend.name}" if backend.runtime else ""
        raise RuntimeError(
            f"the {backend.name} back end is not built; it needs {backend.needs}, "
            f"and ubep installed again{how}"
        )
    try:
        return ffi.dlopen(str(path))
    except OSError as error:
        raise RuntimeError(
            f"the {backend.name} back end is built but does not load; it needs {backend.needs} ({error})"
        ) from error


def check(library: Any, status: int) -> None:
    if status != 0:
        raise RuntimeError(ffi.string(library.ubep_error()).decode())


def describe(backend: Backend, device: torch.device) -> Device:
    library = load(backend)
    found = ffi.new("ubep_device*")
    with selected(backend.runtime, device) as index:
        check(library, library.ubep_describe(index, found))
    numbers = {field: getattr(found, field) for field in Device._fields if field != "name"}
    return Device(**numbers, name=ffi.string(found.name))
