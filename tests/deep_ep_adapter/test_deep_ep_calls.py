"""What does not depend on the back end: signatures, mistakes, late peers, events and graphs."""

import inspect
import os
from unittest import mock

import pytest
import torch
from fakes.gpu.toolkit import built
from fakes.gpu.torch_cuda import Place, pretend
from harness.rounds import assert_same_bits
from test_deep_ep import HIDDEN, LOCAL, Batch, serving

import ubep
from ubep import _cli, deep_ep
from ubep._cli.bench.measure import measure
from ubep.deep_ep import Buffer, ElasticBuffer, _ascend, _counts, _events, _windows

STREAM = "previous_event=None, async_finish=False, allocate_on_comm_stream=False"
STREAM2 = (
    "previous_event=None, previous_event_before_epilogue=None, async_with_compute_stream=False, "
    "allocate_on_comm_stream=False"
)
DISPATCH = (
    "x, handle=None, num_tokens_per_rank=None, num_tokens_per_rdma_rank=None, is_token_in_rank=None, "
    "num_tokens_per_expert=None, topk_idx=None, topk_weights=None, expert_alignment=1, num_worst_tokens=0, "
    f"config=None, {STREAM}"
)
COMBINE = f"x, handle, topk_weights=None, bias=None, config=None, {STREAM}"
LOW = "x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, cumulative_local_expert_recv_stats=None"
FP8, ENDING = "use_fp8=True, round_scale=False, use_ue8m0=False", "async_finish=False, return_recv_hook=False"
SIGNATURES = {
    Buffer.dispatch: DISPATCH,
    Buffer.combine: COMBINE,
    Buffer.low_latency_dispatch: f"{LOW}, dispatch_wait_recv_cost_stats=None, {FP8}, {ENDING}, **forks",
    Buffer.low_latency_combine: "x, topk_idx, topk_weights, handle, use_logfmt=False, zero_copy=False, "
    f"{ENDING}, out=None, combine_wait_recv_cost_stats=None, **forks",
    ElasticBuffer.dispatch: "x, topk_idx=None, topk_weights=None, "
    "cumulative_local_expert_recv_stats=None, num_experts=None, num_max_tokens_per_rank=None, "
    f"expert_alignment=None, num_sms=0, num_qps=0, {STREAM2}, handle=None, do_handle_copy=True, "
    "do_cpu_sync=None, do_expand=False, do_zero_padding=False, use_tma_aligned_col_major_sf=False",
    ElasticBuffer.combine: f"x, handle, topk_weights=None, bias=None, num_sms=0, num_qps=0, {STREAM2}",
    _ascend.Buffer.dispatch: f"{DISPATCH}, dispatch_wait_recv_cost_stats=None, quant_mode=None",
    _ascend.Buffer.combine: f"{COMBINE}, combine_send_cost_stats=None",
    _ascend.Buffer.low_latency_dispatch: f"{LOW}, {FP8}, use_mxfp4=False, {ENDING}, topk_weights=None, "
    "quant_mode=None",
    _ascend.Buffer.low_latency_combine: "x, topk_idx, topk_weights, handle, zero_copy=False, "
    f"{ENDING}, out=None",
}


def low_latency(buffer, batch, most=4, **options):
    return buffer.low_latency_dispatch(batch.x, batch.ids, most, batch.experts, use_fp8=False, **options)


def test_arguments_have_deep_eps_order_and_defaults():
    for function, expected in SIGNATURES.items():
        _, *arguments = inspect.signature(function).parameters.values()
        assert ", ".join(str(each.replace(annotation=each.empty)) for each in arguments) == expected


def test_what_is_missing_is_refused_by_name():
    group, stats = ubep.init(), torch.zeros(1)
    batch = Batch(group, "cpu")
    v1, v2, ascend = (
        Buffer(group, use_fabric=True),
        ElasticBuffer(group),
        _ascend.Buffer(group),
    )
    combine = lambda **options: v1.low_latency_combine(None, None, None, None, **options)  # noqa: E731
    for name, call in {
        "dispatch_wait_recv_cost_stats": lambda: low_latency(v1, batch, dispatch_wait_recv_cost_stats=stats),
        "use_nvfp4": lambda: low_latency(v1, batch, use_nvfp4=True),
        "use_logfmt": lambda: combine(use_logfmt=True),
        "src_signals": lambda: combine(overlap=False, src_signals=stats),
        "num_cpu_bytes": lambda: ElasticBuffer(group, num_cpu_bytes=1),
        "engram_fetch": v2.engram_fetch,
        "all_gather": v2.all_gather,
        "fused_deep_moe": ascend.fused_deep_moe,
        "handle=": lambda: ascend.dispatch(batch.x, handle=()),
        "mx_fp8_e4m3": lambda: low_latency(ascend, batch, quant_mode="mx_fp8_e4m3"),
        "use_mxfp4": lambda: low_latency(ascend, batch, use_mxfp4=True),
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            call()
    shared = mock.patch.dict(os.environ, MOE_SHARED_EXPERT_RANK_NUM="1")
    with shared, pytest.raises(NotImplementedError, match="MOE_SHARED_EXPERT_RANK_NUM=1"):
        _ascend.Buffer(group)
    assert not hasattr(deep_ep, "HybridEPBuffer")
    assert not hasattr(v1, "low_latency_dispatch_fp4")


def test_a_mistake_on_one_rank_leaves_the_buffer_usable(group):
    batch = Batch(group, "cpu")
    with serving(group, "cpu") as buffer:
        given = batch.routing(buffer)
        x, _, _, _, handle, _ = buffer.dispatch(batch.x, **given)
        y, _, low, _, _ = low_latency(buffer, batch)
        dispatch = lambda x=batch.x, **changes: buffer.dispatch(x, **given | changes)  # noqa: E731
        mistakes = {
            "x is torch.float64": lambda: dispatch(batch.x.double()),
            "one byte": lambda: dispatch((batch.x, batch.weights)),
            "topk_idx has shape": lambda: dispatch(batch.x[:1]),
            "topk_weights has shape": lambda: dispatch(topk_weights=batch.weights[:, :1]),
            "both or neither": lambda: dispatch(topk_weights=None),
            "num_experts=3": lambda: dispatch(num_tokens_per_expert=torch.zeros(3)),
            "leave out topk_idx": lambda: dispatch(handle=handle),
            "as in the handle's": lambda: buffer.dispatch(batch.x[:1], handle),
            "handle is a LowLatencyHandle": lambda: buffer.combine(x, low),
            "bias has shape": lambda: buffer.combine(x, handle, bias=batch.x[:1]),
            "pass all of them": lambda: buffer.combine(x[:1], handle),
            "max_tokens=2": lambda: low_latency(buffer, batch, 2),
            "x is a list": lambda: buffer.low_latency_dispatch([], batch.ids, 4, 4),
            "x has shape": lambda: buffer.low_latency_dispatch(batch.x[0], batch.ids, 4, 4),
            "round_scale=True": lambda: buffer.low_latency_dispatch(batch.x, batch.ids, 4, 4, use_ue8m0=True),
            "exclude each other": lambda: low_latency(
                buffer, batch, async_finish=True, return_recv_hook=True
            ),
            "no argument 'use_pf8'": lambda: low_latency(buffer, batch, use_pf8=True),
            "fill it first": lambda: buffer.low_latency_combine(y, None, batch.weights, low, zero_copy=True),
        }
        for text, mistake in mistakes.items() if group.rank else ():
            with pytest.raises((TypeError, ValueError), match=text):
                mistake()
        assert_same_bits(dispatch()[0], x)
        assert low_latency(buffer, batch)[1].tolist() == batch.counts
    with pytest.raises(ValueError, match="destroyed"):
        dispatch()


def test_ranks_that_disagree_all_raise(group):
    batch = Batch(group, "cpu")
    with serving(group, "cpu") as buffer:
        given = batch.routing(buffer)
        with pytest.raises(ValueError, match="rank 0 has hidden=24 but rank 1 has hidden=23"):
            buffer.dispatch(batch.x[:, group.rank :], **given)
        with pytest.raises(ValueError, match="over num_worst_tokens=1"):
            buffer.dispatch(batch.x, num_worst_tokens=1, **given)
        x, _, handle, _, _ = low_latency(buffer, batch)
        buffer.low_latency_combine(x, batch.ids, batch.weights, handle)
        with pytest.raises(ubep.CommError, match="make a new deep_ep buffer"):
            low_latency(buffer, batch, 4 + group.rank)


@pytest.mark.ranks(3)
def test_routing_by_rank_alone_with_more_ranks_than_slots(group):
    batch = Batch(group, "cpu")
    with serving(group, "cpu") as buffer, mock.patch.object(_counts, "MAX_TOP_K", 2):
        given = batch.routing(buffer) | {"topk_idx": None, "topk_weights": None}
        x, ids, weights, counts, handle, _ = buffer.dispatch(batch.x.requires_grad_(), **given)
        assert (ids, weights, counts) == (None, None, batch.counts)
        assert_same_bits(x, batch.pick(batch.all.xs).detach())
        assert_same_bits(buffer.combine(x * (group.rank + 1), handle)[0], batch.by_rank(batch.x.detach()))


def test_a_late_peer_holds_up_neither_micro_batchs_send(group):
    batches = [Batch(group, "cpu", seed=seed) for seed in (0, 1)]

    def first_rank_first(start):
        if group.rank:
            group.all_gather(None, 30)
        started = [start(index, batch) for index, batch in enumerate(batches)]
        if not group.rank:
            group.all_gather(None, 30)
        for *_, hook in started:
            hook()
        return started

    with serving(group, "cpu") as buffer:
        low_latency(buffer, batches[0])  # makes the windows
        sent = first_rank_first(lambda _, batch: low_latency(buffer, batch, return_recv_hook=True))
        sums = first_rank_first(
            lambda index, batch: buffer.low_latency_combine(
                sent[index][0] * batch.gains(), None, batch.weights, sent[index][2], return_recv_hook=True
            )
        )
        for batch, (out, _, _) in zip(batches, sums, strict=True):
            assert_same_bits(out, batch.by_slot(batch.x, batch.weights))
        # A third call receives for the first.
        sent = [low_latency(buffer, batch, return_recv_hook=True) for batch in batches * 2]
        for batch, (_, counts, _, _, hook) in zip(batches * 2, sent, strict=True):
            hook()
            assert counts.tolist() == batch.counts


def test_the_ascend_flavors_variables(group):
    batch = Batch(group, "cpu")
    variables = {"MOE_EXPERT_TOKEN_NUMS_TYPE": "0", "DEEP_NORMAL_MODE_USE_INT8_QUANT": "1"}
    with serving(group, "cpu", _ascend.Buffer) as buffer:
        given, sums = batch.routing(buffer), [batch.counts[0], sum(batch.counts)]
        assert buffer.dispatch((batch.x, torch.empty(0, dtype=torch.int8)), **given)[0][0].dtype == torch.int8
        with mock.patch.dict(os.environ, variables):
            (x, _), _, _, counts, *_ = buffer.dispatch(batch.x, **given)
            assert (x.dtype, counts) == (torch.int8, sums)
            assert buffer.dispatch(batch.x, quant_mode="bf16", **given)[0].dtype == torch.bfloat16
            assert low_latency(buffer, batch)[1].tolist() == sums


def test_ranks_on_two_servers(group):
    batch = Batch(group, "cpu")
    assert deep_ep.get_physical_domain_size(group) == deep_ep.get_logical_domain_size(group) == (1, 2)
    assert Buffer(group).get_dispatch_layout(batch.ids, 4)[1] is None
    with mock.patch.object(_windows, "socket", mock.Mock(gethostname=lambda: f"server {group.rank}")):
        assert ElasticBuffer(group).get_physical_domain_size() == (2, 1)
        per_rank, per_server, *_ = Buffer(group).get_dispatch_layout(batch.ids, 4)
    assert_same_bits(per_server, per_rank)


def test_events_on_the_cpu_and_on_a_device():
    buffer, ids = Buffer(ubep.init()), torch.zeros(1, 1, dtype=torch.int64)
    with buffer.get_dispatch_layout(ids, 1, buffer.capture())[-1] as done:
        assert done.event is None
    with pytest.raises(AssertionError, match="not asynchronous"):
        done.current_stream_wait()
    stream = mock.Mock(**{"record_event.side_effect": ["before", "after"]})
    with (
        mock.patch.object(torch.accelerator, "current_accelerator", return_value=torch.device("cuda")),
        mock.patch.object(torch.cuda, "is_initialized", return_value=True),
        mock.patch.object(torch.cuda, "current_stream", return_value=stream),
    ):
        buffer.get_dispatch_layout(ids, 1, buffer.capture(), async_finish=True)[-1].current_stream_wait()
        assert buffer.get_comm_stream() is stream
    assert stream.wait_event.call_args_list == [mock.call("before"), mock.call("after")]
    assert _events.device_in_use().type == "cpu"


@pytest.fixture
def folder():
    return built("cuda")


def test_low_latency_calls_in_a_graph_on_the_fake_gpu(group, folder):
    """The fake refuses a wait for the device during a capture."""
    batch, later = Batch(group, "cpu"), Batch(group, "cpu", seed=1)
    batch.ids = batch.ids.contiguous()  # the fake's graphs would not repeat the copy
    with pretend(folder, "cuda", Place(gpu=group.rank)) as cuda, serving(group, "cuda") as buffer:

        def step():
            x, _, handle, _, hook = low_latency(buffer, batch, return_recv_hook=True)
            hook()
            return x, buffer.low_latency_combine(x, batch.ids, batch.weights, handle)[0]

        step()
        with cuda.graph(graph := cuda.CUDAGraph()):
            x, out = step()
            with pytest.raises(RuntimeError, match="run the same call once before"):
                low_latency(buffer, batch, 5)
        for name in ("x", "ids", "weights"):
            getattr(batch, name).copy_(getattr(later, name))
        graph.replay()
        cuda.synchronize()
        assert (x.shape, graph.kernels) == ((LOCAL, 8, HIDDEN), 3)
        rows = later.x[:, None].expand(-1, 3, -1)
        assert_same_bits(out, ubep.reference.combine(rows, later.ids >= 0, later.weights))


def test_the_bench(group):
    words = ["bench", "--seconds", "0", "--default-malloc", "--shape", "3x40", "--experts", "8", "--deep-ep"]
    _, padded, adapter, *_ = measure(group, _cli.parse(words))["shapes"][0]["contenders"]
    assert (padded["form"], adapter["name"]) == ("padded", "ubep.deep_ep")
    assert adapter["overhead"] == pytest.approx(adapter["median_us"] / padded["median_us"] - 1)
