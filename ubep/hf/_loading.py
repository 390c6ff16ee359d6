"""Has transformers load a model whose other experts it never sees.

Its `from_pretrained` builds the model on the meta device and then fills it. In between, the experts are cut
down to this rank's, and so are the checkpoint's tensors that transformers' rules would put into them.
"""

import collections
import copy
import json
import os
import threading
import zlib
from typing import Any

from safetensors import safe_open
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ubep.hf._layers import Layer, find_layers, keep_shares

_SAMPLE_BYTES = 256
_FILL = "_load_pretrained_model"
_fill = getattr(PreTrainedModel, _FILL)
_one_at_a_time = threading.Lock()


class Loader:
    model: Any
    sample: str  # stands for the experts that this rank does not read

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self.layers: list[Layer] = []

    def load(self, model_class: Any, name: str | os.PathLike[str], kwargs: dict[str, Any]) -> None:
        if kwargs.get("output_loading_info"):
            raise ValueError("output_loading_info is not supported; transformers logs the same report")
        thread = threading.get_ident()

        def fill(*args: Any, **keywords: Any) -> Any:
            return (self._fill if threading.get_ident() == thread else _fill)(*args, **keywords)

        # transformers has no hook here, and tells architectures by their class, which rules out a subclass.
        with _one_at_a_time:
            setattr(PreTrainedModel, _FILL, staticmethod(fill))
            try:
                self.model = (model_class or AutoModelForCausalLM).from_pretrained(name, **kwargs)
            finally:
                setattr(PreTrainedModel, _FILL, staticmethod(_fill))
        if not self.layers:
            raise _not_safetensors(name)

    def _fill(self, model: Any, _: Any, files: list[str] | None, config: Any, **keywords: Any) -> Any:
        if not files or not all(file.endswith(".safetensors") for file in files):
            raise _not_safetensors(config.pretrained_model_name_or_path)
        whole = model.state_dict()
        self.layers = find_layers(model, self._rank, self._ranks)
        keep_shares(self.layers)
        stored: dict[str, Any] = {}
        for file in files:
            opened: Any = safe_open(file, "pt")
            stored |= {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
        self.sample = _sample(files)
        report, offloaded = _fill(
            model, self._select(model, whole, stored, config), files, config, **keywords
        )
        self._require_experts(model, report)
        return report, offloaded

    def _select(
        self, model: Any, whole: dict[str, Any], stored: dict[str, Any], config: Any
    ) -> dict[str, Any]:
        """This rank's part of the checkpoint, under the checkpoint's keys."""
        rules = copy.deepcopy(config.weight_mapping or [])  # some remember what they have seen
        kinds = [
            [rule for rule in rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)
        ]
        kept, selected = model.state_dict(keep_vars=True), {}
        layers = {stack: layer for layer in self.layers for stack in layer.stacks()}
        stacks: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        for key in sorted(stored, key=dot_natural_key):
            target, pattern = rename_source_key(key, *kinds, model.base_model_prefix, whole)  # type: ignore
            if target not in whole and key in whole:
                target, pattern = key, None
            if target in whole and target not in kept:
                continue
            if target not in whole or whole[target].shape == kept[target].shape:
                selected[key] = stored[key]
            elif pattern and "*" in pattern:
                stacks[target, pattern].append(key)
            elif stored[key].get_shape()[:1] == [len(whole[target])]:
                rows = layers[kept[target]].first_rows(len(whole[target]))
                selected[key] = stored[key][rows.start : rows.stop]
            else:
                raise ValueError(
                    f"{key} is {stored[key].get_shape()} in the checkpoint, which does not divide into the "
                    f"experts of {target}, {list(whole[target].shape)}; check the config"
                )
        for (target, pattern), keys in stacks.items():
            experts = len(whole[target])
            rows = layers[kept[target]].first_rows(experts)
            if len(keys) % experts:
                raise ValueError(
                    f"the checkpoint has {len(keys)} of {pattern} for the {experts} experts of {target}; "
                    "check the config and the files"
                )
            # One list may fill several modules, as the text and vision experts of ERNIE 4.5 do.
            selected |= {key: stored[key] for n, key in enumerate(keys) if n % experts in rows}
        return selected

    def _require_experts(self, model: Any, report: Any) -> None:
        """transformers would make up the missing ones, the same on every rank."""
        own = {parameter for layer in self.layers for parameter in layer.own_parameters()}
        for key, parameter in model.named_parameters():
            if (
                parameter in own
                and key in report.missing_and_mismatched() - model.all_tied_weights_keys.keys()
            ):
                reason = report.conversion_errors.get(key, "check the config and the files")
                raise ValueError(f"the checkpoint has no weights that fit {key}; {reason}")
        for layer in self.layers:
            block = layer.name.rpartition(".")[0]
            if layer.dropped and not any(key.startswith(f"{block}.") for key in report.missing_keys):
                # Its initialiser would look for the dropped experts.
                model.get_submodule(block)._is_hf_initialized = True


def _sample(files: list[str]) -> str:
    """A checksum of the middle of every tensor, however the tensors are spread over files."""
    total = 0
    for path in files:
        with open(path, "rb", buffering=0) as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            for key, entry in header.items():
                start, end = entry["data_offsets"]
                size = min(_SAMPLE_BYTES, end - start)
                file.seek(8 + length + (start + end - size) // 2)
                total ^= zlib.crc32(key.encode() + file.read(size))
    return f"a checkpoint with the checksum {total:08x}"


def _not_safetensors(name: object) -> ValueError:
    return ValueError(f"{name} is not a safetensors checkpoint; load it whole and call ubep.hf.shard_experts")
