"""Files of expert ids, for `ubep plan` and `ubep place`."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ubep._cli import routing
from ubep._cli.cells import read_text
from ubep._cli.ids.documents import parse_json, pick
from ubep._cli.ids.tables import parse_table
from ubep._cli.output import counted
from ubep._settings import MAX_EXPERTS, MAX_TOP_K
from ubep.scheduler._fast import Ints

FORMS = "recorded, or a .npy, .npz, JSON or CSV file of expert ids"
_SHAPES = "[tokens, top_k] or [layers, tokens, top_k]"
_MOST_LAYERS = 128


def load(name: str) -> routing.Recording:
    """The file's ids, in which -1 is a skipped slot. Its weights are not read."""
    try:
        ids = _layers(_read(routing.BUILT_IN if name == "recorded" else Path(name).expanduser()))
    except OSError as error:
        raise ValueError(f"{name}: {error.strerror}; give {FORMS}") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return routing.Recording(ids, np.broadcast_to(np.float32(1), ids.shape))


def count_experts(asked: int | None, recording: routing.Recording) -> int:
    if asked and asked < recording.num_experts:
        raise ValueError(f"--experts {asked} is fewer than the file's {recording.num_experts}; raise it")
    return asked or recording.num_experts


def check_layer(layer: int, recording: routing.Recording) -> int:
    if layer >= (layers := len(recording.expert_ids)):
        raise ValueError(f"--layer {layer}: the file has {counted(layers, 'layer')}; give 0 to {layers - 1}")
    return layer


def _read(path: Path) -> Any:
    if path.suffix.lower() in (".npy", ".npz"):
        return _read_numpy(path)
    if path.suffix.lower() in (".pt", ".pth", ".pkl", ".safetensors", ".xlsx", ".parquet"):
        raise ValueError(f"{path.suffix} files are not read; save the ids with numpy.save, or as CSV")
    text = read_text(path)
    return parse_json(text) if path.suffix.lower() in (".json", ".jsonl") else parse_table(text)


def _read_numpy(path: Path) -> Any:
    try:
        if not zipfile.is_zipfile(path):
            # Mapping never unpickles, and trusts no size in the header.
            return np.lib.format.open_memmap(path, "r")
        with np.load(path) as arrays:
            return pick(arrays)
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, ValueError) as error:
        raise ValueError(f"{error}; save plain integers with numpy.savez(file, expert_ids=ids)") from None


def _layers(given: Any) -> Ints:
    try:
        ids = np.asarray(given)
    except ValueError:
        raise ValueError(
            "the lists differ in length; give every layer the same tokens, and fill short tokens with -1"
        ) from None
    if ids.ndim not in (2, 3) or ids.size == 0:
        raise ValueError(f"the ids have shape {list(ids.shape)}; make it {_SHAPES}, and not empty")
    if ids.shape[-1] > MAX_TOP_K or (ids.ndim == 3 and len(ids) > _MOST_LAYERS):
        raise ValueError(
            f"the ids have shape {list(ids.shape)}; put the axes in the order {_SHAPES}, "
            f"with at most {_MOST_LAYERS} layers and a top_k of {MAX_TOP_K}"
        )
    _check_values(ids)
    return ids.reshape(-1, *ids.shape[-2:]).astype(np.int64, order="C")


def _check_values(ids: Any) -> None:
    remedy = f"give the experts' numbers, from 0 to {MAX_EXPERTS - 1}, and -1 for a skipped slot"
    if ids.dtype.kind not in "iuf":
        raise ValueError(f"the ids are {ids.dtype} and not all numbers; {remedy}")
    if (odd := ~((ids >= -1) & (ids < MAX_EXPERTS) & (ids == np.floor(ids)))).any():
        at = np.argwhere(odd)[0]
        raise ValueError(f"the id at {at.tolist()} is {ids[tuple(at)]}; {remedy}")
    if ids.shape[-1] > 2 and (ids.min(), ids.max()) == (0, 1):
        raise ValueError(f"the file holds only 0 and 1, as a mask does; {remedy}")
    if (idle := np.flatnonzero(ids.max((-2, -1)) < 0)).size:
        raise ValueError(f"every slot of layer {idle[0]} is -1; leave out layers that have no experts")
