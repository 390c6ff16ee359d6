"""Expert parallelism for transformers' mixture-of-experts models."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar

from torch import nn

from ubep import Buffer, Group, Topology
from ubep._environment import AUTO, TEN_MINUTES
from ubep._torch_state import neutral
from ubep.hf import _balancing, _blocks, _state, _training
from ubep.hf._balancing import Placement
from ubep.hf._exchange import Exchange
from ubep.hf._layers import Layer, check_loaded, find_layers, keep_shares

__all__ = [
    "Placement",
    "buffer",
    "expert_parameters",
    "from_pretrained",
    "rebalance",
    "reduce_gradients",
    "save_pretrained",
    "serving",
    "shard_experts",
]

_Model = TypeVar("_Model", bound=nn.Module)
_SAME_MODEL = "load the same model in the same way, and seed torch alike if it has new weights"


def shard_experts(
    model: _Model,
    group: Group,
    *,
    backend: str = AUTO,
    protocol: str = AUTO,
    workers: int | None = None,
    timeout: float = TEN_MINUTES,
    quant: str | None = None,
    topology: Topology | None = None,
) -> _Model:
    """Leaves this rank its share of the model's experts and frees the rest. Collective; returns `model`.

    Afterwards `model(...)` and `model.generate(...)` are collective too: each rank gives its own inputs,
    and they return once every rank has finished. The keywords go to the model's `Buffer`, and `quant` to its
    dispatches. A model that cannot be sharded raises on every rank and is left as it was.
    """
    options = _options(group, backend, protocol, workers, timeout, quant, topology)
    layers: list[Layer] = []

    def outline() -> list[str]:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; pass a transformers model")
        if any("_ubep_exchange" in vars(module) for module in model.modules()):
            raise ValueError(f"this {type(model).__name__} is already sharded; load it again to shard anew")
        layers.extend(find_layers(model, group.rank, group.size))
        return _outline(layers, quant) + _state.checksums(_state.tensors_of(model))

    with group.exclusively(), neutral():
        _state.agree(group, outline, _SAME_MODEL)
        exchange = Exchange(type(model).__name__, layers, group, options)
        keep_shares(layers)
    return _connect(model, exchange)


def from_pretrained(
    name: str | os.PathLike[str],
    group: Group,
    *,
    model_class: Any = None,
    backend: str = AUTO,
    protocol: str = AUTO,
    workers: int | None = None,
    timeout: float = TEN_MINUTES,
    quant: str | None = None,
    topology: Topology | None = None,
    **kwargs: Any,
) -> Any:
    """Gives the model that `shard_experts` would, but reads only this rank's experts. Collective.

    `kwargs` go to the `from_pretrained` of `model_class`, which is `AutoModelForCausalLM` by default.
    """
    from ubep.hf._loading import Loader  # transformers takes seconds to import

    options = _options(group, backend, protocol, workers, timeout, quant, topology)
    loader = Loader(group.rank, group.size)

    def outline() -> list[str]:
        loader.load(model_class, name, kwargs)
        common = _state.common_tensors(loader.model, loader.layers)
        return [*_outline(loader.layers, quant), *_state.checksums(common), loader.sample]

    with group.exclusively():
        _state.agree(group, outline, _SAME_MODEL, timeout)
        with neutral():
            exchange = Exchange(type(loader.model).__name__, loader.layers, group, options)
    return _connect(loader.model, exchange)


def save_pretrained(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the whole model as a checkpoint for transformers, in the folder `path` of rank 0. Collective.

    Rank 0 gathers one layer at a time. An earlier checkpoint there stays until the new one is complete.
    """
    from ubep.hf._saving import save

    with neutral():
        save(model, _exchanges_of(model)[0], path)


def rebalance(model: nn.Module, *, slots: int | None = None) -> dict[str, Placement]:
    """Moves experts so that the ranks get even shares of the rows counted since the last time. Collective.

    A rank then holds at most `slots` of a layer's experts. By default that is the least, and more give the
    busiest experts replicas. Returns what was done, by layer name. After a failure the model still works.
    """
    exchange, *others = _exchanges_of(model)
    if others:
        raise ValueError(f"this {type(model).__name__} holds several sharded models; pass each alone")
    _blocks.meet_outside_calls(exchange, "rebalance")
    with exchange.lock, neutral():
        return _balancing.rebalance(exchange, slots)


def reduce_gradients(model: nn.Module, max_norm: float | None = None) -> float:
    """Averages over the ranks the gradients of all but the experts. Collective; call it before each step.

    Returns the norm of the whole model's gradient, which it then clips to `max_norm`.
    """
    first, *others = _exchanges_of(model)
    if any(other.processes != first.processes for other in others):
        raise ValueError(f"the models in this {type(model).__name__} have different ranks; pass each alone")
    with neutral():
        return _training.reduce(model, expert_parameters(model), first, max_norm)


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The parameters of this rank's experts, for the `ignored_params` of FSDP2."""
    layers = (layer for exchange in _exchanges_of(model) for layer in exchange.layers)
    return {parameter for layer in layers for parameter in layer.own_parameters()}


def serving(model: nn.Module) -> AbstractContextManager[None]:
    """A collective block, in which each rank may call the sharded model any number of times, or never.

    At its end a rank runs its experts for the others until they reach the end too. `model` may also be
    a module that holds sharded models.
    """
    return _blocks.serving(*_exchanges_of(model))


def buffer(model: nn.Module) -> Buffer:
    """The buffer that now carries the sharded model's tokens, to inspect or to close."""
    return _exchanges_of(model)[0].buffer


def _exchanges_of(model: nn.Module) -> list[Exchange]:
    """The model's own exchange, or else those of the models in it, the one on the most ranks first."""
    modules = [model] if "_ubep_exchange" in vars(model) else model.modules()
    found = dict.fromkeys(vars(each)["_ubep_exchange"] for each in modules if "_ubep_exchange" in vars(each))
    if not found:
        raise ValueError(f"this {type(model).__name__} is not sharded; call ubep.hf.shard_experts first")
    return sorted(found, key=lambda exchange: -len(exchange.processes))


def _options(group: Group, *values: object) -> dict[str, Any]:
    if not isinstance(group, Group):
        raise TypeError(f"group is a {type(group).__name__}; pass the result of ubep.init()")
    return dict(zip(("backend", "protocol", "workers", "timeout", "quant", "topology"), values, strict=True))


def _outline(layers: list[Layer], quant: str | None) -> list[str]:
    check_loaded(layers)
    found = (f"{x.name} with {x.weight.dtype} weights of {x.whole_shape}" for x in layers)
    return [*found, "no further layer", f"quant={quant!r}"]


def _connect(model: _Model, exchange: Exchange) -> _Model:
    for index, layer in enumerate(exchange.layers):
        route = functools.partial(_blocks.route, exchange, index)
        vars(layer.module).update(forward=functools.partial(layer.forward, route), _ubep_exchange=exchange)
        _state.add_hooks(layer, exchange.group)
    sharded = {layer.module for layer in exchange.layers}
    for module in model.modules():
        # Users also call the models inside a model, such as its decoder without the head.
        is_model = module is model or hasattr(module, "save_pretrained")
        if is_model and not sharded.isdisjoint(module.modules()):
            _make_collective(module, exchange)
            _training.hide_from_ddp(module, exchange.layers)
    return model


def _make_collective(model: nn.Module, exchange: Exchange) -> None:
    def collective(method: Callable[..., Any]) -> Callable[..., Any]:
        # generate reads the signature of forward, which wraps preserves.
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _blocks.serving(exchange):
                return method(*args, **kwargs)

        return call

    vars(model)["_ubep_exchange"] = exchange
    for name in ("forward", "generate"):
        if hasattr(model, name):
            vars(model)[name] = collective(getattr(model, name))
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "a sharded model lacks the other ranks' experts; call ubep.hf.save_pretrained(model, path) on every "
        "rank, or save it before shard_experts"
    )
