"""DeepEP's API against its contract, which is written out here in plain loops and not through Buffer."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from harness.rounds import BACKENDS, Setup, assert_same_bits, on_fabrics, quants, ranks_per_fabric

from ubep import deep_ep, reference
from ubep.deep_ep import _ascend

LOCAL, TOP_K, HIDDEN = 2, 3, 24


@contextlib.contextmanager
def serving(group, backend, kind=deep_ep.Buffer, **options):
    variables = {"UBEP_BACKEND": backend, "UBEP_WORKERS": "3", "UBEP_TIMEOUT": "60"}
    with mock.patch.dict(os.environ, variables), on_fabrics(group, ranks_per_fabric()):
        buffer = kind(group, **options)
        yield buffer
        group.all_gather(None)
        buffer.destroy()


class Batch:
    """Every rank's inputs. Of three or more, the second has no tokens. The first token has no expert."""

    def __init__(self, group, backend, tokens=4, seed=0, hidden=HIDDEN, dtype=torch.bfloat16):
        self.rank, self.ranks, self.experts = group.rank, group.size, LOCAL * group.size
        self.device = BACKENDS[backend].device_type
        counts = [0 if rank == 1 and group.size > 2 else tokens - rank % 2 for rank in range(group.size)]
        self.all = Setup(self.experts, hidden, TOP_K, dtype=dtype).inputs(counts, seed)
        self.all.ids[0][0], self.all.ids[0][1, 0] = -1, -1
        own = (each[self.rank] for each in (self.all.xs, self.all.ids, self.all.weights))
        self.x, self.ids, self.weights = (each.to(self.device) for each in own)
        self.tokens = [
            (source, token)
            for source, ids in enumerate(self.all.ids)
            for token in range(len(ids))
            if (ids[token] // LOCAL == self.rank).any()
        ]
        self.pairs = [
            [(s, t) for s, t in self.tokens if self.rank * LOCAL + local in self.all.ids[s][t]]
            for local in range(LOCAL)
        ]
        self.counts = list(map(len, self.pairs))
        self.in_rank = (self.ids.cpu()[..., None] // LOCAL == torch.arange(self.ranks)).any(1)

    def pick(self, tensors, places=None):
        rows = [tensors[s][t][None] for s, t in (self.tokens if places is None else places)]
        return torch.cat([tensors[0][:0], *rows])

    def local_ids(self):
        ids = self.pick(self.all.ids)
        return (ids % LOCAL).where(ids // LOCAL == self.rank, -1)

    def routing(self, buffer):
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(self.ids, self.experts)
        layout = {"num_tokens_per_rank": per_rank, "is_token_in_rank": in_rank}
        return layout | {
            "num_tokens_per_expert": per_expert,
            "topk_idx": self.ids,
            "topk_weights": self.weights,
        }

    def by_rank(self, x, *biases):
        """The sum when rank r returns its rows times r + 1."""
        total = sum((each.cpu().float() for each in biases), torch.zeros(x.shape))
        size = ranks_per_fabric() if 0 < ranks_per_fabric() < self.ranks else 1
        for ranks in torch.arange(self.ranks).split(size):
            rows = torch.stack([x.cpu() * (rank + 1) for rank in ranks.tolist()], 1)
            total += reference.combine(rows, self.in_rank[:, ranks])
        return total.to(x.dtype)

    def by_slot(self, x, weights=None, **options):
        """The sum when expert e returns its rows times e + 1."""
        ids = self.ids.cpu()
        rows = x.cpu()[:, None] * (ids[..., None] + 1).to(x.dtype)
        return reference.combine(rows, ids >= 0, None if weights is None else weights.cpu(), **options)

    def gains(self, counts=None):
        gains = torch.arange(LOCAL) + self.rank * LOCAL + 1
        gains = gains[:, None] if counts is None else gains.repeat_interleave(torch.tensor(counts))
        return gains[..., None].to(self.device, self.x.dtype)

    def quantised(self, repeats):
        """Bytes of half the width, and column-major scales."""
        rows = [x.view(torch.uint8)[:, : HIDDEN // 2].contiguous() for x in self.all.xs]
        scales = [weights.repeat(1, repeats).T.contiguous().T for weights in self.all.weights]
        return rows, scales, (rows[self.rank].to(self.device), scales[self.rank].to(self.device))


@pytest.mark.ranks(3)
def test_normal_mode_and_its_handles_after_growth(group, backend):
    with serving(group, backend) as buffer:
        batch, larger = Batch(group, backend), Batch(group, backend, tokens=7, seed=1)
        given = batch.routing(buffer)
        assert_same_bits(given["is_token_in_rank"], batch.in_rank)
        assert_same_bits(given["num_tokens_per_rank"], batch.in_rank.sum(0).int())
        live = batch.ids[batch.ids >= 0].cpu()
        assert_same_bits(given["num_tokens_per_expert"], live.bincount(minlength=batch.experts).int())
        x, ids, weights, counts, handle, _ = buffer.dispatch(batch.x, expert_alignment=2, **given)
        assert_same_bits(x, batch.pick(batch.all.xs))
        assert_same_bits(ids, batch.local_ids())
        assert_same_bits(weights, batch.pick(batch.all.weights).where(batch.local_ids() >= 0, 0))
        assert counts == [count + count % 2 for count in batch.counts]
        sources = torch.tensor([source for source, _ in batch.tokens]).bincount(minlength=group.size)
        assert_same_bits(handle[0][:, group.rank], sources.cumsum(0).int())

        assert_same_bits(buffer.dispatch(larger.x, **larger.routing(buffer))[0], larger.pick(larger.all.xs))

        again, *nothing, _ = buffer.dispatch(-batch.x, handle)
        assert_same_bits(again, -batch.pick(batch.all.xs))
        assert nothing == [None] * 4
        biases, every_slot = (batch.x * 3, batch.x * 0.1), batch.pick(batch.all.weights).to(batch.device)
        out, sums, _ = buffer.combine(x * (group.rank + 1), handle, every_slot * (group.rank + 1), biases)
        assert_same_bits(out, batch.by_rank(batch.x, *biases))
        assert_same_bits(sums, batch.by_rank(batch.weights))


def test_tuples_and_rows_that_return_in_another_format(group, backend):
    with serving(group, backend) as buffer:
        batch = Batch(group, backend, dtype=torch.float16)
        rows, scales, own = batch.quantised(30)
        (x, x_scales), ids, _, counts, handle, _ = buffer.dispatch(
            own, num_worst_tokens=9, **batch.routing(buffer)
        )
        valid = len(batch.tokens)
        assert (len(x), len(x_scales), x_scales.is_contiguous(), counts) == (9, 9, True, [])
        assert_same_bits(x[:valid], batch.pick(rows))
        assert_same_bits(x_scales[:valid], batch.pick(scales))
        assert_same_bits(ids, torch.cat([batch.local_ids(), torch.full((9 - valid, TOP_K), -1)]))
        wide = buffer.dispatch(batch.x, handle)[0]
        assert_same_bits(buffer.combine(wide * (group.rank + 1), handle)[0], batch.by_rank(batch.x))


@pytest.mark.ranks(3)
def test_low_latency_with_two_hooks_pending(group, backend):
    batches = [Batch(group, backend, seed=seed) for seed in (0, 1)]
    stats = torch.ones(LOCAL, dtype=torch.int32, device=batches[0].device)
    with serving(group, backend, low_latency_mode=True) as buffer:
        # The ranks differ in whether they split a call, and in the order of their hooks.
        split, order = group.rank != 2, -1 if group.rank else 1
        sent = [
            buffer.low_latency_dispatch(
                each.x, each.ids, 5, each.experts, stats, use_fp8=False, return_recv_hook=split
            )
            for each in batches
        ]
        for *_, hook in sent[::order] * split:
            hook()
        returned = []
        for batch, (x, counts, handle, _, _) in zip(batches, sent, strict=True):
            assert (x.shape, handle[2:]) == ((LOCAL, 15, HIDDEN), (5, HIDDEN, batch.experts))
            assert_same_bits(counts, torch.tensor(batch.counts).int())
            for local, pairs in enumerate(batch.pairs):
                assert_same_bits(x[local, : len(pairs)], batch.pick(batch.all.xs, pairs))
                assert handle[0][local, : len(pairs)].tolist() == [token for _, token in pairs]
                ranges = [(sum(s < r for s, _ in pairs), sum(s == r for s, _ in pairs)) for r in range(3)]
                assert handle[1][local].tolist() == [first * 2**32 + count for first, count in ranges]
            buffer.get_next_low_latency_combine_buffer(handle).copy_(x * batch.gains())
            out = torch.empty_like(batch.x)
            result, _, hook = buffer.low_latency_combine(
                x, batch.ids, batch.weights, handle, zero_copy=True, return_recv_hook=split, out=out
            )
            assert result is out
            returned.append((batch, out, hook))
        for batch, out, hook in returned[::order]:
            assert hook() is None if split else hook is None
            assert_same_bits(out, batch.by_slot(batch.x, batch.weights))
        assert stats.tolist() == [1 + a + b for a, b in zip(*(each.counts for each in batches), strict=True)]


def test_low_latency_fp8(group, backend):
    batch = Batch(group, backend, tokens=3, hidden=640)
    forms = {"fp8_deepep": (False, False, 5), "fp8_pow2": (True, False, 5), "fp8_ue8m0": (True, True, 2)}
    with serving(group, backend) as buffer:
        for quant, (round_scale, use_ue8m0, width) in forms.items():
            arguments = (batch.x, batch.ids, 3, batch.experts, None, None, True, round_scale, use_ue8m0)
            if quant not in quants(backend):
                with pytest.raises(ValueError, match=quant):
                    buffer.low_latency_dispatch(*arguments)
                continue
            (x, scales), *_ = buffer.low_latency_dispatch(*arguments)
            assert (scales.shape, scales.stride()) == ((LOCAL, 6, width), (6 * width, 1, 6))
            for local, pairs in enumerate(batch.pairs):
                rows, row_scales = reference.quantize(batch.pick(batch.all.xs, pairs), quant)
                assert_same_bits(x[local, : len(pairs)], rows)
                assert_same_bits(scales[local, : len(pairs)], row_scales)


def test_v2_plain(group, backend):
    batch = Batch(group, backend)
    given = {"topk_idx": batch.ids, "topk_weights": batch.weights, "num_experts": batch.experts}
    valid, aligned = len(batch.tokens), [count + count % 2 for count in batch.counts]
    with serving(group, backend, deep_ep.ElasticBuffer, num_max_tokens_per_rank=6) as buffer:
        for waits, most in ((None, len(batch.x)), (False, 5)):
            x, ids, weights, handle, _ = buffer.dispatch(
                batch.x, expert_alignment=2, do_cpu_sync=waits, num_max_tokens_per_rank=most, **given
            )
            assert len(x) == len(ids) == len(weights) == (10 if waits is False else valid)
            assert_same_bits(x[:valid], batch.pick(batch.all.xs))
            assert handle.num_recv_tokens_per_expert_list == ([] if waits is False else aligned)
            assert_same_bits(handle.psum_num_recv_tokens_per_expert, torch.tensor(aligned).cumsum(0).int())
            ends = [sum(source <= rank for source, _ in batch.tokens) for rank in range(2)]
            assert_same_bits(handle.psum_num_recv_tokens_per_scaleup_rank, torch.tensor(ends).int())
            ids.fill_(7)
            again, ids, _, same, _ = buffer.dispatch(batch.x, handle=handle, do_cpu_sync=False)
            assert (again.shape, same) == (x.shape, handle)
            assert_same_bits(ids[:valid], batch.local_ids())
            out, owners, _ = buffer.combine(again * (group.rank + 1), handle, weights.where(ids >= 0, 9))
            assert_same_bits(out, batch.by_rank(batch.x))
            assert_same_bits(owners, batch.weights.where(batch.ids >= 0, 0).cpu())


@pytest.mark.parametrize("waits", [True, False])
def test_v2_expanded(group, backend, waits):
    batch, align = Batch(group, backend), 3
    (rows, scales, own), aligned = batch.quantised(1), [-(-count // align) * align for count in batch.counts]
    options = {"num_max_tokens_per_rank": 4, "allow_multiple_reduction": waits}
    with serving(group, backend, deep_ep.ElasticBuffer, **options) as buffer:
        (x, x_scales), ids, weights, handle, _ = buffer.dispatch(
            *(own, batch.ids, batch.weights, None, batch.experts, None, align),
            do_cpu_sync=waits,
            do_expand=True,
            use_tma_aligned_col_major_sf=True,
        )
        total = sum(aligned) if waits else 21
        assert (len(x), ids, weights.shape) == (total, None, (total,))
        assert x_scales.stride() == (1, -(-total // 4) * 4)
        ends = handle.psum_num_recv_tokens_per_expert.tolist()
        assert ends == [batch.counts[0], aligned[0] + batch.counts[1]]
        for end, pairs in zip(ends, batch.pairs, strict=True):
            assert_same_bits(x[end - len(pairs) : end], batch.pick(rows, pairs))
            assert_same_bits(x_scales[end - len(pairs) : end], batch.pick(scales, pairs))
        y, _, doubled, _, _ = buffer.dispatch(batch.x, None, 2 * batch.weights, handle=handle, do_expand=True)
        y[: sum(aligned)] *= batch.gains(aligned)
        out, owners, _ = buffer.combine(y, handle, doubled + weights)
        assert_same_bits(owners, (3 * batch.weights).where(batch.ids >= 0, 0).cpu())
        assert_same_bits(out, batch.by_slot(batch.x, ranks=batch.ids.cpu() // LOCAL if waits else None))
        assert_same_bits(buffer.combine(torch.zeros_like(y), handle, bias=batch.x)[0], batch.x.cpu())


def test_the_ascend_flavor(group, backend):
    batch = Batch(group, backend)
    rows = batch.pick(batch.all.xs, [pair for pairs in batch.pairs for pair in pairs])
    with serving(group, backend, _ascend.Buffer) as buffer:
        given = batch.routing(buffer)
        assert_same_bits(given["is_token_in_rank"], batch.in_rank.int())
        x, ids, _, counts, handle, event = buffer.dispatch(batch.x, expert_alignment=128, **given)
        event.current_stream_wait()
        assert (counts, ids.shape) == (batch.counts, (len(rows), TOP_K))
        assert_same_bits(x, rows)
        out, weights, _ = buffer.combine(x * batch.gains(counts), handle, bias=batch.x)
        assert weights is None
        assert_same_bits(out, batch.by_slot(batch.x, batch.weights))

        none = given | {"topk_idx": torch.full_like(batch.ids, -1)}
        (x, scales), _, _, counts, *_ = buffer.dispatch(batch.x, quant_mode="int8", **none)
        assert (x.shape, x.dtype, scales.shape, counts) == ((1, HIDDEN), torch.int8, (1,), [0, 0])

        (x, scales), counts, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids.int(), 5, 4)
        assert (x.shape, scales.shape) == ((20, HIDDEN), (20,))
        assert_same_bits(counts, torch.tensor(batch.counts))
        for got, expected in zip((x, scales), reference.quantize(rows, "int8"), strict=True):
            assert_same_bits(got[: len(rows)], expected)
        y = batch.x.new_empty(x.shape)
        y[: len(rows)] = rows.to(batch.device) * batch.gains(batch.counts)
        out, _, hook = buffer.low_latency_combine(y, batch.ids, batch.weights, handle, return_recv_hook=True)
        hook()
        assert_same_bits(out, batch.by_slot(batch.x, batch.weights))
