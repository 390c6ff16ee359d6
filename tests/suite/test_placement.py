"""Tables with replicas and empty slots, and the statistics from which they are planned."""

import dataclasses
import time

import pytest
import torch
from harness.forms import Form
from harness.placed import placed_round_trip
from harness.rounds import Setup, assert_same_bits, on_device, ranks_per_fabric

import ubep

TABLE = [[0, 4, -1, 2], [1, 0, 3, 0], [-1, 2, 0, -1]]
OTHER = [[3, 3, 1, -1], [4, -1, -1, -1], [2, 0, 4, 1]]
SETUP = Setup(num_experts=5, hidden=40, top_k=3, max_tokens=9, placement=TABLE, capacity=81)


@pytest.mark.ranks(3)
def test_ids_go_to_the_replicas_that_the_reference_names(group, backend, protocol):
    ways = [
        Form(weighted=True),
        Form("padded", quant="int8", split=True),
        Form("tokens"),
        Form(sums="presum"),
    ]
    with SETUP.buffer(group, backend, protocol) as ep:
        assert ep.placement.tolist() == TABLE
        for seed, form in enumerate(ways):
            inputs = SETUP.inputs([9, seed, 4], seed)
            inputs.ids[0][1, 1], inputs.masks = -1, [each > -1 for each in inputs.weights]
            inputs.ids[2] = inputs.ids[2].int()
            placed_round_trip(ep, group, inputs, form, 2 * seed + 1)


@pytest.mark.parametrize("mapper", ["by_token", "segments"])
def test_a_batch_of_several_tiles(group, backend, mapper):
    table = [[*range(39, 5, -1), 0], [*range(35)]]
    setup = Setup(num_experts=40, hidden=2, top_k=32, max_tokens=150, placement=table, mapper=mapper)
    with setup.buffer(group, backend, "sp") as ep:
        placed_round_trip(ep, group, setup.inputs([150, 70]), Form(), 1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("experts", [2, 7])
def test_experts_that_do_not_divide(group, backend, experts):
    setup = Setup(num_experts=experts)
    with setup.buffer(group, backend, "sp") as ep:
        assert ep.placement.tolist() == {2: [[0], [1], [-1]], 7: [[0, 1, 2], [3, 4, -1], [5, 6, -1]]}[experts]
        placed_round_trip(ep, group, setup.inputs([4, 4, 1]), Form(), 1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("first", [TABLE, None])
def test_a_new_table_serves_the_next_dispatch_and_older_handles_still_combine(group, backend, first):
    setup = dataclasses.replace(SETUP, num_experts=5 if first else 12, placement=first)
    inputs = setup.inputs([9, 2, 4])
    x, ids, weights = on_device(ep := setup.buffer(group, backend, "sp"), *own(group, inputs))
    with ep:
        before = ep.dispatch(x, ids)
        ep.set_placement(torch.tensor(OTHER) if first else torch.arange(12).flip(0).view(3, 4))
        placed_round_trip(ep, group, inputs, Form(), 2)
        rows = int(before.num_rows)
        assert_same_bits(ep.redispatch(x, before.handle).x[:rows], before.x[:rows].cpu())
        after = ep.dispatch(x, ids)
        sums = [ep.combine(got.x, got.handle, weights) for got in (before, after)]
        assert_same_bits(sums[0], sums[1].cpu())
        assert_same_bits(
            sums[0], ubep.reference.combine(x.cpu()[:, None].expand(-1, 3, -1), ids.cpu() >= 0, weights.cpu())
        )


def own(group, inputs):
    return [each[group.rank] for each in (inputs.xs, inputs.ids, inputs.weights)]


@pytest.mark.ranks(3)
def test_a_wrong_table_is_refused_on_every_rank_and_the_old_one_stays(group, backend):
    with SETUP.buffer(group, backend, "sp") as ep:
        for table, error, message in [
            (OTHER, ValueError, r"rank 0 has placement\[0\]\[0\]=0 but rank 1 has 3"),
            ([[0, 1, 2, -1]] * 3, ValueError, "omits expert 3 and 1 more"),
            ([[0, 1, 2, 3], [4, 5, 0, 0], [0] * 4], ValueError, r"placement\[1\]\[1\] is 5; use 0 to 4"),
            ([[0, 1, 2, 3, 4]] * 3, ValueError, r"shape \[3, 5\]; it must be \[3, 4\]"),
            ([[0, 1, 2, 3], [4], [0]], ValueError, "rows of different lengths"),
            (torch.tensor(TABLE).float(), TypeError, "holds float32"),
        ]:
            with pytest.raises(error, match=message):
                ep.set_placement(table if group.rank == 1 else TABLE)
        placed_round_trip(ep, group, SETUP.inputs([3, 3, 3]), Form(), 1)
    for table, message in [(OTHER, "use the same table"), ([[0, 1, 2, 4]] * 3, "omits expert 3")]:
        with pytest.raises(ValueError, match=message):
            dataclasses.replace(SETUP, placement=table if group.rank else TABLE).buffer(group, backend, "sp")


@pytest.mark.ranks(3)
def test_an_id_past_the_models_is_bad_though_there_are_more_slots(group, backend):
    inputs = SETUP.inputs([2, 2, 2])
    inputs.ids[1][1, 2] = 5
    with SETUP.buffer(group, backend, "sp") as ep:
        with pytest.raises(ubep.CommError, match="token 1 has expert id 5 in slot 2; use 0 to 4"):  # noqa: PT012
            for _ in range(2):
                ep.dispatch(*on_device(ep, *own(group, inputs)[:2]))
                ep.synchronize()
        group.all_gather(None)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("tokens", [[1, 1, 1], [0, 1, 0], [9, 0, 0]])
def test_replicas_share_a_hot_expert_evenly(group, backend, tokens):
    """Between fabrics near replicas come first, which is even only if all send alike."""
    calls = 16 if Setup.is_quick(backend) or tokens == [0, 1, 0] else 4
    with SETUP.buffer(group, backend, "sp") as ep:
        x, ids = on_device(ep, torch.zeros(9, 40, dtype=SETUP.dtype), torch.tensor([[0, -1, -1]] * 9))
        counts = 0
        for _ in range(calls):
            got = ep.dispatch(x[: tokens[group.rank]], ids[: tokens[group.rank]])
            ep.combine(got.x, got.handle)
            counts += got.counts.cpu()
        shares = torch.stack(group.all_gather(counts))[torch.tensor(TABLE) == 0]
        assert shares.sum() == calls * sum(tokens)
        if tokens == [1, 1, 1] or not ranks_per_fabric():
            by_chance = (shares.sum() * 3 / 16).sqrt()  # the standard deviation of one share
            assert (shares - shares.sum() / 4).abs().max() <= by_chance.clamp(min=2), shares


@pytest.mark.ranks(3)
def test_statistics_count_rows_by_expert_and_waits_by_rank(group, backend, protocol):
    inputs = SETUP.inputs([9, 2, 4])
    rows = torch.cat(inputs.ids).flatten().bincount()
    with SETUP.buffer(group, backend, protocol) as ep:
        x, ids, _ = on_device(ep, *own(group, inputs))
        for table in (OTHER, TABLE):
            got = ep.dispatch(x, ids)
            ep.redispatch(x, got.handle)
            ep.set_placement(table)
        assert sum(group.all_gather(ep.stats(reset=True).rows)).equal(2 * rows)
        time.sleep(0.3 * (group.rank == 2))
        ep.dispatch(x, ids)
        stats = ep.stats()
        assert sum(group.all_gather(stats.rows)).equal(rows)
        assert stats.waits[group.rank] == 0
        assert (100_000 < stats.waits[2] < 60_000_000) == (group.rank != 2)


@pytest.mark.ranks(3)
def test_gradients_do_not_depend_on_the_replica(group, backend):
    x, ids, weights = own(group, SETUP.inputs([9, 2, 4]))
    gradients = []
    for setup in (SETUP, dataclasses.replace(SETUP, placement=None)):
        with setup.buffer(group, backend, "sp") as ep:
            leaves = [each.requires_grad_() for each in on_device(ep, x.clone(), weights.clone())]
            got = ep.dispatch(leaves[0], *on_device(ep, ids))
            ep.combine(got.x, got.handle, leaves[1]).float().square().sum().backward()
            gradients.append([each.grad.cpu() for each in leaves])
    for first, second in zip(*gradients, strict=True):
        assert_same_bits(first, second)
