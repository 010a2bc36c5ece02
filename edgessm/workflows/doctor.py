"""`edgessm doctor`: what this machine can build, run and measure, and how to get the rest."""

import platform
import shlex
import shutil
from importlib.util import find_spec

from edgessm.errors import EdgessmError
from edgessm.signature import Record
from edgessm.targets import packages
from edgessm.targets.board import Board, Gpu, find_gpu, identify_board
from edgessm.targets.compiler import find_compiler


class Finding(Record):
    ability: str
    available: bool
    detail: str  # what was found, or else what is missing and how to get it


class Diagnosis(Record):
    board: Board
    gpu: Gpu | None
    python: str
    findings: list[Finding]


def doctor() -> Diagnosis:
    """Look at what is installed, and change nothing. `verify` tries the back ends on a bundle."""
    board, gpu = identify_board(), find_gpu()
    no_gpu = None if gpu else _driver_advice(board)
    cuda_advice = f"Run `pip install '{packages.gpu_requirement(gpu.cuda_major)}'`." if gpu else ""
    findings = [
        _runtime(),
        _packages("train and export", packages.EXPORT_PACKAGES, packages.FULL_INSTALL),
        _compiler(),
        _packages("export --target", ("ziglang",), "Run `pip install ziglang`."),
        _packages("back end onnx", ("onnxruntime",), "Run `pip install onnxruntime`."),
        _packages("back end cuda", ("cuda-core",), cuda_advice, no_gpu),
        _tensorrt(board, no_gpu),
        _ssh(),
    ]
    return Diagnosis(board=board, gpu=gpu, python=platform.python_version(), findings=findings)


def _runtime() -> Finding:
    unmet = packages.unmet_requirements()
    detail = f"Run `pip install {shlex.join(unmet)}`." if unmet else "the runtime is complete"
    return Finding(ability="run and measure bundles", available=not unmet, detail=detail)


def _packages(
    ability: str, names: tuple[str, ...], advice: str, obstacle: str | None = None
) -> Finding:
    versions = {name: packages.installed_version(name) for name in names}
    if missing := [name for name, version in versions.items() if not version]:
        obstacle = obstacle or f"Missing: {', '.join(missing)}. {advice}"
    found = ", ".join(f"{name} {version}" for name, version in versions.items())
    return Finding(ability=ability, available=not obstacle, detail=obstacle or found)


def _compiler() -> Finding:
    ability = "compile C"
    try:
        command = find_compiler()
    except EdgessmError as error:
        return Finding(ability=ability, available=False, detail=str(error))
    if not (command and shutil.which(command[0])):
        return Finding(ability=ability, available=False, detail="$CC names no program. Unset it.")
    return Finding(ability=ability, available=True, detail=shlex.join(command))


def _tensorrt(board: Board, no_gpu: str | None) -> Finding:
    if board.l4t:
        advice = (
            "Run `sudo apt install python3-libnvinfer`, and use the system's Python or an "
            "environment made with --system-site-packages."
        )
    else:
        advice = "Run `pip install tensorrt`."
    obstacle = no_gpu or (None if find_spec("tensorrt") else f"Missing: tensorrt. {advice}")
    found = f"tensorrt {packages.installed_version('tensorrt') or 'of unknown version'}"
    return Finding(ability="back end tensorrt", available=not obstacle, detail=obstacle or found)


def _ssh() -> Finding:
    path = shutil.which("ssh")
    detail = path or "Missing: ssh. Install OpenSSH's client."
    return Finding(ability="deploy and --on", available=bool(path), detail=detail)


def _driver_advice(board: Board) -> str:
    if board.l4t:
        return (
            "The GPU does not answer. Run `sudo apt install nvidia-jetpack`, and join the groups "
            "video and render."
        )
    return "No NVIDIA GPU answers. If there is one, install its driver."
