"""Builds a bundle's C project into a shared library."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from edgessm.bundle import Manifest
from edgessm.errors import ExportError
from edgessm.files import replacing

C_FLAGS = ["-O2", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"]


def library_name(manifest: Manifest) -> str:
    """Where a bundle keeps its library for this kind of machine.

    The loader hands back an open library for a path that it has seen, even if the file has been
    replaced since. So the path names the model.
    """
    machine = f"{platform.system()}-{platform.machine()}".lower()
    return f"lib/{machine}/lib{manifest.name}-{manifest.fingerprint[:16]}.so"


def find_compiler() -> list[str]:
    """`$CC`, else the system's compiler, else the one in the ziglang package."""
    if chosen := os.environ.get("CC"):
        return shlex.split(chosen)
    if system := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang"):
        return [system]
    if find_spec("ziglang"):
        # Left alone, zig would use this CPU's instructions everywhere.
        return [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-g0"]
    raise ExportError("There is no C compiler here. Install one, or run `pip install ziglang`.")


def build_library(project: Path, library: Path) -> None:
    compiler = [*find_compiler(), "-std=c11", "-fPIC", *C_FLAGS]
    with tempfile.TemporaryDirectory() as objects, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_one(source: Path) -> Path:
            target = Path(objects, f"{source.stem}.o")
            _run([*compiler, "-c", source.absolute(), "-o", target])
            return target

        compiled = list(pool.map(compile_one, sorted(project.glob("src/*.c"))))
        linked = Path(objects, "engine.so")
        _run([*compiler, "-shared", *compiled, "-lm", "-o", linked])
        with replacing(library) as draft:
            shutil.copy(linked, draft)


def _run(command: list[str | Path]) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise ExportError(f"The C compiler {command[0]} was not found. Check $CC.") from None
    except subprocess.CalledProcessError as error:
        raise ExportError(
            f"{command[0]} could not build the engine. Set $CC to another C compiler.\n"
            f"{error.stderr[:2000]}"
        ) from None
