import torch

import ubep

group = ubep.init()
with ubep.Buffer(group, num_experts=4 * group.size, hidden=1024, top_k=2, max_tokens=16) as ep:
    x = torch.randn(16, 1024, dtype=torch.bfloat16)
    expert_ids = torch.rand(16, 4 * group.size).topk(2).indices
    got = ep.dispatch(x, expert_ids)  # got.x holds this rank's rows, sorted by expert
    out = ep.combine(2 * got.x, got.handle, torch.full((16, 2), 0.5))  # every expert doubles its rows
    assert torch.equal(out, 2 * x)
    print(f"rank {group.rank} of {group.size}: {got.counts.tolist()} rows for its experts")
