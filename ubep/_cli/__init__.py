"""The `ubep` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from ubep import __version__, _torch_error
from ubep._cli import without_torch
from ubep._errors import CommError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Every rank prints this, so the usage text would bury it.
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    # They all import torch.
    from ubep._cli import bench, doctor, place, plan, run, simulate
    from ubep._cli.arguments import path

    # Abbreviations would become public, and break when an option is added.
    parser = _Parser(prog="ubep", description="Tools for expert-parallel communication.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"ubep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {
        "bench": bench,
        "doctor": doctor,
        "place": place,
        "plan": plan,
        "run": run,
        "simulate": simulate,
    }
    for name, module in modules.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.add_arguments(command)
        add = command.add_argument
        if module not in (doctor, run):
            add("--plot", type=path, metavar="FILE", help="also draw the results, as .png, .svg or .pdf")
        if module is not run:
            add("--json", action="store_true", help="print JSON instead of a table")
        command.set_defaults(run=module.run)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. The exit status is 2 for bad input and 1 for a failure."""
    if _torch_error is not None:
        return without_torch.main(sys.argv[1:] if argv is None else argv, _torch_error)
    arguments = parse(argv)
    try:
        arguments.run(arguments)
    except (ValueError, CommError, OSError) as error:
        sys.stderr.write(f"ubep {arguments.command}: {error}\n")
        return 2 if isinstance(error, ValueError) else 1
    return 0
