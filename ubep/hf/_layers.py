"""Finds the experts in a transformers model, and knows each way in which they are stored and called."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ubep._checks import oddity
from ubep.hf._tables import Table, Turns, contiguous

Route = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes tokens, expert ids and weights; gives each token's weighted sum over experts on any rank."""

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Room(NamedTuple):
    """For the experts that a rank is going to hold. Those that it holds already are in it."""

    weights: list[tuple[dict[int, Tensor], dict[int, Tensor]]]  # by expert, the old ones and the new
    move_in: Callable[[], None]  # allocates nothing, so that it cannot fail on one rank alone


class Layer:
    """The experts of one layer, behind transformers' experts interface. Subclasses cover other layouts."""

    # Tensors whose first dimension runs over the experts, the output projection first.
    stacked = tuple(
        f"{name}_proj{part}"
        for name in ("down", "gate_up", "up")
        for part in ("", "_bias", "_scale_inv", "_activation_scale")
    )
    hidden_dim: int | None = None  # of the output projection, where the experts do not tell

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name = name
        self.module: Any = module
        self.experts: Any = module
        self.num_experts = cast(int, module.num_experts)
        self.cut: list[str] = []  # the parameters of which this rank keeps a slice
        self.table: Table = []
        self.held: list[int] = []  # this rank's row of the table
        self.rows: list[int] = []  # that each of these experts has had
        self.turns: Turns | None = None  # only with replicas

    def hold(self, table: Table, rank: int) -> None:
        self.table, self.held, self.rows = table, table[rank], [0] * len(table[rank])
        self.turns = Turns(table, rank) if sum(map(len, table)) > self.num_experts else None

    @property
    def dropped(self) -> list[str]:
        """The modules that only other ranks keep."""
        return []

    @property
    def weight(self) -> Tensor:
        """The output projection, whose device is the layer's."""
        weight: Tensor = self.experts.get_parameter(self.stacked[0])
        return weight

    @property
    def whole_shape(self) -> list[int]:
        """Of `weight` in the whole model."""
        rows, *rest = self.weight.shape
        return [rows // len(self.held) * self.num_experts if self.cut else rows, *rest]

    @property
    def dtype(self) -> torch.dtype:
        """Of the tokens that the experts take."""
        dtype = self.weight.dtype
        return dtype if dtype in DTYPES else self.experts.config.dtype or torch.bfloat16

    def dtypes(self) -> list[torch.dtype]:
        """Of each of an expert's weights."""
        return [parameter.dtype for parameter in self.stacks()]

    def stacks(self) -> list[nn.Parameter]:
        """The parameters that have this rank's experts end to end."""
        return [self.experts.get_parameter(name) for name in self.cut]

    def own_parameters(self) -> list[nn.Parameter]:
        """Those that differ from rank to rank."""
        return self.stacks()

    def own_names(self) -> list[str]:
        """Of the parameters that are or may become this rank's own."""
        return self.cut

    @property
    def hidden(self) -> int:
        if self.hidden_dim is not None:
            return self.weight.shape[self.hidden_dim]
        return self.weight.shape[2 if self.experts.is_transposed else 1]

    def forward(self, route: Route, hidden_states: Tensor, *routing: Tensor) -> Any:
        """Stands in for the module's forward."""
        expert_ids, weights = routing
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        return route(x, expert_ids, weights).view_as(hidden_states)

    def compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Runs this rank's experts on rows that are ordered by expert."""
        # The class's own forward knows its gating, biases and norms, and picks the fastest matmul.
        local_ids = torch.repeat_interleave(counts, output_size=len(rows)).unsqueeze(1)
        out: Tensor = type(self.experts).forward(self.experts, rows, local_ids, rows.new_ones(len(rows), 1))
        return out.view_as(rows)

    def first_rows(self, whole: int) -> range:
        """This rank's part of a stack of `whole` rows, until experts move."""
        each = whole // self.num_experts
        return range(self.held[0] * each, (self.held[-1] + 1) * each)

    def keep_share(self, done: set[nn.Parameter]) -> None:
        """Frees the other ranks' experts. `done` collects parameters, as tied layers must cut theirs once."""
        for name, parameter in self.experts.named_parameters():
            per_expert = name in self.stacked or (parameter.ndim > 1 and len(parameter) == self.num_experts)
            if per_expert or parameter in done:
                self.cut.append(name)
            if per_expert and parameter not in done and len(self.table) > 1:
                done.add(parameter)
                parameter.grad, rows = None, self.first_rows(len(parameter))
                # A view would keep the whole storage alive.
                with torch.inference_mode(parameter.is_inference()):
                    parameter.data = parameter.data[rows.start : rows.stop].clone()

    def make_room(self, experts: list[int], done: set[nn.Parameter]) -> Room:
        """`done` collects parameters, as tied layers must move theirs once."""
        stacks, weights = {}, []
        for parameter in (each for each in self.stacks() if each not in done):
            done.add(parameter)
            old = by_expert(parameter.data, self.held)
            if experts == self.held:
                weights.append((old, old))
                continue
            with torch.inference_mode(parameter.is_inference()):
                stacks[parameter] = torch.cat([old.get(expert, old[self.held[0]]) for expert in experts])
            weights.append((old, by_expert(stacks[parameter], experts)))

        def move_in() -> None:
            for parameter, stack in stacks.items():
                with torch.inference_mode(parameter.is_inference()):
                    # Autograd remembers the old shape for as long as an old loss lives, or the dtype stays.
                    parameter.data = stack.new_empty(0, dtype=torch.float64)
                    parameter.data = stack

        return Room(weights, move_in)

    def check(self) -> None:
        """Raises ValueError unless the layer holds just the plain tensors that its layout should."""
        if getattr(self.experts, "_is_expert_parallel", False):
            raise ValueError(f"transformers has already sharded {self.name}; load the model whole")
        tensors = dict(self.experts.named_parameters()) | dict(self.experts.named_buffers())
        for name, tensor in tensors.items():
            if not name.startswith(("act_fn.", "post_expert_norm.")):
                scaled = tensor.dtype == torch.float8_e4m3fn and f"{name}_scale_inv" in tensors
                is_fp8 = scaled or name.endswith("_scale_inv")
                _check_tensor(f"{self.name}.{name}", tensor, name in self.stacked, is_fp8)
        if self.stacked[0] not in tensors:
            raise _unknown_layout(self.name, self.experts)


class _DbrxLayer(Layer):
    """Called as the experts interface is, but each weight has its experts' matrices end to end."""

    stacked = ("mlp.w2", "mlp.w1", "mlp.v1")
    hidden_dim = 1


class _Llama4Layer(Layer):
    """Llama 4's experts take every token, zeroed if unwanted, so the block around them is replaced."""

    stacked = ("down_proj", "gate_up_proj")
    hidden_dim = 2

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name, module)
        self.experts = module.experts

    def forward(self, route: Route, hidden_states: Tensor, *routing: Tensor) -> Any:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.module.router(x)
        expert_ids = logits.topk(self.module.top_k).indices
        # The score scales an expert's input, not its output, so each slot travels as a token of its own.
        slots = x.unsqueeze(1) * scores.gather(1, expert_ids).unsqueeze(2)
        out = route(slots.flatten(0, 1), expert_ids.reshape(-1, 1), x.new_ones(expert_ids.numel(), 1))
        return self.module.shared_expert(x).add_(out.view_as(slots).sum(1)), logits

    def compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        outs = []
        for expert, x in enumerate(rows.split(counts.tolist())):
            if len(x):
                gate, up = (x @ self.experts.gate_up_proj[expert]).chunk(2, dim=-1)
                outs.append((up * self.experts.act_fn(gate)) @ self.experts.down_proj[expert])
        return torch.cat(outs)


class _SwitchLayer(Layer):
    """A module for each expert, and one-hot routing that is all zeros for a token over the capacity."""

    hidden_dim = 0
    _weights = ("wi.weight", "wo.weight")

    @property
    def weight(self) -> Tensor:
        weight: Tensor = next(self.experts.children()).wo.weight
        return weight

    def forward(self, route: Route, hidden_states: Tensor, *routing: Tensor) -> Any:
        one_hot, weights = routing
        chosen, expert_ids = one_hot.max(dim=-1)
        return route(hidden_states, expert_ids.masked_fill(chosen == 0, -1), weights)

    def compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        shares = zip(self.experts.children(), rows.split(counts.tolist()), strict=False)
        return torch.cat([expert(x) for expert, x in shares if len(x)])

    @property
    def dropped(self) -> list[str]:
        return [f"expert_{expert}" for expert in range(self.num_experts) if expert not in self.held]

    def dtypes(self) -> list[torch.dtype]:
        return [parameter.dtype for parameter in next(self.experts.children()).parameters()]

    def own_parameters(self) -> list[nn.Parameter]:
        return list(self.experts.parameters())

    def own_names(self) -> list[str]:
        return [f"expert_{expert}.{name}" for expert in range(self.num_experts) for name in self._weights]

    def keep_share(self, done: set[nn.Parameter]) -> None:
        for name in self.dropped:
            del self.experts[name]
        for expert in self.experts.children():
            # It would spend this rank's random numbers, and apply its training mode, on the others' rows.
            expert.dropout = nn.Identity()

    def make_room(self, experts: list[int], done: set[nn.Parameter]) -> Room:
        old = dict(zip(self.held, self.experts.values(), strict=True))
        new = {e: old[e] if e in old else copy.deepcopy(old[self.held[0]]) for e in experts}

        def weights(modules: dict[int, nn.Module], name: str) -> dict[int, Tensor]:
            return {expert: module.get_parameter(name).data for expert, module in modules.items()}

        def move_in() -> None:
            self.experts.clear()
            self.experts.update({f"expert_{expert}": module for expert, module in new.items()})

        return Room([(weights(old, name), weights(new, name)) for name in self._weights], move_in)

    def check(self) -> None:
        for name, tensor in self.experts.named_parameters():
            _check_tensor(f"{self.name}.{name}", tensor, known=name.endswith((".wi.weight", ".wo.weight")))


_SPECIAL_LAYERS = {
    "DbrxExperts": _DbrxLayer,
    "Llama4TextMoe": _Llama4Layer,
    "SwitchTransformersExperts": _SwitchLayer,
}


def find_layers(model: nn.Module, rank: int, ranks: int) -> list[Layer]:
    """Lists the model's expert layers in order, with or without weights, or raises ValueError."""
    layers: list[Layer] = []
    for name, module in model.named_modules():
        if type(module).__name__ in _SPECIAL_LAYERS:
            layers.append(_SPECIAL_LAYERS[type(module).__name__](name, module))
        elif hasattr(module, "is_transposed") and hasattr(module, "num_experts"):
            layers.append(Layer(name, module))
    known = {layer.experts for layer in layers}
    for name, module in model.named_modules():
        holds_experts = name.rpartition(".")[2] == "experts" or type(module).__name__.endswith("CDMoE")
        if holds_experts and module not in known:
            raise _unknown_layout(name, module)
    if not layers:
        raise ValueError(f"{type(model).__name__} has no expert layers; pass a mixture-of-experts model")
    for layer in layers:
        layer.check()
        layer.hold(contiguous(layer.num_experts, ranks), rank)
    return layers


def keep_shares(layers: list[Layer]) -> None:
    done: set[nn.Parameter] = set()
    for layer in layers:
        layer.experts.num_experts = len(layer.held)
        layer.keep_share(done)


def by_expert(stack: Tensor, experts: Sequence[int]) -> dict[int, Tensor]:
    return dict(zip(experts, stack.chunk(len(experts)), strict=True))


def check_loaded(layers: list[Layer]) -> None:
    for layer in layers:
        for name, tensor in layer.experts.named_parameters(layer.name):
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device; load its weights, without offloading")
    places = sorted({f"{layer.dtype} on {layer.weight.device}" for layer in layers})
    if len(places) > 1:
        raise ValueError(f"the experts are {' and '.join(places)}; give them one dtype and one device")


def _check_tensor(name: str, tensor: Tensor, known: bool, is_fp8: bool = False) -> None:
    if tensor.dtype not in DTYPES and not is_fp8:
        raise ValueError(
            f"{name} is {tensor.dtype}; load the model unquantised, in bf16, fp16 or fp32, "
            "or in block-scaled fp8"
        )
    if type(tensor) not in (Tensor, nn.Parameter):
        raise ValueError(f"{name} is a {type(tensor).__name__}; load the model whole and unquantised")
    if oddity(tensor):
        raise ValueError(f"{name} has no plain storage; load the model dense, without offloading")
    if not known:
        raise ValueError(f"cannot tell how to shard {name}; load the model unquantised, with adapters merged")


def _unknown_layout(name: str, module: nn.Module) -> ValueError:
    return ValueError(
        f"cannot shard {name}: {type(module).__name__} does not use transformers' experts interface; "
        "load an architecture that does, unquantised and with adapters merged"
    )
