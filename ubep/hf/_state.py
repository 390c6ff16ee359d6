"""State dicts that say which experts they hold, and checks that the ranks hold the same weights."""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ubep import Group
from ubep._checks import oddity
from ubep._environment import TEN_MINUTES
from ubep.hf._layers import Layer, by_expert
from ubep.hf._share import Share
from ubep.hf._tables import contiguous


def agree(group: Group, step: Callable[[], list[str]], remedy: str, timeout: float = TEN_MINUTES) -> None:
    """Raises on every rank unless `step` gives the same lines on all."""
    results = group.on_every_rank(lambda: [*step(), "nothing more"], timeout)
    for rank, lines in enumerate(results):
        for first, theirs in zip(results[0], lines, strict=False):
            if first != theirs:
                raise ValueError(f"rank 0 has {first} where rank {rank} has {theirs}; {remedy}")


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers themselves, with no hook of `state_dict` in between."""
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                tensors[name] = buffer
    return tensors


def common_tensors(model: nn.Module, layers: list[Layer]) -> dict[str, Tensor]:
    """Those of which every rank has a copy."""
    own = {parameter for layer in layers for parameter in layer.own_parameters()}
    return {name: tensor for name, tensor in tensors_of(model).items() if tensor not in own}


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_neg().cpu().contiguous().view(-1).view(torch.uint8)


def checksums(tensors: Mapping[str, Tensor]) -> list[str]:
    return [
        f"{name} with the checksum {zlib.crc32(as_bytes(tensor).numpy().data):08x}"
        for name, tensor in tensors.items()
        if not (tensor.is_meta or oddity(tensor))
    ]


def add_hooks(layer: Layer, group: Group) -> None:
    if group.size > 1:
        layer.experts.register_state_dict_post_hook(functools.partial(_label_shares, layer, group))
        layer.experts.register_load_state_dict_pre_hook(functools.partial(_take_shares, layer, group))


def _label_shares(
    layer: Layer, group: Group, _: nn.Module, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    mesh = _mesh(group, layer.weight.device.type) if _is_even(layer) else None
    for key in (prefix + name for name in layer.cut):
        if mesh is None:
            state[key] = Share(state[key], layer.held, layer.num_experts)
        else:
            state[key] = DTensor.from_local(state[key], mesh, [Shard(0)], run_check=False)
        if not dist.is_initialized():
            state[key].__create_write_items__ = _refuse_lone_writer


def _is_even(layer: Layer) -> bool:
    """Whether the ranks hold what `Shard(0)` would give them."""
    ranks = len(layer.table)
    return layer.num_experts % ranks == 0 and layer.table == contiguous(layer.num_experts, ranks)


def _mesh(group: Group, device: str) -> DeviceMesh:
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) == (group.rank, group.size):
        return DeviceMesh.from_group(dist.group.WORLD, device)  # type: ignore[arg-type]
    # It can place a share, though not gather one. The name tells it from a real one in torch's caches.
    ranks = list(range(group.size))
    return DeviceMesh(device, ranks, mesh_dim_names=("ubep",), _init_backend=False, _rank=group.rank)


def _refuse_lone_writer(*args: Any) -> NoReturn:
    raise RuntimeError(
        "without a process group, every rank would write its experts over the others'; "
        "call torch.distributed.init_process_group first, or use ubep.hf.save_pretrained"
    )


torch.serialization.add_safe_globals([_refuse_lone_writer, Share])


def _take_shares(
    layer: Layer,
    group: Group,
    _: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    *reports: Any,
) -> None:
    errors: list[str] = reports[-1]
    foreign = tuple(f"{prefix}{name}." for name in layer.dropped)
    for key in [key for key in state if key.startswith(foreign)]:
        del state[key]
    for name in layer.cut:
        key, own = prefix + name, layer.experts.get_parameter(name)
        if not isinstance(state.get(key), Tensor):
            continue
        share = _share(state[key], own, layer, group)
        if share is None:
            errors.append(
                f"{key} of {list(state[key].shape)} does not hold the experts of rank {group.rank} of "
                f"{group.size}, or does not say so; pass this rank's own state_dict() or the whole model's"
            )
            share = own
        elif metadata.get("assign_to_params_buffers"):
            share = share.clone()  # a view would keep every expert alive
        state[key] = share


def _share(given: Tensor, own: Tensor, layer: Layer, group: Group) -> Tensor | None:
    if given.shape != (len(own) // len(layer.held) * layer.num_experts, *own.shape[1:]):
        return None
    if isinstance(given, Share):
        return _select(given.local, given.experts, layer.held)
    if isinstance(given, DTensor):
        mesh = given.device_mesh
        place = given.placements, mesh.size(), tuple(mesh.get_coordinate() or ())
        if place == ((Shard(0),), group.size, (group.rank,)) and layer.num_experts % group.size == 0:
            return _select(
                given.to_local(), contiguous(layer.num_experts, group.size)[group.rank], layer.held
            )
        if set(given.placements) != {Replicate()}:
            return None
        given = given.to_local()
    return _select(given, list(range(layer.num_experts)), layer.held)


def _select(stack: Tensor, experts: list[int], wanted: list[int]) -> Tensor | None:
    if not set(wanted) <= set(experts):
        return None
    first, rows = experts.index(wanted[0]), len(stack) // len(experts)
    if experts[first : first + len(wanted)] == wanted:
        return stack[first * rows : (first + len(wanted)) * rows]
    parts = by_expert(stack, experts)
    return torch.cat([parts[expert] for expert in wanted])
