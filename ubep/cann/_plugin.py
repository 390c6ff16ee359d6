"""The entry point that vLLM calls in each of its processes, workers included, before it makes any group."""

import os

from ubep.cann import _buffers, _install
from ubep.cann._log import logger


def register() -> None:
    mode = os.environ.get("UBEP_ENABLE", "").strip()
    if mode in ("", "0"):
        return
    if mode not in ("1", "require"):
        raise ValueError(
            f"UBEP_ENABLE={mode!r} must be 1 (use ubep where it works), require (fail where it does not) "
            "or 0 (leave the ops to CANN)"
        )
    _buffers.least_tokens()  # a mistyped value should not wait until the model has loaded
    # Whether the kernels work here is not asked yet: a rank that stayed out alone would stall the others.
    try:
        _install.override(fall_back=mode == "1")
    except RuntimeError as error:
        if mode == "require":
            raise
        logger().warning("ubep does not serve the MoE dispatch and combine ops, because %s", error)
