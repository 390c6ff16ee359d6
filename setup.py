"""Builds each back end as a plain shared library with the C interface of common/abi.h."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCE_FOLDERS = ["ascend_c", "common", "cpu", "sim"]
CXX = shlex.split(os.environ.get("CXX", "c++"))
# A fused multiply-add would change the bits of combine.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall", "-Wextra", "-I."]
USER_FLAGS = shlex.split(os.environ.get("CXXFLAGS", ""))


@dataclass(frozen=True)
class Unit:
    """One run of the compiler."""

    source: str
    flags: tuple[str, ...] = ()


def cpu_units() -> list[Unit]:
    instruction_sets: dict[str, list[str]] = {"Baseline": []}
    if platform.machine() == "x86_64":
        instruction_sets["Avx2"] = ["-mavx2", "-mf16c"]
        instruction_sets["Avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512vl"]
    rows = [
        Unit("cpu/rows.cpp", (f"-DUBEP_ROUTINES=k{name}Routines", *flags))
        for name, flags in instruction_sets.items()
    ]
    return [Unit("cpu/backend.cpp"), Unit("cpu/windows.cpp"), Unit("common/host/library.cpp"), *rows]


def ascend_sim_units() -> list[Unit]:
    model = [Unit(str(path), ("-Isim/aiv",)) for path in sorted(Path("sim").rglob("*.cpp"))]
    kernels = Unit("ascend_c/kernels.asc", ("-Isim/aiv", "-x", "c++"))
    return [kernels, *model, Unit("cpu/windows.cpp"), Unit("common/host/library.cpp")]


LIBRARIES = {"cpu": cpu_units()} if sys.platform == "linux" else {}


def run(command: list[str]) -> None:
    print(shlex.join(command), flush=True)
    subprocess.run(command, check=True)


class BuildLibraries(build_ext):
    """The libraries link against neither Python nor torch, so none of Python's build settings apply."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        super().run()
        for extension in self.extensions:
            shutil.copy("common/abi.h", Path(self.get_ext_fullpath(extension.name)).parent)

    def build_extension(self, ext: Extension) -> None:
        name = ext.name.rpartition("libubep_")[2]
        target = Path(self.get_ext_fullpath(ext.name))
        newest = max(os.path.getmtime(path) for path in [*ext.sources, *ext.depends])
        if not self.force and target.exists() and target.stat().st_mtime > newest:
            return
        if shutil.which(CXX[0]) is None:
            sys.exit(f"ubep needs a C++17 compiler, and {CXX[0]!r} is not there: install g++, or set CXX")
        folder = Path(self.build_temp, name)
        folder.mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        objects = {str(folder / f"{index}.o"): unit for index, unit in enumerate(LIBRARIES[name])}
        commands = [
            [*CXX, *FLAGS, *unit.flags, *USER_FLAGS, "-c", unit.source, "-o", path]
            for path, unit in objects.items()
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(run, commands))
        run([*CXX, "-shared", "-pthread", *USER_FLAGS, *objects, "-o", str(target)])


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


HEADERS = sorted(str(path) for folder in SOURCE_FOLDERS for path in Path(folder).rglob("*.h"))

setup(
    ext_modules=[
        Extension(
            f"ubep.backends.libubep_{name}",
            sorted({unit.source for unit in units}),
            depends=[*HEADERS, "setup.py"],
        )
        for name, units in LIBRARIES.items()
    ],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
