"""What CANN's ops compute, slot by slot in plain torch. It uses nothing of ubep's.

`ranks` holds each rank's arguments under torch_npu's names, and `v1` or `norm` where those ops are meant.
"""

import math
from collections import Counter

import torch


class Contract:
    def __init__(self, ranks):
        self.ranks, self.world, common = ranks, len(ranks), ranks[0]
        self.v1, self.experts = common.get("v1", False), common["moe_expert_num"]
        self.shared_ranks = common.get("shared_expert_rank_num", 0)
        self.shared = common.get("shared_expert_num", 1) if self.shared_ranks else 0
        self.per_rank = self.experts // (self.world - self.shared_ranks)
        self.dtype, self.top_k = common["x"].dtype, common["expert_ids"].shape[1]
        self.batch = common.get("global_bs") or len(common["x"]) * self.world

    def live(self, rank):
        ids, mask = self.ranks[rank]["expert_ids"], self.ranks[rank].get("x_active_mask")
        mask = torch.ones(len(ids), dtype=torch.bool) if mask is None else mask
        return mask if mask.dim() == 2 else mask[:, None].expand(ids.shape)

    def shared_rank(self, rank, token, shared):
        if not self.v1:
            replicas = self.shared_ranks // self.shared
            return shared * replicas + rank % replicas
        if rank < self.shared_ranks:
            return rank
        tokens = len(self.ranks[rank]["x"])
        return (
            math.ceil((token + 1 + rank * tokens // self.shared_ranks) * self.shared_ranks / tokens)
            - 1
            - rank
        )

    def sent(self, rank, token):
        """For each slot that leaves: its rank, its local expert, and its row of `scales`."""
        live, slots = self.live(rank)[token], {}
        for slot, expert in enumerate(self.ranks[rank]["expert_ids"][token].tolist()):
            if live[slot] and expert < self.experts:
                owner, local = divmod(expert, self.per_rank)
                slots[slot] = (self.shared_ranks + owner, local, self.shared + expert)
        for shared in range(self.shared if live.any() else 0):
            slots[self.top_k + shared] = (self.shared_rank(rank, token, shared), 0, shared)
        return slots

    def row(self, rank, token, smoothing):
        given = self.ranks[rank]
        if not given.get("quant_mode"):
            return given["x"][token], None
        values = given["x"][token].float()
        if given.get("scales") is not None:
            values = values * given["scales"][smoothing]
        factor = torch.tensor(127.0) / values.abs().max()
        return (values * factor).nan_to_num(0).round().to(torch.int8), torch.tensor(1.0) / factor

    def capacity(self, rank):
        if rank >= self.shared_ranks:
            return self.batch * min(self.per_rank, self.top_k)
        if self.v1:
            return self.batch // self.shared_ranks
        return self.batch // self.world * math.ceil(self.world / (self.shared_ranks // self.shared))

    def dispatch(self, rank):
        """Only the valid rows."""
        given = self.ranks[rank]
        arrivals = sorted(
            (local, source, token, smoothing)
            for source in range(self.world)
            for token in range(len(self.ranks[source]["x"]))
            for target, local, smoothing in self.sent(source, token).values()
            if target == rank
        )
        counts = torch.zeros(1 if rank < self.shared_ranks else self.per_rank, self.world, dtype=torch.int64)
        rows = torch.empty(len(arrivals), given["x"].shape[1])
        scales = torch.empty(len(arrivals))
        for index, (local, *origin) in enumerate(arrivals):
            counts[local, origin[0]] += 1
            rows[index], scale = self.row(*origin)
            scales[index] = 0 if scale is None else scale
        per_expert = counts.sum(1)
        results = {
            "expand_x": rows.to(torch.int8 if given.get("quant_mode") else self.dtype),
            "expert_token_nums": per_expert
            if given.get("expert_token_nums_type", 1)
            else per_expert.cumsum(0),
            "ep_recv_counts": counts.flatten().cumsum(0).int(),
        }
        if given.get("quant_mode"):
            results["dynamic_scales"] = scales
        if self.v1:
            seen, ordinals = Counter(), []
            for expert in given["expert_ids"][self.live(rank)].tolist():
                ordinals.append(seen[expert])
                seen[expert] += 1
            results["expand_idx"] = torch.tensor(ordinals, dtype=torch.int32)
        return results

    def returned(self, rank, token, route):
        row = run_expert(*self.row(rank, token, route[2]), route[0], route[1], self.dtype)
        if not self.ranks[rank].get("comm_quant_mode"):
            return row.float()
        groups = torch.cat([row.float(), torch.zeros(-len(row) % 8)]).view(-1, 8)
        step = groups.abs().amax(1, keepdim=True) * torch.tensor(1 / 127)
        levels = (groups / step).nan_to_num(0).half().round().to(torch.int8)
        return (levels.to(self.dtype) * step.to(self.dtype)).flatten()[: len(row)].float()

    def special(self, given, token, expert):
        index = expert - self.experts - given.get("zero_expert_num", 0)
        if index < 0:
            return 0.0
        index -= given.get("copy_expert_num", 0)
        own = given["ori_x"][token].float()
        if index < 0:
            return own
        first, second, v = (
            given[f"const_expert_{name}"][index].float() for name in ("alpha_1", "alpha_2", "v")
        )
        return first * own + second * v

    def combine(self, rank):
        """With `run_expert` for the experts. The rows of inactive tokens are left out."""
        given, live = self.ranks[rank], self.live(rank)
        sums = torch.zeros(given["x"].shape)
        for token, total in enumerate(sums):
            routes = self.sent(rank, token)
            for slot, expert in enumerate(given["expert_ids"][token].tolist()):
                if slot in routes:
                    total += given["expert_scales"][token, slot] * self.returned(rank, token, routes[slot])
                elif live[token, slot]:
                    total += given["expert_scales"][token, slot] * self.special(given, token, expert)
            for slot in sorted(routes):
                if slot >= self.top_k:
                    total += self.returned(rank, token, routes[slot])
        if "shared_expert_x" in given:
            sums += given["shared_expert_x"].reshape(sums.shape).float()
        active = live.any(1)
        if not given.get("norm"):
            return {"out": sums.to(self.dtype)[active]}
        sums = (sums[:, None] + given["residual_x"].float())[active]
        rstd = 1 / ((sums**2 * (1 / sums.shape[2])).sum(2, keepdim=True) + given.get("norm_eps", 1e-6)).sqrt()
        y = ((sums * rstd).to(self.dtype).float() * given["gamma"].float()).to(self.dtype)
        return {"y": y, "rstd": rstd, "out": sums.to(self.dtype)}


def run_expert(row, scale, rank, local_expert, dtype):
    """Each expert has its own factor, so a row that took a wrong turn changes the sum."""
    return (row.float() * (1 if scale is None else scale) * (1 + rank / 4 + local_expert / 32)).to(dtype)
