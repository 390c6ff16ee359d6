"""Which experts the tokens of `ubep bench` and `ubep simulate` go to.

granite-routing.npz holds the choices and weights of the routers in layers 0, 7, 15 and 23 of IBM's
ibm-granite/granite-3.1-1b-a400m-instruct (Apache 2.0), over 2,048 tokens of English prose and Python.
"""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

DEFAULT_TOP_K = 8
BUILT_IN = Path(__file__).with_name("granite-routing.npz")
_ARRAYS = {"expert_ids", "weights"}
_MAX_EXPERT_ID = 2**16 - 1
_MAX_WEIGHT_SUM = 60000  # so that no result overflows fp16


class Recording(NamedTuple):
    """A model's routing, as arrays of `[layers, tokens, top_k]`."""

    expert_ids: npt.NDArray[np.int64]
    weights: npt.NDArray[np.float32]

    @property
    def num_experts(self) -> int:
        return int(self.expert_ids.max()) + 1

    @property
    def top_k(self) -> int:
        return int(self.expert_ids.shape[2])

    def take(self, layer: int, start: int, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the ids and weights of consecutive tokens, going round at the recording's end."""
        rows = np.arange(start, start + tokens) % self.expert_ids.shape[1]
        return torch.from_numpy(self.expert_ids[layer, rows]), torch.from_numpy(self.weights[layer, rows])


def choose_top_k(asked: int | None, recording: Recording | None, experts: int, usual: int) -> int:
    top_k = asked or (recording.top_k if recording else usual)
    if recording and top_k != recording.top_k:
        raise ValueError(f"--top-k {top_k} differs from the recording's {recording.top_k}; leave it out")
    if top_k > experts and not recording:
        raise ValueError(f"top-{top_k} needs more than {experts} experts; lower --top-k or raise --experts")
    return top_k


def load(routing: str, synthetic: Sequence[str]) -> Recording | None:
    """Return the recording that `--routing` names, or None for one of the command's synthetic kinds."""
    if routing in synthetic:
        return None
    try:
        return _recording(_read(BUILT_IN if routing == "recorded" else Path(routing).expanduser()))
    except OSError as error:
        remedy = f"give {', '.join(synthetic)}, recorded or an .npz file"
        raise ValueError(f"--routing {routing}: {error.strerror}; {remedy}") from None
    except ValueError as error:
        raise ValueError(f"--routing {routing}: {error}") from None


def _read(path: Path) -> dict[str, npt.NDArray[Any]]:
    remedy = "save it with numpy.savez(file, expert_ids=ids)"
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            names = arrays.files
            found = {name: np.asarray(arrays[name]) for name in names if name in _ARRAYS}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"this is not an .npz file of plain arrays ({error}); {remedy}") from None
    if "expert_ids" not in found:
        raise ValueError(f"the file holds {names} but no expert_ids; {remedy}")
    return found


def _recording(arrays: dict[str, npt.NDArray[Any]]) -> Recording:
    ids = arrays["expert_ids"]
    if ids.ndim not in (2, 3) or ids.size == 0:
        raise ValueError(
            f"expert_ids has shape {list(ids.shape)}; it must be [tokens, top_k] or "
            "[layers, tokens, top_k], and not empty"
        )
    if ids.dtype.kind not in "iu":
        raise ValueError(f"expert_ids has type {ids.dtype}; save the experts' numbers as integers")
    if ids.min() < 0 or ids.max() > _MAX_EXPERT_ID:
        raise ValueError(
            f"expert_ids runs from {ids.min()} to {ids.max()}, but must lie in 0 to {_MAX_EXPERT_ID}; "
            "leave out padding and tokens with skipped slots"
        )
    weights = arrays.get("weights", np.full(ids.shape, 1 / ids.shape[-1]))
    if weights.shape != ids.shape:
        raise ValueError(
            f"weights has shape {list(weights.shape)} and expert_ids {list(ids.shape)}; "
            "make them equal, or leave weights out"
        )
    if weights.dtype.kind not in "fiu":
        raise ValueError(f"weights has type {weights.dtype}; save them as float32, or leave them out")
    total = np.abs(weights.astype(np.float64)).sum(axis=-1).max()
    if not total <= _MAX_WEIGHT_SUM:
        raise ValueError(
            f"a token's weights add up to {total:g}, but must be finite and at most {_MAX_WEIGHT_SUM}; "
            "correct them, or leave them out"
        )
    ids, weights = (each.reshape(-1, *ids.shape[-2:]) for each in (ids, weights))
    return Recording(ids.astype(np.int64, order="C"), weights.astype(np.float32, order="C"))
