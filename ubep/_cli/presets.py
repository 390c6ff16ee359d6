"""`--preset`: the sizes of real models' routed experts, for `ubep bench`, `plan` and `simulate`."""

import argparse
import contextlib
from collections.abc import Iterator

from ubep._cli.arguments import flag
from ubep._errors import reworded

PRESETS = {
    "deepseek-v3": {"experts": 256, "hidden": 7168, "top_k": 8},
    "qwen3-235b": {"experts": 128, "hidden": 4096, "top_k": 8},
    "kimi-k2": {"experts": 384, "hidden": 7168, "top_k": 8},
    "gpt-oss": {"experts": 128, "hidden": 2880, "top_k": 4},  # the 120b model
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a model's --experts, --hidden and --top-k, where those are not given"
    parser.add_argument("--preset", type=str.lower, choices=PRESETS, help=about)


@contextlib.contextmanager
def applied(options: argparse.Namespace) -> Iterator[argparse.Namespace]:
    """A copy with the preset's sizes in place of those left out. An error about one names the preset."""
    sizes = {
        name: size
        for name, size in PRESETS.get(options.preset, {}).items()
        if getattr(options, name) is None and not (name == "hidden" and getattr(options, "shape", None))
    }
    try:
        yield argparse.Namespace(**vars(options) | sizes)
    except ValueError as error:
        for name, size in sizes.items():
            if any(each in str(error) for each in (f"{flag(name)} {size}", f"{name}={size}")):
                source = f"--preset {options.preset} set this, and {flag(name)} overrides it"
                raise reworded(error, f"{error} ({source})") from None
        raise
