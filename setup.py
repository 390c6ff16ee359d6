"""Builds each back end as a plain shared library with the C interface of common/abi.h."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


def words(variable: str, default: str = "") -> tuple[str, ...]:
    try:
        return tuple(shlex.split(os.environ.get(variable, "").strip() or default))
    except ValueError as error:
        sys.exit(f"{variable}={os.environ[variable]!r} cannot be split into words: {error}")


HEADERS = sorted(str(path) for top in ("ascend_c", "common", "cpu", "sim") for path in Path(top).rglob("*.h"))
# Not pip's temporary folder, so that the next install finds them.
OBJECTS = Path("build/objects")
CXX = words("CXX", "c++")
# A fused multiply-add would change the bits of combine.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall", "-Wextra", "-I."]
USER_FLAGS = words("CXXFLAGS")
# The kernels place every event and barrier themselves.
ASCEND_FLAGS = "--npu-arch=dav-2201 -O2 -std=c++17 --cce-auto-sync=off -DASCENDC_DUMP=0"


@dataclass(frozen=True)
class Unit:
    """One run of the host's compiler or, with nothing but its own flags, of a device's."""

    source: str
    flags: tuple[str, ...] = ()
    device_compiler: str | None = None


@dataclass(frozen=True)
class Library:
    units: Sequence[Unit]
    linker: tuple[str, ...] = (*CXX, "-shared", "-pthread", *USER_FLAGS)
    needs: tuple[str, ...] = ()  # linker arguments that follow the objects
    optional: bool = False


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


def model_units(folder: str) -> list[Unit]:
    sources = [*sorted(Path("sim").glob("*.cpp")), *sorted(Path(folder).glob("*.cpp"))]
    return [*(Unit(str(path)) for path in sources), Unit("cpu/windows.cpp"), Unit("common/host/library.cpp")]


def ascend_sim_units() -> list[Unit]:
    return [Unit("ascend_c/kernels.asc", ("-Isim/aiv", "-x", "c++")), *model_units("sim/aiv")]


def ascend_library(optional: bool) -> Library:
    """The host's compiler takes the host code. bisheng takes the kernels, and links in their runtime."""
    remedy = "install the CANN toolkit, 8.5 or later, and source its set_env.sh"
    if not (home := os.environ.get("ASCEND_HOME_PATH")):
        raise LookupError(f"ASCEND_HOME_PATH is not set; {remedy}")
    cann = Path(home).absolute()
    if not (cann / "include/acl/acl_rt.h").exists():
        raise LookupError(f"ASCEND_HOME_PATH={home} has no include/acl/acl_rt.h; {remedy}")
    folders = [cann / "bin", cann / "compiler/ccec_compiler/bin", *os.get_exec_path()]
    if not (bisheng := shutil.which("bisheng", path=os.pathsep.join(map(str, folders)))):
        raise LookupError(f"bisheng is neither under ASCEND_HOME_PATH={home} nor on PATH; {remedy}")
    flags = (*words("UBEP_ASCEND_FLAGS", ASCEND_FLAGS), "-fPIC", f"-I{Path.cwd()}", f"-I{cann / 'include'}")
    kernels = Unit(str(Path("ascend_c/kernels.asc").absolute()), flags, bisheng)
    acl = ("-isystem", str(cann / "include"))
    host = [Unit(str(path), acl) for path in sorted(Path("ascend_c/host").glob("*.cpp"))]
    return Library(
        [kernels, *host, Unit("common/host/library.cpp")],
        linker=(bisheng, "-shared", "-fPIC"),
        needs=(f"-L{cann / 'lib64'}", "-lascendcl", "-lstdc++", *words("UBEP_ASCEND_LINK_FLAGS")),
        optional=optional,
    )


# Each raises LookupError if its toolchain is missing.
ACCELERATORS = {"ascend": ascend_library}
LIBRARIES = {"cpu": cpu_units(), "ascend_sim": ascend_sim_units(), "simt_sim": model_units("sim/simt")}


def choose_libraries() -> dict[str, Library]:
    """Those that need only the host's compiler, then the accelerators that are named, or else at hand."""
    chosen = {name: Library(units) for name, units in LIBRARIES.items()} if sys.platform == "linux" else {}
    given = os.environ.get("UBEP_BACKENDS")
    for name in ACCELERATORS if given is None else given.lower().replace(",", " ").split():
        if name.replace("-", "_") in chosen:
            continue
        if name not in ACCELERATORS:
            sys.exit(
                f"UBEP_BACKENDS names {name!r}; choose from {', '.join(ACCELERATORS)}, or leave it empty"
            )
        try:
            chosen[name] = ACCELERATORS[name](given is None)
        except LookupError as problem:
            if given is not None:
                sys.exit(f"UBEP_BACKENDS names {name}, which cannot be built: {problem}")
    return chosen


def is_newer(target: Path, inputs: Iterable[str | Path]) -> bool:
    """Inputs count from their last change of any kind, since an installer gives its files old dates."""
    try:
        return all(os.path.getctime(path) < os.path.getmtime(target) for path in inputs)
    except FileNotFoundError:
        return False


def place(stem: str, command: Sequence[str], suffix: str) -> Path:
    """A file is named after the command that makes it, so a change of flags makes another."""
    digest = hashlib.sha256(shlex.join(command).encode()).hexdigest()[:12]
    return OBJECTS / f"{stem}-{digest}{suffix}"


def make(target: Path, command: Sequence[str]) -> None:
    """The target appears whole or not at all, dated from the start, so that a later edit is newer."""
    OBJECTS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=OBJECTS) as folder:
        start, draft = os.stat(folder).st_mtime_ns, Path(folder, target.name).absolute()
        command = [*command, "-o", str(draft)]
        print(shlex.join(command), flush=True)
        if subprocess.run(command).returncode != 0:
            raise CompileError(f"this command failed: {shlex.join(command)}")
        os.utime(draft, ns=(start, start))
        for made in sorted(draft.parent.iterdir(), key=draft.__eq__):
            made.replace(OBJECTS / made.name)


def compile_unit(unit: Unit, force: bool = False) -> Path:
    if unit.device_compiler:
        command = [unit.device_compiler, *unit.flags, "-c", unit.source]
    else:
        command = [*CXX, *FLAGS, *unit.flags, *USER_FLAGS, "-MMD", "-c", unit.source]
    target = place(Path(unit.source).stem, command, ".o")
    rule = target.with_suffix(".d")
    inputs = [unit.source, *HEADERS, shutil.which(command[0]) or command[0]]
    if rule.exists() and not unit.device_compiler:
        inputs = [*shlex.split(rule.read_text().replace("\\\n", " ").partition(": ")[2]), inputs[-1]]
    if force or not is_newer(target, inputs):
        make(target, command)
    return target


def link(name: str, library: Library, force: bool = False) -> Path:
    if shutil.which(CXX[0]) is None:
        sys.exit(f"ubep needs a C++17 compiler, and {CXX[0]!r} is not there: install g++, or set CXX")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda unit: compile_unit(unit, force), library.units))
    command = [*library.linker, *map(str, objects), *library.needs]
    target = place(name, command, ".so")
    if force or not is_newer(target, objects):
        make(target, command)
    return target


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
        # If an optional library fails to build, an older one must not be installed in its place.
        target.unlink(missing_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(link(name, choose_libraries()[name], bool(self.force)), target)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension(f"ubep.backends.libubep_{name}", sources=[], optional=library.optional)
            for name, library in choose_libraries().items()
        ],
        cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
    )
