"""Where the adapter's messages go."""

import logging
import sys


def logger() -> logging.Logger:
    """vLLM gives a handler and a level to the loggers under its own name only."""
    return logging.getLogger("vllm.ubep" if "vllm" in sys.modules else "ubep")
