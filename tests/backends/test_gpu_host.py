"""The host code of the GPU back ends, and `ubep bench`, through the real binding on the fake.

The fake has no speed, so the bench's times here count kernels.
"""

import contextlib
import runpy
import sys
import time
import types
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch
from fakes.gpu.toolkit import built
from fakes.gpu.torch_cuda import Fake, Place, pretend
from harness import rounds
from harness.launch import launch
from harness.rounds import PROTOCOLS, Setup
from harness.toolchain import ROOT
from suite import test_graphs

import ubep
from ubep import _cli, reference
from ubep._cli.bench import baseline, device, one_device, report
from ubep._cli.bench.measure import measure
from ubep._cli.doctor.trials import alone
from ubep.scheduler._topology import fabrics

MACHINES = {
    "nvlink": [Place(gpu=0), Place(gpu=1)],
    "pcie": [Place(gpu=gpu, nvlink=False) for gpu in range(2)],
    "no peer access": [Place(gpu=gpu, nvlink=False, peer_access=False) for gpu in range(2)],
    "one gpu": [Place(gpus=1)] * 2,
    "two hosts": [Place(0, 1, fabric=True), Place(1, 1, fabric=True)],
}
SCRIPT = runpy.run_path(str(ROOT / "scripts/check_gpu.py"))
SETUP = Setup(4, hidden=100)


@pytest.fixture
def folder(request):
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    return built(parameters.get("vendor", "cuda"))


def on(machine, group, folder, vendor="cuda"):
    return pretend(folder, vendor, MACHINES[machine][group.rank])


def queue_round_trip(ep, group, inputs):
    x, ids, weights = inputs.xs[group.rank], inputs.ids[group.rank], inputs.weights[group.rank]
    got = ep.dispatch(x, ids)
    out = ep.combine(got.x, got.handle, weights)

    def check():
        rounds.check_dispatch(got, group, inputs)
        rounds.assert_same_bits(out, reference.combine(x[:, None].expand(-1, 2, -1), ids >= 0, weights))

    return check


@pytest.mark.parametrize(
    ("vendor", "machine", "protocol", "shared_by"),
    [
        ("cuda", "nvlink", "sp", "cudaIpcOpenMemHandle"),
        ("cuda", "pcie", "tff", "cudaIpcOpenMemHandle"),
        ("cuda", "no peer access", "tff", "cudaHostRegister"),
        ("cuda", "one gpu", "sp", "cudaIpcOpenMemHandle"),
        ("cuda", "two hosts", "sp", "open"),
        ("rocm", "nvlink", "tff", "hipIpcOpenMemHandle"),
        ("rocm", "pcie", "tff", "hipHostRegister"),
    ],
)
def test_each_machine_maps_windows_in_its_way(group, folder, vendor, machine, protocol, shared_by):
    with on(machine, group, folder, vendor) as cuda:
        with SETUP.buffer(group, vendor, "auto") as ep:
            assert (ep.backend, ep.protocol) == (vendor, protocol)
            rounds.round_trip(ep, group, SETUP.inputs([4, 2]), "fp8")
        # The status and this rank's own window are pinned first.
        if group.rank == 1:
            cuda.fake.fail(shared_by.encode(), 2 * shared_by.endswith("HostRegister"))
        with pytest.raises(RuntimeError, match=r"the test made it fail|ImportFromShareableHandle failed"):
            SETUP.buffer(group, vendor, protocol)


def test_staged_rows_count_against_the_free_memory(folder):
    """The fake has 1 GiB, and the window of a lone rank no cells."""
    with (
        pretend(folder, "cuda", Place()),
        pytest.raises(RuntimeError, match=r"of \d MiB, each with 1\d{3} MiB of staged rows"),
    ):
        Setup(4, hidden=32768, max_tokens=32768).buffer(alone(), "cuda", "sp")


def test_hosts_without_the_fabrics_service_are_fabrics_of_their_own(group, folder):
    with pretend(folder, "cuda", Place(host=group.rank)), SETUP.buffer(group, "cuda", "tff") as ep:
        assert len(fabrics(ep._engine.topology)) == 2
        rounds.round_trip(ep, group, SETUP.inputs([3, 2]))


@pytest.mark.parametrize(("vendor", "protocol"), [*(("cuda", each) for each in PROTOCOLS), ("rocm", "tff")])
def test_the_suites_test_of_graphs(group, folder, vendor, protocol):
    with on("nvlink", group, folder, vendor):
        test_graphs.test_a_captured_round_trip_replays_with_new_contents(group, vendor, protocol)
        test_graphs.test_a_graph_sees_a_table_that_came_after_it(group, vendor)


def test_close_waits_for_calls_on_two_streams_and_for_a_late_peer(group, folder):
    with on("nvlink", group, folder) as cuda:
        with SETUP.buffer(group, "cuda", "dc") as ep:
            waits = cuda.fake.waits()
            checks = [queue_round_trip(ep, group, SETUP.inputs([3, 3]))]
            with cuda.stream(cuda.side):
                checks.append(queue_round_trip(ep, group, SETUP.inputs([3, 3], 1)))
            assert cuda.fake.waits() == waits + 1
            assert cuda.fake.select(0) == 0  # the program's device, which is not rank 1's
            time.sleep(0.2 * group.rank)
        for check in checks:
            check()


def test_a_set_up_that_fails_on_one_rank_raises_and_frees_on_all(group, folder):
    steps = ["Malloc", "IpcGetMemHandle", "HostGetDevicePointer", "EventCreateWithFlags", "LaunchKernel"]
    with on("nvlink", group, folder) as cuda:
        SETUP.buffer(group, "cuda", "tff").close()  # the group's first buffer makes the trial
        for step in steps:
            if group.rank == 1:
                cuda.fake.fail(f"cuda{step}".encode(), 0)
            with pytest.raises(RuntimeError, match=f"cuda{step} failed: the test made it fail"):
                SETUP.buffer(group, "cuda", "tff")
            assert cuda.fake.select(0) == 0


def test_the_fake_refuses_what_the_runtime_forbids(folder):
    fake = Fake(folder / "libubep_cuda.so")
    with pytest.raises(AssertionError), pretend(folder, "cuda", Place()):
        fake.misuse()
    assert fake.refusals().decode().splitlines() == [
        "open: a process cannot open its own handle",
        "free: an importer has not closed it",
        "allocate: not allowed during a capture",
    ]


def bench(group, options):
    return measure(group, _cli.parse(f"bench --seconds 0 --experts 4 --top-k 2 {options}".split()))


def test_the_bench_with_ranks_in_one_process(folder, capsys):
    options = "--backend cuda --ranks 2 --shape 2x64 --protocol sp bsp --workers 3"
    with pretend(folder, "cuda", Place(gpus=1)), mock.patch.dict("os.environ"):
        results = bench(ubep.init(), options)
        with pytest.raises(ValueError, match="lower --ranks"):
            bench(ubep.init(), "--backend cuda --ranks 5 --experts 5")
        with (
            mock.patch.object(one_device.KeptCalls, "matches", return_value=False),
            pytest.raises(ubep.CommError, match="wrong results from ubep sp on rank 0"),
        ):
            bench(ubep.init(), options)
    sp, bsp, copy = results["shapes"][0]["contenders"]
    assert (sp["protocol"], bsp["protocol"], copy["name"]) == ("sp", "bsp", "copy")
    # A replay and its eight kernels for four calls, against a replay alone.
    assert (sp["median_us"], sp["copies"], sp["speedup"]) == (2250, 9, {"bsp": 1})
    report.print_table(results)
    assert "2 ranks of 3 workers on one device" in capsys.readouterr().out
    lines, met = SCRIPT["judge"](results)
    assert (lines[-1], met) == ("The target of 3.5 plain copies is MISSED: sp takes 9.00.", False)
    bsp["copies"] = 3.5
    assert SCRIPT["judge"](results)[1]


def test_the_bench_compares_splits_in_one_process(folder):
    with pretend(folder, "cuda", Place(gpus=1)), mock.patch.dict("os.environ"):
        options = "--backend cuda --ranks 2 --shape 2x64 --protocol sp --workers 3 --roles 1,1,2"
        (compared,) = bench(ubep.init(), options)["shapes"][0]["splits"]
    # A replay and its four kernels for four calls.
    assert compared["times"][1] == {
        "roles": [1, 1, 2],
        "dispatch_us": 1250,
        "combine_us": 1250,
        "sum_us": 2500,
    }


def test_the_steps_for_one_card_share_a_deadline():
    assert _cli.parse(SCRIPT["BENCH"].split()[2:]).ranks == 8
    steps = SCRIPT["Steps"]({})
    assert steps.run("good", ["true"])
    assert not steps.run("bad", ["false"])
    assert not steps.run("missing", ["no-such-mpirun"])
    late = SCRIPT["Steps"]({}, seconds=0)
    assert not late.run("slow", ["sleep", "60"])
    assert late.outcomes == {"slow": "FAILED to finish in time"}


def test_the_suite_under_torchrun():
    done = launch("torchrun", 2, ROOT / "scripts/run_suite.py", "simt-sim", "-k", "behind_barriers")
    assert done.returncode == 0, done.stderr
    assert "1 tests passed on the simt-sim back end with 2 ranks." in done.stdout


def plain_deep_ep(group):
    """DeepEP's low-latency calls, as their documentation gives them, in plain torch."""

    def dispatch(x, topk_idx, tokens, experts, use_fp8):
        xs, ids = zip(*group.all_gather((x, topk_idx)), strict=True)
        got = reference.dispatch(xs, ids, experts, group.rank)
        rows = x.new_zeros(len(got.counts), group.size * tokens, x.shape[1])
        rows[torch.arange(rows.shape[1]) < got.counts[:, None]] = got.x
        return rows, got.counts.int(), (got.counts, ids), None, None

    def combine(y, topk_idx, topk_weights, handle):
        counts, ids = handle
        rows = torch.cat(group.all_gather(y[torch.arange(y.shape[1]) < counts[:, None]]))
        rows = rows[torch.cat(ids).flatten().argsort(stable=True).argsort()]
        own = rows.view(group.size, *topk_idx.shape, -1)[group.rank]
        return reference.combine(own, topk_idx >= 0, topk_weights), None, None

    buffer = mock.Mock(low_latency_dispatch=dispatch, low_latency_combine=combine)
    return types.SimpleNamespace(Buffer=mock.Mock(return_value=buffer), __spec__=ModuleSpec("deep_ep", None))


def test_the_bench_on_two_gpus_beside_deep_ep(group, folder):
    options = "--backend cuda --shape 2x64 --protocol tff --workers 3"
    with on("one gpu", group, folder), pytest.raises(ValueError, match=r"take turns.*--ranks"):
        bench(group, options)
    # These processes have a default process group already, so Gloo stands for NCCL.
    with (
        on("nvlink", group, folder),
        mock.patch.dict(sys.modules, deep_ep=plain_deep_ep(group)),
        mock.patch.object(device.Accelerator, "collectives", return_value=contextlib.nullcontext("nccl")),
        mock.patch.object(baseline, "over_default_group", return_value=baseline.over_gloo(group.gloo)),
    ):
        results = bench(group, options)
    contenders = results["shapes"][0]["contenders"]
    assert [each["name"] for each in contenders] == ["ubep", "deepep", "nccl", "copy"]
    assert set(contenders[0]["speedup"]) == {"deepep", "nccl"}
