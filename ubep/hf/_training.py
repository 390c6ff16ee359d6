"""Gives every parameter the gradient of the mean of the ranks' losses.

An expert gets the sum over all ranks' tokens in the backward pass, and divides it there. The other parameters
get this rank's part, for `reduce`, DDP or FSDP2 to average.
"""

import collections
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad
from torch.nn.parallel import DistributedDataParallel

from ubep import Group, all_to_all_single
from ubep.hf._exchange import Exchange, Tokens
from ubep.hf._layers import Layer
from ubep.hf._state import agree

_BUCKET_BYTES = 64 << 20


class _Mean(NamedTuple):
    ranks: int

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient / self.ranks


def prepare(layer: Layer, tokens: Tokens, ranks: int) -> Tokens:
    """For a call with gradients."""
    trained = [parameter for parameter in layer.own_parameters() if parameter.requires_grad]
    ddp = DistributedDataParallel._get_active_ddp_module()
    if trained and ddp is not None and ddp.process_group.size() != ranks:
        raise ValueError(
            f"DDP has {ddp.process_group.size()} ranks and {layer.name} has {ranks}, so nothing averages "
            "an expert with its copies; shard the model on all of DDP's ranks, or freeze the experts"
        )
    if trained and layer.turns:
        raise ValueError(
            f"experts of {layer.name} have replicas, which training would part; call the model under "
            "torch.no_grad(), freeze the experts, or rebalance without slots on at most "
            f"{layer.num_experts} ranks"
        )
    if ranks > 1:
        _refuse_wrappers(layer, ddp)
        # Only now, since a parameter may have been thawed or replaced after sharding.
        for parameter in trained:
            if _Mean(ranks) not in (parameter._backward_hooks or {}).values():
                parameter.register_hook(_Mean(ranks))
    # All ranks must record the same calls, whatever each has frozen.
    x, weights = (t if t.requires_grad else t.detach().requires_grad_() for t in (tokens.x, tokens.weights))
    return Tokens(x, tokens.expert_ids, weights)


def refuse_to_move(layer: Layer) -> None:
    mean = _Mean(len(layer.table))
    if any(p.requires_grad and mean in (p._backward_hooks or {}).values() for p in layer.own_parameters()):
        raise ValueError(
            f"{layer.name} has been called with gradients, and an optimiser's state would not move with its "
            "experts; rebalance before training, or call model.requires_grad_(False) first and make a new "
            "optimiser if you train again"
        )


def _refuse_wrappers(layer: Layer, ddp: DistributedDataParallel | None) -> None:
    """They take the ranks' different experts for copies or parts of the same ones."""
    if ddp is not None and layer.weight in set(ddp._module_parameters):
        raise ValueError(
            f"DDP has overwritten {layer.name} with rank 0's; load the model again, and wrap the sharded "
            "model itself, or list the experts in the outer module's _ddp_params_and_buffers_to_ignore"
        )
    own = set(layer.own_parameters())
    holders = (each for each in layer.experts.modules() if own.intersection(each.parameters(recurse=False)))
    if any(getattr(holder, "_is_fsdp_managed_module", False) for holder in holders):
        raise ValueError(
            f"FSDP has mixed the ranks' experts in {layer.name}; load the model again, and pass "
            "ignored_params=ubep.hf.expert_parameters(model) to every fully_shard"
        )


def hide_from_ddp(model: nn.Module, layers: list[Layer]) -> None:
    own = {layer.experts: layer.own_names() for layer in layers}
    modules = model.named_modules(remove_duplicate=False)
    names = [f"{prefix}.{name}".lstrip(".") for prefix, module in modules for name in own.get(module, ())]
    listed = "_ddp_params_and_buffers_to_ignore"
    setattr(model, listed, [*getattr(model, listed, ()), *names])


def reduce(model: nn.Module, experts: set[nn.Parameter], exchange: Exchange, max_norm: float | None) -> float:
    group = exchange.group
    common = {name: each for name, each in model.named_parameters() if each not in experts}

    def check() -> list[str]:
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm={max_norm!r} must be a positive number or None")
        return [f"called reduce_gradients with max_norm={max_norm}"]

    agree(group, check, "make the same calls on every rank", exchange.timeout)
    # A rank's batch may leave a parameter unused.
    used_here = [name for name, each in common.items() if each.grad is not None]
    used = set().union(*group.share(used_here, exchange.timeout))
    gradients = []
    for parameter in (each for name, each in common.items() if name in used):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    for bucket in _buckets([each for each in gradients if not isinstance(each, DTensor)]):
        _average(bucket, group)
    own = [each.grad for each in experts if each.grad is not None]
    # Rank 0's figure serves for all, since a difference in the last bit would part their weights.
    squares = group.share([_square(gradients), _square(own)], exchange.timeout)
    norm = math.sqrt(squares[0][0] + sum(square for _, square in squares))
    if max_norm is not None and norm > max_norm:
        for gradient in gradients + own:
            gradient.mul_(max_norm / norm)
    return norm


def _buckets(gradients: list[Tensor]) -> list[list[Tensor]]:
    buckets, size = collections.defaultdict(list), 0
    for gradient in gradients:
        size += gradient.nbytes
        buckets[gradient.dtype, gradient.device, size // _BUCKET_BYTES].append(gradient)
    return list(buckets.values())


def _average(gradients: list[Tensor], group: Group) -> None:
    """Each rank averages one part and hands it out, so all get the same bits, under any launcher."""
    sizes = [each.numel() for each in gradients]
    sent = torch.cat([each.flatten() for each in gradients])
    sent = pad(sent, (0, -len(sent) % group.size)).view(group.size, -1)
    all_to_all_single(received := torch.empty_like(sent), sent, group=group)
    sent.copy_(received.mean(0, dtype=torch.promote_types(sent.dtype, torch.float32)))
    all_to_all_single(received, sent, group=group)
    for gradient, mean in zip(gradients, received.flatten()[: sum(sizes)].split(sizes), strict=True):
        gradient.copy_(mean.view_as(gradient))


def _square(gradients: list[Tensor]) -> float:
    norms = (
        torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32)) for g in gradients
    )
    return math.fsum(float(n.full_tensor() if isinstance(n, DTensor) else n) ** 2 for n in norms)
