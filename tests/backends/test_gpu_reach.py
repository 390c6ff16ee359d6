"""What ranks make of GPUs that they cannot see or map, on the fake."""

import contextlib
import os
import re
import warnings
from unittest import mock

import pytest
from fakes.gpu.toolkit import built
from fakes.gpu.torch_cuda import BY_CGROUP, BY_VARIABLE, Place, pretend
from harness import rounds

import ubep
from ubep._cli import doctor
from ubep._cli.doctor import trials
from ubep.backends._registry import BACKENDS
from ubep.scheduler._topology import fabrics

SETUP = rounds.Setup(6, workers=1)
SLURM = r"sees only 1 of the 2 GPUs.*--gpus-per-node.*--gpu-bind=none"
IN_HOST_MEMORY = "^ubep keeps the windows in host memory.*"


@pytest.fixture
def folder(request):
    return built(request.node.callspec.params.get("vendor", "cuda"))


@contextlib.contextmanager
def warns(group, pattern):
    """Once, on rank 0 alone; with no pattern, never."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    texts = [str(each.message) for each in caught]
    assert len(texts) == (pattern is not None and group.rank == 0), texts
    assert all(re.search(pattern, text) for text in texts), texts


def check_round_trip(ep, group):
    rounds.round_trip(ep, group, SETUP.inputs([2] * group.size))


@pytest.mark.parametrize(
    ("vendor", "machine", "variables", "block", "warning"),
    [
        ("cuda", {"hidden": BY_VARIABLE}, {}, 128, None),
        ("cuda", {"hidden": BY_CGROUP}, {}, 0, f"{IN_HOST_MEMORY}cudaIpcOpenMemHandle failed.*{SLURM}"),
        ("cuda", {"peer_access": False, "nvlink": False}, {}, 0, f"{IN_HOST_MEMORY}nvidia-smi topo"),
        ("rocm", {"hidden": BY_VARIABLE}, {"UBEP_XGMI_ATOMIC_BYTES": "64"}, 64, None),
        ("rocm", {"hidden": BY_CGROUP}, {"UBEP_XGMI_ATOMIC_BYTES": "64"}, 0, IN_HOST_MEMORY + SLURM),
        ("rocm", {"hidden": BY_VARIABLE, "nvlink": False}, {}, 0, f"{IN_HOST_MEMORY}FINE_GRAIN_PCIE=1"),
        ("rocm", {"hidden": BY_VARIABLE, "nvlink": False}, {"HSA_FORCE_FINE_GRAIN_PCIE": "1"}, 0, None),
    ],
)
def test_a_trial_decides_where_the_windows_go(group, folder, vendor, machine, variables, block, warning):
    with (
        pretend(folder, vendor, Place(gpu=group.rank, **machine)) as cuda,
        mock.patch.dict(os.environ, variables),
    ):
        with warns(group, warning):
            ep = SETUP.buffer(group, vendor, "tff")
        with ep:
            assert ep._engine.backend.profile.atomic_bytes == block
            assert cuda.fake.imports() == (0 if warning else 1)
            check_round_trip(ep, group)


@pytest.mark.parametrize("step", ["cudaIpcGetMemHandle", "cudaIpcOpenMemHandle"])
def test_one_ranks_failure_decides_for_all_and_is_not_kept(group, folder, step):
    with pretend(folder, "cuda", Place(gpu=group.rank)) as cuda:
        if group.rank == 1:
            cuda.fake.fail(step.encode(), 0)
        for warning in (f"{IN_HOST_MEMORY}on rank 1, {step} failed", None):
            with warns(group, warning), SETUP.buffer(group, "cuda", "tff"):
                assert cuda.fake.imports() == (0 if warning else 1)


@pytest.mark.ranks(3)
def test_an_nvlink_domain_that_fails_its_trial_falls_apart_into_hosts(group, folder):
    with pretend(folder, "cuda", Place(*divmod(group.rank, 2), fabric=True, hidden=BY_CGROUP)):
        with warns(group, f"^ubep goes between hosts over the network.*{SLURM}.*in host memory"):
            ep = SETUP.buffer(group, "cuda", "tff")
        with ep:
            assert fabrics(ep._engine.topology) == [[0, 1], [2]]
            check_round_trip(ep, group)
        with pytest.raises(ValueError, match="ranks 0 and 2 in one fabric"), warns(group, SLURM):
            rounds.Setup(6, topology=ubep.Topology.cluster(1, 3)).buffer(group, "cuda", "tff")


@pytest.mark.parametrize(
    ("vendor", "containers", "warning"),
    [("cuda", False, SLURM), ("rocm", True, "ranks 0 and 1 over the network.*in one container")],
)
def test_the_doctor_shows_the_warning(group, folder, vendor, containers, warning):
    place = Place(gpu=group.rank, hidden=BY_CGROUP, container=group.rank * containers)
    with (
        pretend(folder, vendor, place),
        mock.patch.object(trials, "FOLDER", folder),
        mock.patch.object(trials, "_in_a_child", lambda trial, own: trial(own)),
    ):
        summary = doctor._summary(trials.examine(group, BACKENDS[vendor]), ["host"] * 2)
    assert summary["usable"], summary["problem"]
    assert re.search(warning, summary["warning"])
    assert summary["ranks"][0]["unreachable"] == [1] * containers
