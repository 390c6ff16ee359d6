"""Train a Megatron-style MoE layer over ubep's all-to-all and over torch's, and compare the gradients.

    torchrun --nproc-per-node 4 examples/train_moe.py

Ranks 0, 2, ... are one expert-parallel group and ranks 1, 3, ... another. Neighbours hold the same experts.
"""

import copy
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd

import ubep

REPLICAS, LOCAL_EXPERTS, HIDDEN, TOP_K, TOKENS, STEPS = 2, 2, 64, 2, 96, 10
AllToAll = Callable[[Tensor, list[int], list[int], dist.ProcessGroup], Tensor]


class MoE(nn.Module):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(HIDDEN, LOCAL_EXPERTS * group.size(), bias=False)
        torch.manual_seed(1 + group.rank())
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(HIDDEN, 2 * HIDDEN), nn.GELU(), nn.Linear(2 * HIDDEN, HIDDEN))
            for _ in range(LOCAL_EXPERTS)
        )

    def forward(self, x: Tensor, group: dist.ProcessGroup, all_to_all: AllToAll) -> Tensor:
        weights, ids = self.router(x).softmax(1).topk(TOP_K)
        order = ids.flatten().argsort(stable=True)
        # counts[source, destination, local expert]
        counts = torch.empty(group.size() * self.router.out_features, dtype=torch.int64)
        dist.all_gather_into_tensor(counts, ids.flatten().bincount(minlength=self.router.out_features), group)
        counts = counts.view(group.size(), group.size(), LOCAL_EXPERTS)
        arriving = counts[:, group.rank()]
        sent, received = counts[group.rank()].sum(1).tolist(), arriving.sum(1).tolist()

        rows = all_to_all(x[order // TOP_K], received, sent, group)
        by_expert = (torch.repeat_interleave(arriving.flatten()) % LOCAL_EXPERTS).argsort(stable=True)
        parts = rows[by_expert].split(arriving.sum(0).tolist())
        rows = torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)])
        rows = all_to_all(rows[by_expert.argsort()], sent, received, group)
        return torch.sum(rows[order.argsort()].view(len(x), TOP_K, HIDDEN) * weights[..., None], 1)


def main() -> None:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    if size % REPLICAS:
        raise SystemExit(f"{size} ranks do not make {REPLICAS} groups; use torchrun --nproc-per-node 4")
    group, _ = dist.new_subgroups_by_enumeration([list(range(i, size, REPLICAS)) for i in range(REPLICAS)])
    replicas, _ = dist.new_subgroups(REPLICAS)

    # On one host ubep would choose a direct exchange, so this pretends that each member is a server.
    topology = ubep.Topology.cluster(group.size(), 1)
    over_ubep = functools.partial(ubep.all_to_all, topology=topology, route="fast")
    ours = MoE(group)
    theirs = copy.deepcopy(ours)
    optimizer = torch.optim.Adam([*ours.parameters(), *theirs.parameters()], lr=1e-2)
    torch.manual_seed(100 + rank)
    for step in range(STEPS):
        x = torch.randn(TOKENS + 8 * rank, HIDDEN)
        optimizer.zero_grad()
        for layer, all_to_all in ((theirs, all_to_all_single_autograd), (ours, over_ubep)):
            loss = nn.functional.mse_loss(layer(x, group, all_to_all), x.relu())
            loss.backward()
            for name, parameter in layer.named_parameters():
                dist.all_reduce(parameter.grad, group=replicas if name.startswith("experts") else None)
        for got, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close(got.grad, expected.grad, rtol=0, atol=0)
        optimizer.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}, the same gradients as over torch's all-to-all")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
