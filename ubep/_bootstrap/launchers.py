"""The channel to the ranks that work together, however they were started."""

from __future__ import annotations

import functools
import os
import sys
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch.distributed import HashStore, Store, rendezvous  # type: ignore[attr-defined]

from ubep._bootstrap.channels import SETUP_TIMEOUT, Channel
from ubep._bootstrap.mpi import MpiChannel
from ubep._bootstrap.store import StoreChannel

if TYPE_CHECKING:
    from mpi4py import MPI


def given_channel(given: Any) -> Channel:
    if isinstance(given, dist.ProcessGroup):
        return StoreChannel(given.get_group_store(), given.rank(), given.size())
    mpi = sys.modules.get("mpi4py.MPI")
    is_comm = mpi is not None and isinstance(given, mpi.Comm)
    if (is_comm and not given) or (isinstance(given, int) and given == dist.GroupMember.NON_GROUP_MEMBER):
        raise ValueError(
            "this process is not a member of the given communicator or process group, or it was "
            "freed; call ubep.init on its members only"
        )
    if not is_comm:
        raise TypeError(
            "ubep.init takes an mpi4py communicator, a torch.distributed process group or nothing, "
            f"not {given!r}"
        )
    if given.Is_inter():
        raise TypeError("ubep.init cannot use an intercommunicator; pass the result of its Merge()")
    return MpiChannel(given)


class _Launcher(NamedTuple):
    """The environment variables in which a launcher tells a process its place."""

    size: str
    rank: str


_TORCH = _Launcher("WORLD_SIZE", "RANK")
_MPI = (
    _Launcher("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    _Launcher("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    _Launcher("PMI_SIZE", "PMI_RANK"),
)
# Not SLURM_NTASKS: a batch script has that too, and a plain `python` in it is alone.
_SLURM = _Launcher("SLURM_STEP_NUM_TASKS", "SLURM_PROCID")


def launched_channel() -> Channel:
    mpi_launcher = next((each for each in _MPI if (_number(each.size) or 1) > 1), None)
    if dist.is_initialized():
        _check_size(dist.get_world_size(), mpi_launcher, "torch's default process group has")
        return given_channel(dist.group.WORLD)
    size, rank = _number(_TORCH.size), _number(_TORCH.rank)
    if size is not None and rank is not None:
        _check_size(size, mpi_launcher, "WORLD_SIZE gives")
        _check_rank(rank, size, mpi_launcher)
        return StoreChannel(_torchrun_store() if size > 1 else HashStore(), rank, size)
    # PMIx launchers give no size, and a launcher unknown here shows only in MPI itself.
    mpi = sys.modules.get("mpi4py.MPI")
    running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    if mpi_launcher or running or (_number(_SLURM.size) or 1) > 1 or os.environ.get("PMIX_RANK"):
        return MpiChannel(_mpi_world(mpi_launcher))
    if size not in (None, 1) or rank not in (None, 0):
        given, missing = _TORCH if rank is None else reversed(_TORCH)
        raise RuntimeError(
            f"{given}={os.environ[given]} is set but {missing} is not; start the ranks with torchrun "
            f"or mpirun, or unset {given} to run alone"
        )
    return lone_channel()


def lone_channel() -> Channel:
    return StoreChannel(HashStore(), 0, 1)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise RuntimeError(f"{variable}={text!r} is not a whole number; correct or unset it")
    return int(text) if text else None


def _check_size(found: int, mpi_launcher: _Launcher | None, finder: str, remedy: str = "") -> None:
    """Refuse a group that is not the one that the innermost launcher started."""
    claims = [_TORCH.size]
    # mpirun or srun may start one torchrun on each host, and srun one mpirun proxy or one script
    # that spawns the ranks. Then the outer launcher's size counts hosts.
    if not dist.is_torchelastic_launched():
        if mpi_launcher:
            claims.append(mpi_launcher.size)
        elif (_number(_SLURM.size) or 1) > found:
            claims.append(_SLURM.size)
    for variable in claims:
        if _number(variable) not in (None, found):
            raise RuntimeError(
                f"{variable}={os.environ[variable]}, but {finder} {found} rank{'s' * (found != 1)}. "
                f"{remedy}If the variable is left over from another job, unset it; to choose the "
                "ranks yourself, pass ubep.init a communicator or process group"
            )


def _check_rank(rank: int, size: int, mpi_launcher: _Launcher | None) -> None:
    if rank >= size:
        raise RuntimeError(f"RANK={rank} must be less than WORLD_SIZE={size}; correct or unset both")
    nested = dist.is_torchelastic_launched()
    if mpi_launcher and not nested and _number(mpi_launcher.rank) not in (None, rank):
        raise RuntimeError(
            f"RANK={rank}, but {mpi_launcher.rank}={os.environ[mpi_launcher.rank]}; "
            "unset RANK and WORLD_SIZE under mpirun"
        )


@functools.cache
def _torchrun_store() -> Store:
    """Meet as torch does, but leave its default process group for the program to initialise.

    The store is kept for good, because without torchrun's agent rank 0 is its server.
    """
    for variable in ("MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(variable):
            raise RuntimeError(
                f"RANK and WORLD_SIZE are set but {variable} is not; start the ranks with torchrun, "
                "or set MASTER_ADDR and MASTER_PORT to rank 0's host and a free port"
            )
    store: Store = next(rendezvous("env://", timeout=timedelta(seconds=SETUP_TIMEOUT)))[0]
    return store


def _mpi_world(mpi_launcher: _Launcher | None) -> MPI.Intracomm:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI library
        raise RuntimeError(
            f"this process was started by mpirun or srun, but mpi4py does not load ({error}); "
            "run `pip install mpi4py`, or start the ranks with torchrun"
        ) from error
    world = MPI.COMM_WORLD
    finder = f"mpi4py's MPI library ({MPI.get_vendor()[0]}) finds"
    remedy = "Start the ranks with that library's own mpirun, srun's matching --mpi option, or torchrun. "
    _check_size(world.size, mpi_launcher, finder, remedy)
    if (_number("PMIX_RANK") or 0) >= world.size:
        raise RuntimeError(f"PMIX_RANK={os.environ['PMIX_RANK']}, but {finder} only {world.size}. {remedy}")
    if world.size > 1:
        _abort_after_uncaught_exception()
    return world


@functools.cache
def _abort_after_uncaught_exception() -> None:
    """End the job when one rank crashes, which would else wait in MPI_Finalize for ranks that wait for it."""
    from mpi4py.run import set_abort_status

    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        set_abort_status(error)
        previous(kind, error, traceback)

    sys.excepthook = hook
