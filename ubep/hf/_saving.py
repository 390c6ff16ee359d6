"""Gathers a sharded model on rank 0, a layer at a time, and writes it as a checkpoint for transformers."""

import collections
import copy
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from ubep import Group, all_to_all_single
from ubep.hf import _state
from ubep.hf._exchange import Exchange
from ubep.hf._layers import by_expert
from ubep.hf._tables import Table, end_to_end

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


def save(model: Any, exchange: Exchange, path: str | os.PathLike[str]) -> None:
    group, writer = exchange.group, _Writer(model)
    keys = set(model.state_dict())  # first, since FSDP then puts its own parameters back
    tensors, common = _state.tensors_of(model), _state.common_tensors(model, exchange.layers)

    def check() -> list[str]:
        if not isinstance(model, PreTrainedModel) or hasattr(model, "peft_config"):
            raise TypeError(
                f"cannot save this {type(model).__name__}; pass the transformers model itself, "
                "with any adapters merged"
            )
        if odd := keys ^ tensors.keys():
            raise ValueError(
                f"cannot save {min(odd)}, which a wrapper or quantiser has changed; remove that, "
                "or save model.state_dict() with torch.distributed.checkpoint"
            )
        weights = {key: tensor for key, tensor in common.items() if isinstance(tensor, nn.Parameter)}
        return ["called save_pretrained", *_state.checksums(weights)]

    def on_rank_0(step: Callable[..., None], *arguments: Any) -> None:
        group.on_every_rank(lambda: None if group.rank else step(*arguments), exchange.timeout)

    _state.agree(group, check, "call ubep.hf.reduce_gradients before every step", exchange.timeout)
    tied = (
        key for key, source in model.all_tied_weights_keys.items() if tensors.get(key) is tensors.get(source)
    )
    left_out = {*tied, *(model._keys_to_ignore_on_save or ())}
    own = {key: (tuple(t.shape), t.dtype) for key, t in tensors.items() if key not in common}
    shares = group.share(own, exchange.timeout)
    layers = collections.defaultdict(list)
    for key in sorted(set(common).union(*shares) - left_out):
        layers[numbered[0] if (numbered := re.match(r".*?\.\d+\.", key)) else ""].append(key)

    tables: dict[Tensor | None, Table] = {
        stack: layer.table for layer in exchange.layers for stack in layer.stacks()
    }

    def whole(key: str) -> Tensor:
        if key not in common:
            parts = [share.get(key) for share in shares]
            gathered = _gather(group, own := tensors.get(key), parts)
            # Outside a stack, every part is the same one expert.
            experts = end_to_end(tables[own]) if own in tables else [0 for part in parts if part]
            return gathered if group.rank else _in_order(gathered, experts)
        tensor = common[key].detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    with ExitStack() as stack:
        on_rank_0(writer.begin, path, len(layers), stack)
        for layer in layers.values():
            on_rank_0(writer.add, {key: whole(key) for key in layer})
        on_rank_0(writer.commit)


def _gather(
    group: Group, own: Tensor | None, parts: list[tuple[tuple[int, ...], torch.dtype] | None]
) -> Tensor:
    """The ranks' parts end to end, on rank 0."""
    shape, dtype = next(filter(None, parts))
    sent = torch.empty(0, dtype=torch.uint8) if own is None else _state.as_bytes(own)
    sizes = [math.prod(part[0]) * dtype.itemsize if part and not group.rank else 0 for part in parts]
    received = sent.new_empty(sum(sizes))
    all_to_all_single(received, sent, sizes, [len(sent)] + [0] * (group.size - 1), group, route="direct")
    return received if group.rank else received.view(dtype).view(-1, *shape[1:])


def _in_order(gathered: Tensor, experts: list[int]) -> Tensor:
    """Each expert once."""
    if experts == list(range(len(experts))):
        return gathered
    copies = by_expert(gathered, experts)
    return torch.cat([copies[expert] for expert in sorted(copies)])


class _Writer:
    """Fills a hidden folder inside the target, which may be a mount point and may hold the user's files.

    The weights get new names, so an earlier index holds until the new one replaces it.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._tag = model, uuid.uuid4().hex[:8]
        self._files: dict[str, str] = {}  # of each key
        self._size = 0

    def begin(self, path: str | os.PathLike[str], count: int, stack: ExitStack) -> None:
        self._names = (f"model-{self._tag}-{n + 1:05}-of-{count:05}.safetensors" for n in range(count))
        self._path = Path(path)
        self._path.mkdir(parents=True, exist_ok=True)
        self._stage = Path(stack.enter_context(TemporaryDirectory(prefix=".unfinished-", dir=path)))

    def add(self, tensors: dict[str, Tensor]) -> None:
        # Some conversions look up a parameter's shape, which must be the whole one.
        model = object.__new__(type(self._model))
        vars(model).update(vars(self._model), get_parameter=(_state.tensors_of(self._model) | tensors).get)
        stored, name = revert_weight_conversion(model, tensors), next(self._names)
        # safetensors refuses tensors that share memory, as the experts of one stack do.
        stored = {
            key: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, t in stored.items()
        }
        save_file(stored, self._stage / name, {"format": "pt"})
        self._files |= dict.fromkeys(stored, name)
        self._size += sum(tensor.nbytes for tensor in stored.values())

    def commit(self) -> None:
        model, config = self._model, copy.deepcopy(self._model.config)
        config.dtype, config.architectures = model.dtype, [type(model).__name__.removeprefix("FSDP")]
        if model.is_remote_code():
            custom_object_save(model, self._stage, config=config)
        config.save_pretrained(self._stage)
        if model.can_generate():
            model.generation_config.save_pretrained(self._stage)
        index = {"metadata": {"total_size": self._size}, "weight_map": self._files}
        (self._stage / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
        outdated = _weight_files(self._path)
        self._move_in()
        for file in outdated:
            with suppress(OSError):
                file.unlink()

    def _move_in(self) -> None:
        """Takes every step back if one fails."""
        files = sorted(
            self._stage.iterdir(), key=lambda file: (file.suffix != ".safetensors", file.name == _INDEX)
        )
        for file in files:
            with file.open("rb") as written:
                os.fsync(written.fileno())
        with ExitStack() as undo:
            for file in files:
                target = self._path / file.name
                if target.exists():
                    backup = shutil.copy2(target, f"{file}.old", follow_symlinks=False)
                    undo.callback(os.replace, backup, target)
                else:
                    undo.callback(target.unlink, missing_ok=True)
                os.replace(file, target)
            if (single := self._path / _SINGLE_FILE).exists():  # transformers prefers it to an index
                aside = self._stage / _SINGLE_FILE
                undo.callback(lambda: single.exists() or aside.replace(single))
                os.replace(single, aside)
            undo.pop_all()


def _weight_files(folder: Path) -> list[Path]:
    """Those in the folder that its index names."""
    with suppress(OSError, ValueError, KeyError):
        names = set(json.loads((folder / _INDEX).read_text())["weight_map"].values())
        return [file for file in folder.glob("*.safetensors") if file.name in names]
    return []
