"""`collective`, groups that span fabrics, and `all_to_all_single`, on fakes of NCCL and HCCL."""

import dataclasses
import os
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fakes.process_groups import ProgramsGroup, pretend
from harness.launch import launch
from harness.ranks import LocalRanks
from harness.rounds import Setup, combine, dispatch, round_trip, together

import ubep
from ubep._alltoall.communicator import Communicator
from ubep.backends.networked import sums

FAST = {"topology": ubep.Topology.cluster(2, 2), "route": "fast"}
MATRIX = np.array([[3, 0, 90, 7], [5, 1, 0, 0], [0, 40, 2, 9], [0, 0, 1, 0]])
SETUP = Setup(num_experts=4, workers=1, topology=ubep.Topology.cluster(2, 1))
INPUTS = SETUP.inputs([4, 3])
every_library = pytest.mark.parametrize("library", ["nccl", "hccl"])


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(size=4) as pool:
        yield pool


def states(device):
    """Once all are past `open`, which a thread may see to."""
    end = time.monotonic() + 20
    while any(each.state == "open" for each in device.process_groups) and time.monotonic() < end:
        time.sleep(0.01)
    return [each.state for each in device.process_groups]


@every_library
@pytest.mark.parametrize("inside", ["cpu", "collective"])
def test_a_buffers_communicator_has_its_timeout_and_ends_with_it(group, library, inside):
    with pretend(library) as device:
        with together(group, dataclasses.replace(SETUP, timeout=5000).buffer(group, inside, "sp")) as ep:
            round_trip(ep, group, INPUTS, "int8")
            assert len(made := device.process_groups.copy()) == 1 + (inside == "collective")  # its fabric's
            assert all(5000 < each.options._timeout.total_seconds() < 3 * 5000 for each in made)
        assert states(device) == ["shut down"] * len(made)
        round_trip(SETUP.buffer(group, inside, "sp"), group, INPUTS)
        assert states(device) == ["shut down"] * 2 * len(made)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_combine_keeps_subnormals(group, dtype):
    setup = dataclasses.replace(SETUP, dtype=dtype)
    inputs = setup.inputs([4, 3])
    inputs.xs = [x * 1e-38 for x in inputs.xs]
    inputs.ids[0][1, 1] = -1
    with pretend("nccl"), setup.buffer(group, "collective", "auto") as ep:
        out = round_trip(ep, group, inputs, identity=True).float().abs()
        assert ((out > 0) & (out < torch.finfo(dtype).tiny)).any()


def test_synchronize_waits_for_the_buffers_own_work_alone(group):
    stuck, ended, reduce = threading.Event(), threading.Event(), sums.reduce
    with pretend("nccl") as device, together(group, SETUP.buffer(group, "collective", "auto")) as ep:
        device.Stream().put(stuck.wait)
        round_trip(ep, group, INPUTS)
        got, slow = dispatch(ep, group, INPUTS), device.Stream()
        with (
            mock.patch.object(
                sums, "reduce", lambda *given: (reduce(*given), slow.sleep(0.2), slow.put(ended.set))
            ),
            mock.patch.object(device, "refusals", []),  # the test's own tensors are another stream's
            device.stream(slow),
        ):
            ep.combine(got.x, got.handle, INPUTS.weights[group.rank])
        ep.synchronize()
        assert ended.is_set()
        combine(ep, group, INPUTS, got)
    stuck.set()


def global_ranks(group):
    with pretend("hccl") as device:
        Communicator(group, torch.device("cpu"), 1.0)
    assert device.world is None
    return device.process_groups[0].options.global_ranks_in_group


@pytest.mark.ranks(4)
def test_hccl_gets_the_members_global_ranks(group):
    members = [[0, 2], [1, 3]][group.rank % 2]
    strided = ubep.init(dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0])
    backwards = group.split(members[::-1])
    assert global_ranks(group) == [0, 1, 2, 3]
    assert global_ranks(strided) == global_ranks(strided.duplicate()) == members
    assert global_ranks(backwards) == members[::-1]
    with mock.patch.object(dist, "is_initialized", return_value=False):
        with mock.patch.dict(os.environ, RANK=str(group.rank)):  # torchrun with no default group
            assert global_ranks(backwards) == members[::-1]
        with mock.patch.dict(os.environ, RANK="0"):  # each was launched alone
            assert global_ranks(backwards) == [0, 1]


def test_under_mpi_the_ranks_are_the_worlds_and_exit_shuts_the_communicator_down():
    program = """
import atexit, ubep
from mpi4py import MPI
from fakes.process_groups import pretend
context = pretend("hccl")
device = context.__enter__()
# As torch_npu's own hook, which shuts the runtime down.
atexit.register(lambda: print(f"<{own.options.global_ranks_in_group} {own.state}>"))
group = ubep.init(MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank))
ep = ubep.Buffer(group, 2, 8, 1, 1, backend="collective")
own = device.process_groups[0]
"""
    done = launch("mpirun", 2, "-c", program)
    assert (done.returncode, done.stdout.count("<[1, 0] shut down>")) == (0, 2), done.stdout + done.stderr


def arguments(rank, width):
    """The output, the input, the split sizes, and what should arrive."""
    rows = [torch.arange(each.sum() * width).view(-1, width) + 10**6 * a for a, each in enumerate(MATRIX)]
    wanted = torch.cat([each.split(sent.tolist())[rank] for each, sent in zip(rows, MATRIX, strict=True)])
    return torch.zeros_like(wanted), rows[rank], MATRIX[:, rank].tolist(), MATRIX[rank].tolist(), wanted


@pytest.mark.ranks(4)
@every_library
def test_calls_on_several_streams_keep_their_order_and_their_memory(group, library):
    with pretend(library) as device:
        programs, calls = ProgramsGroup(device, dist.group.WORLD), []
        for width, delay in [(1, 0), (10, 0.2), (10, 0), (300, 0.1)]:
            with device.stream(stream := device.Stream()):
                output, rows, *splits, wanted = arguments(group.rank, width)
                input = torch.zeros_like(rows)
                stream.sleep(delay)
                input.copy_(rows)
                work = ubep.all_to_all_single(output, input, *splits, programs, True, **FAST)
                calls.append((work, output, wanted))
        for work, output, wanted in calls:
            assert work.wait()
            assert output.equal(wanted)
        assert programs.calls == 0
        del programs
        assert states(device) == ["shut down"]


@pytest.mark.ranks(4)
def test_on_one_server_directly_and_in_a_graph_the_call_is_torchs_own(group):
    with pretend("nccl") as device:
        programs = ProgramsGroup(device, dist.group.WORLD)
        for options, device.capturing in [({}, False), (FAST | {"route": "direct"}, False), (FAST, True)]:
            output, *given, wanted = arguments(group.rank, 2)
            ubep.all_to_all_single(output := output.T.contiguous().T, *given, programs, **options)
            assert output.equal(wanted)
        assert (programs.calls, device.process_groups) == (3, [])
        with pytest.raises(RuntimeError, match="a graph cannot capture"):
            ubep.all_to_all_single(output, *given, group)
