"""`edgessm doctor`: what this machine can build, run and measure, and how to get the rest."""

import platform
import shlex
import shutil
from collections.abc import Callable
from functools import partial

from edgessm.errors import EdgessmError
from edgessm.report.tables import print_table, say
from edgessm.runtime import probe_onnx_runtime
from edgessm.runtime.tensorrt_build import create, find_tensorrt
from edgessm.signature import Record
from edgessm.targets import packages
from edgessm.targets.board import Board, Gpu, find_gpu, identify_board
from edgessm.targets.compiler import find_compiler
from edgessm.targets.gpu import check_nvrtc, find_device
from edgessm.targets.messages import in_own_process
from edgessm.targets.meters import Processor, find_meter


class Capability(Record):
    ability: str
    available: bool
    detail: str  # what was found, or else what is missing and how to get it


class Diagnosis(Record):
    board: Board
    gpu: Gpu | None
    python: str
    findings: list[Capability]


def doctor() -> Diagnosis:
    """Look at what is installed, and change nothing. `verify` tries the back ends on a bundle."""
    board, gpu = identify_board(), find_gpu()
    probes: dict[str, Callable[[], str]] = {
        "run and measure bundles": _runtime,
        "train and export": partial(_installed, packages.EXPORT_PACKAGES, packages.FULL_INSTALL),
        "compile C": _compiler,
        "export --target": partial(_installed, ("ziglang",)),
        "back end onnx": lambda: f"onnxruntime {probe_onnx_runtime()}",
        "back end cuda": partial(_on_gpu, _cuda, board, gpu),
        "back end tensorrt": partial(_on_gpu, _tensorrt, board, gpu),
        "measure energy, CPU": partial(_meter, "cpu"),
        "measure energy, GPU": partial(_meter, "gpu"),
        "sweeps on --scheduler": partial(_installed, ("distributed",)),
        "deploy and --on": partial(_program, "ssh", "Install OpenSSH's client."),
    }
    findings = [_probe(ability, probe) for ability, probe in probes.items()]
    return Diagnosis(board=board, gpu=gpu, python=platform.python_version(), findings=findings)


def print_diagnosis(diagnosis: Diagnosis) -> None:
    board, gpu = diagnosis.board, diagnosis.gpu
    say(f"{board}, Python {diagnosis.python}" + (f", {gpu.name} (sm_{gpu.sm})" if gpu else ""))
    if board.target:
        say(f"To export for this machine on another, pass --target {board.target}.")
    print_table(
        ["", "", ""],
        [(f.ability, "yes" if f.available else "no", f.detail) for f in diagnosis.findings],
    )


def _probe(ability: str, probe: Callable[[], str]) -> Capability:
    """A probe says what it found, or raises the remedy."""
    try:
        return Capability(ability=ability, available=True, detail=probe())
    except EdgessmError as error:
        return Capability(ability=ability, available=False, detail=str(error))


def _runtime() -> str:
    if unmet := packages.unmet_requirements():
        raise EdgessmError(f"Run {packages.pip_install(*unmet)}.")
    return "the runtime is complete"


def _installed(names: tuple[str, ...], advice: str = "") -> str:
    versions = {name: packages.installed_version(name) for name in names}
    if missing := [name for name, version in versions.items() if not version]:
        advice = advice or f"Run {packages.pip_install(*missing)}."
        raise EdgessmError(f"Missing: {', '.join(missing)}. {advice}")
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _program(name: str, advice: str) -> str:
    if not (path := shutil.which(name)):
        raise EdgessmError(f"Missing: {name}. {advice}")
    return path


def _compiler() -> str:
    program, *options = find_compiler()
    return shlex.join([_program(program, "Check $CC."), *options])


def _meter(processor: Processor) -> str:
    meter = find_meter(processor)
    return f"{meter.name}: {', '.join(meter.rails)}"


def _on_gpu(probe: Callable[[], str], board: Board, gpu: Gpu | None) -> str:
    """In a process of its own, since a library that does not fit the driver may abort."""
    if gpu:
        return str(in_own_process(probe))
    if board.l4t:
        raise EdgessmError(
            "The GPU does not answer. Run `sudo apt install nvidia-jetpack`, and join the groups "
            "video and render."
        )
    raise EdgessmError("No NVIDIA GPU answers. If there is one, install its driver.")


def _cuda() -> str:
    major, minor = check_nvrtc(find_device().architecture)
    return f"cuda-bindings {packages.installed_version('cuda-bindings')}, NVRTC {major}.{minor}"


def _tensorrt() -> str:
    find_device()
    trt = find_tensorrt()
    create(trt, trt.Builder)
    return f"TensorRT {trt.__version__}"
