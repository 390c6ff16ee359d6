"""Mistakes that the host can see raise before anything is sent."""

import os
import re
from unittest import mock

import pytest
import torch
from harness.rounds import Setup, dispatch, round_trip

import ubep
from ubep import _settings
from ubep.backends._registry import BACKENDS
from ubep.backends.native._library import load
from ubep.backends.native._packing import native_plan
from ubep.scheduler._devices import PROFILES
from ubep.scheduler._plan import Choices, Shapes, make_plan

SETTINGS = {"num_experts": 4, "hidden": 8, "top_k": 2, "max_tokens": 4}
X, IDS = torch.zeros(3, 8, dtype=torch.bfloat16), torch.zeros(3, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"num_experts": 2049}, ValueError, "num_experts=2049 is over the limit; use at most 2048"),
        ({"num_experts": 2050}, ValueError, "num_experts=2050 is over the limit; use at most 2048"),
        ({"hidden": 0}, ValueError, "hidden=0 must be at least 1"),
        ({"hidden": 8.0}, TypeError, "hidden=8.0 must be an integer"),
        ({"top_k": 33}, ValueError, "top_k=33 is over the limit; use at most 32"),
        ({"max_tokens": 10**12}, ValueError, "use at most 65536"),
        ({"dtype": torch.int8}, ValueError, "dtype=torch.int8 must be one of torch.bfloat16"),
        ({"protocol": "fast"}, ValueError, "protocol='fast' must be one of 'auto', 'tff'"),
        ({"backend": "tpu"}, ValueError, "backend='tpu' must be one of 'auto', 'cpu'"),
        ({"device": "meta"}, ValueError, "does not serve device='meta'"),
        ({"timeout": 0}, ValueError, "timeout=0 must be above 0"),
        ({"timeout": "1"}, TypeError, "timeout='1' must be a number"),
        ({"timeout": float("inf")}, ValueError, "timeout=inf must be above 0 and at most"),
        ({"workers": 10**6}, ValueError, "workers=1000000 is over the limit"),
        ({"roles": (1, 1)}, ValueError, "roles=(1, 1) must be 'auto', or the counts (metadata, senders, re"),
        ({"roles": (1, 0, 1)}, ValueError, "roles=(1, 0, 1) must be 'auto', or"),
        ({"roles": (1, 1.0, 1)}, TypeError, "roles=(1, 1.0, 1) must be 'auto', or"),
        ({"roles": 3}, TypeError, "roles=3 must be 'auto', or"),
        ({"roles": [1, 2, 1]}, ValueError, "roles=(1, 2, 1) needs 2 workers, but there are 1; lower its"),
        ({"topology": ubep.Topology.cm384(4)}, ValueError, "topology has 4 ranks but the group has 2"),
        ({"hidden": 16}, ValueError, "rank 0 has hidden=8 but rank 1 has hidden=16"),
        ({"dtype": torch.float16}, ValueError, "dtype=torch.bfloat16 but rank 1 has dtype=torch.float16"),
        ({"max_tokens": 5}, ValueError, "rank 0 has max_tokens=4 but rank 1 has max_tokens=5"),
        ({"top_k": 1}, ValueError, "rank 0 has top_k=2 but rank 1 has top_k=1"),
        ({"num_experts": 6}, ValueError, "rank 0 has num_experts=4 but rank 1 has num_experts=6"),
        ({"backend": "collective"}, ValueError, "backend='auto' but rank 1 has backend='collective'"),
        ({"route": "direct"}, ValueError, "rank 0 has route='auto' but rank 1 has route='direct'"),
        (
            {"topology": ubep.Topology.cm384(2)},
            ValueError,
            "rank 0 has topology=None but rank 1 has topology=<",
        ),
        ({"hidden": 2**17 + 1}, ValueError, "hidden=131073 is over the limit; use at most 131072"),
        ({"protocol": "dc"}, ValueError, "rank 0 has protocol='auto' but rank 1 has protocol='dc'"),
    ],
)
def test_one_ranks_bad_setting_raises_on_every_rank(group, changed, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ubep.Buffer(group, **SETTINGS | (changed if group.rank == 1 else {}))


def test_the_variable_sets_roles_unless_an_argument_does(group):
    def roles(text, **given):
        with (
            mock.patch.dict(os.environ, UBEP_ROLES=text),
            ubep.Buffer(group, **SETTINGS, workers=3, **given) as ep,
        ):
            return ep.roles

    assert roles(" 3, 1, 2 ")._asdict() == {"metadata": 3, "senders": 1, "reorderers": 2}
    assert roles("3,1,2", roles="auto") == roles("AUTO") == roles("") != (3, 1, 2)
    assert roles("", protocol="bsp") == (3, 3, 3)
    for text, message in [
        ("3/1/2", "UBEP_ROLES='3/1/2' must be auto, or three"),
        ("4,1,1", "UBEP_ROLES set this"),
    ]:
        with pytest.raises(ValueError, match=message):
            roles(text)


def test_ranks_with_different_versions_are_told_both(group):
    with (
        mock.patch.object(_settings, "__version__", f"0.{group.rank}"),
        pytest.raises(ValueError, match=re.escape("rank 0 has version='0.0' but rank 1 has version='0.1'")),
    ):
        ubep.Buffer(group, **SETTINGS)


def test_too_many_ranks_are_refused():
    with pytest.raises(ValueError, match=r"group\.size=1025 is over the limit; use at most 1024"):
        _settings.check_shapes(1025, 1025, 8, 1, 1, torch.bfloat16)


def test_a_window_of_terabytes_is_sized_exactly():
    ranks, tokens, top_k, row = 768, 65536, 32, 131072 * 4
    shapes = Shapes(num_experts=768, hidden=131072, top_k=top_k, max_tokens=tokens, dtype=torch.float32)
    plan = make_plan(
        0, ubep.Topology.cm384(ranks), shapes, PROFILES["ascend"], Choices("sp", "natural", 48, 1.0)
    )
    header = -(-(32 + 4 * (8 + tokens * (4 + top_k))) // 512) * 512
    cells = 2 * (ranks + top_k) * tokens
    expected = (2 + ranks) * 512 + 2 * ranks * header + cells * (512 + row)
    assert load(BACKENDS["ascend-sim"]).ubep_window_bytes(native_plan(plan)) == expected > 2**45


def test_windows_larger_than_memory_are_refused(group):
    with pytest.raises(RuntimeError, match=r"windows of \d+ MiB exceed .* lower max_tokens"):
        ubep.Buffer(group, 32, hidden=131072, top_k=32, max_tokens=65536, dtype=torch.float32)


@pytest.mark.parametrize("kind", ["cpu", "ascend-sim", "simt-sim", "collective"])
def test_bad_arguments_leave_the_buffer_usable(group, kind):
    setup = Setup(num_experts=4)
    inputs = setup.inputs([3, 3])
    with setup.buffer(group, kind, "tff") as ep, setup.buffer(group, "cpu", "tff") as other:
        got, foreign, weights = dispatch(ep, group, inputs), dispatch(other, group, inputs), torch.ones(3, 2)
        mistakes = [
            (ep.dispatch, (X.float(), IDS), TypeError, "x is torch.float32; convert it to torch.bfloat16"),
            (ep.dispatch, (X.tolist(), IDS), TypeError, "x is a list"),
            (ep.dispatch, (X[:, :7], IDS), ValueError, "x has shape [3, 7]; it must be [tokens, 8]"),
            (ep.dispatch, (X[None], IDS), ValueError, "x has shape [1, 3, 8]"),
            (ep.dispatch, (X.repeat(2, 1), IDS.repeat(2, 1)), ValueError, "6 tokens but max_tokens=4"),
            (ep.dispatch, (X.to("meta"), IDS), ValueError, "x is on meta but the buffer is on cpu"),
            (ep.dispatch, (X, IDS[:2]), ValueError, "expert_ids has shape [2, 2]"),
            (ep.dispatch, (X, IDS.short()), TypeError, "expert_ids is torch.int16"),
            (ep.dispatch, (X, IDS, IDS), TypeError, "mask is torch.int64; convert it to torch.bool"),
            (ep.dispatch, (X, IDS, IDS[0] > 0), ValueError, "mask has shape [2]; it must be [3] or [3, 2]"),
            (ep.dispatch, (X, IDS, None, "int4"), ValueError, "quant='int4' must be one of None, 'int8'"),
            (ep.combine, (got.x, got, weights), TypeError, "handle is a Dispatched"),
            (ep.combine, (got.x, foreign.handle, weights), ValueError, "another buffer's"),
            (
                ep.combine,
                (got.x[:1], got.handle, weights),
                ValueError,
                "x has 1 rows but its dispatch received",
            ),
            (ep.combine, (got.x.repeat(2, 1), got.handle, weights), ValueError, "x has shape [32, 8]"),
            (ep.combine, (got.x.half(), got.handle, weights), TypeError, "x is torch.float16"),
            (ep.combine, (got.x, got.handle, weights.T), ValueError, "weights has shape [2, 3]"),
        ]
        # Only one rank makes them, so a call that sent anything would put the ranks out of step.
        for method, arguments, error, message in mistakes * group.rank:
            with pytest.raises(error, match=re.escape(message)):
                method(*arguments)
        round_trip(ep, group, inputs)


def test_a_process_group_needs_init_first():
    with pytest.raises(TypeError, match=r"pass it through ubep\.init"):
        ubep.Buffer(None, **SETTINGS)


def test_buffers_work_in_and_out_of_inference_mode():
    setup, group = Setup(num_experts=4, hidden=8192, max_tokens=8), ubep.init()
    with torch.inference_mode():
        ep = setup.buffer(group, "cpu", "auto")
        round_trip(ep, group, setup.inputs([8]))
    with ep:
        round_trip(ep, group, setup.inputs([8])).add_(1)
