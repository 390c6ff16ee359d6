#!/usr/bin/env python3
"""Build ubep for the first GPU here, then test and time it on that one card. Offline, in ten minutes."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 590
TARGET_COPIES = 3.5
BENCH = "-m ubep bench --ranks 8 --shape 128x7168 --top-k 8 --protocol all --json"


def find_card() -> tuple[str, dict[str, str]]:
    """Return the back end, and the variables that build for this card and hide the others."""
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU; check the driver, and that torch is built for it")
    card = torch.cuda.get_device_properties(0)
    if torch.version.hip:
        backend, target, visible = "rocm", card.gcnArchName.partition(":")[0], "HIP_VISIBLE_DEVICES"
    else:
        backend, target, visible = "cuda", f"sm_{card.major}{card.minor}", "CUDA_VISIBLE_DEVICES"
    print(f"{card.name}: {backend}, {target}", flush=True)
    return backend, {
        "UBEP_BACKENDS": backend,
        f"UBEP_{backend.upper()}_TARGETS": target,
        visible: os.environ.get(visible, "0").partition(",")[0],
    }


class Steps:
    """Commands that share one deadline."""

    def __init__(self, variables: dict[str, str], seconds: float = SECONDS) -> None:
        self.outcomes: dict[str, str] = {}
        self._deadline = time.monotonic() + seconds
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        modules = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._environment = {**os.environ, **variables, "PATH": path, "PYTHONPATH": modules}

    def run(self, name: str, command: list[str], stdout: IO[bytes] | None = None) -> bool:
        print(f"== {name}", flush=True)
        try:
            process = subprocess.Popen(command, cwd=ROOT, env=self._environment, stdout=stdout)
        except FileNotFoundError:
            self.outcomes[name] = f"FAILED: {command[0]} is not installed"
            return False
        try:
            status = process.wait(max(self._deadline - time.monotonic(), 0))
            self.outcomes[name] = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            self.outcomes[name] = "FAILED to finish in time"
        finally:
            process.terminate()  # a killed mpirun would leave its ranks running
        return self.outcomes[name] == "passed"


def judge(results: dict[str, Any]) -> tuple[list[str], bool]:
    """Return lines about the bench's JSON, and whether the fastest protocol meets the target."""
    ours = [each for each in results["shapes"][0]["contenders"] if each["name"] == "ubep"]
    lines = [
        f"{each['protocol']:>4}: {each['median_us']:,.1f} us, {each['copies']:.2f} plain copies, "
        f"{each['speedup']['bsp']:.2f}x as fast as bsp"
        for each in ours
    ]
    best = min(ours, key=lambda each: each["copies"])
    met: bool = best["copies"] <= TARGET_COPIES
    verdict = f"The target of {TARGET_COPIES} plain copies is {'met' if met else 'MISSED'}"
    return [*lines, f"{verdict}: {best['protocol']} takes {best['copies']:.2f}."], met


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    backend, variables = find_card()
    steps, python = Steps(variables), sys.executable
    lines: list[str] = []
    met = False
    if steps.run("build", [python, "setup.py", "--quiet", "build_ext", "--inplace"]):
        suite = ["mpirun", "-n", "5", python, "scripts/run_suite.py", backend, "-q", "-k"]
        steps.run("graph replay", [*suite, "test_graphs"])
        with tempfile.TemporaryFile() as figures:
            if steps.run("bench", [python, *BENCH.split(), "--backend", backend], figures):
                figures.seek(0)
                lines, met = judge(json.load(figures))
        # Last, since processes that take turns on a card are slow. One card has no link to test.
        steps.run("suite", [*suite, "not test_graphs and not test_link"])
    print(*(f"{name}: {outcome}" for name, outcome in steps.outcomes.items()), *lines, sep="\n")
    return 0 if met and set(steps.outcomes.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
