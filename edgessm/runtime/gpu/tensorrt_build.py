"""Builds TensorRT engines from ONNX graphs, and the plugin library from its CMake project."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from edgessm.files import replacing
from edgessm.targets.board import find_gpu, identify_board
from edgessm.targets.gpu import GpuError
from edgessm.targets.packages import UnavailableError, installed_version, pip_command, pip_install

MOST_PLUGIN_EVENTS = 256  # in one call
PLUGIN_LIBRARY = "libedgessm_plugin.so"


def find_tensorrt() -> Any:
    try:
        trt = import_module("tensorrt")
    except (ImportError, OSError) as error:
        raise UnavailableError(f"TensorRT cannot be imported ({error}). {_remedy()}") from None
    if int(trt.__version__.split(".")[0]) < 10:
        raise UnavailableError(
            f"TensorRT {trt.__version__} is too old. Install 10 or later (JetPack 6.1 has 10.3), "
            "or use the cuda back end."
        )
    create(trt, trt.Runtime)
    return trt


def create(trt: Any, kind: Any) -> Any:
    """A Builder or a Runtime. If CUDA does not start, the bindings raise a TypeError."""
    try:
        return kind(logger_of(trt))
    except TypeError:
        raise UnavailableError(
            f"TensorRT {trt.__version__} cannot start CUDA. It may be built for a newer CUDA than "
            f"the driver runs. {_remedy()}"
        ) from None


def _remedy() -> str:
    """PyPI's `tensorrt` is the build for the newest CUDA, and none of its builds suits a Jetson."""
    builds = [f"tensorrt-cu{n}{part}" for n in (12, 13) for part in ("", "-libs", "-bindings")]
    if identify_board().l4t:
        install = (
            "`sudo apt install python3-libnvinfer`, and use a virtual environment made with "
            "--system-site-packages"
        )
    else:
        gpu, builds = find_gpu(), ["tensorrt", *builds]
        install = pip_install("tensorrt-cu12" if gpu and gpu.cuda_major < 13 else "tensorrt-cu13")
    if present := list(filter(installed_version, builds)):
        install = f"{pip_command('uninstall', *present)} and then {install}"
    return f"Run {install}. The cuda back end does not need TensorRT."


@cache  # TensorRT keeps the first logger that it is given for the life of the process
def logger_of(trt: Any) -> Any:
    return trt.Logger(trt.Logger.ERROR)


def build_engine(trt: Any, graph: Path) -> bytes:
    """Flags go by name, since their numbers differ between TensorRT 10 and 11."""
    builder = create(trt, trt.Builder)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger_of(trt))
    if not parser.parse_from_file(str(graph.absolute())):
        reason = str(parser.get_error(0))[:500] if parser.num_errors else "no reason given"
        raise GpuError(f"TensorRT cannot read {graph.name}: {reason}")
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # it would keep 10 bits of each factor
    _bound_open_axes(builder, network, config)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise GpuError(f"TensorRT cannot build {graph.name}; its log is on standard error.")
    return bytes(plan)


def sized(shape: Any, events: int) -> tuple[int, ...]:
    """A shape for one stream. Only the plugin's axes of streams and events are ever open."""
    return tuple(extent if extent >= 0 else events if at else 1 for at, extent in enumerate(shape))


def _bound_open_axes(builder: Any, network: Any, config: Any) -> None:
    inputs = [network.get_input(at) for at in range(network.num_inputs)]
    if open_ended := [tensor for tensor in inputs if -1 in tuple(tensor.shape)]:
        profile = builder.create_optimization_profile()
        for tensor in open_ended:
            shapes = (sized(tensor.shape, events) for events in (1, 1, MOST_PLUGIN_EVENTS))
            profile.set_shape(tensor.name, *shapes)
        config.add_optimization_profile(profile)


def build_plugin_library(project: Path, architecture: int, library: Path) -> None:
    # JetPack installs nvcc without putting it on the path.
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    for tool in ("cmake", "nvcc"):
        if not shutil.which(tool, path=path):
            raise UnavailableError(f"Building the plugin needs {tool} on the PATH. Install it.")
    with tempfile.TemporaryDirectory() as build:
        options = [f"-DCMAKE_CUDA_ARCHITECTURES={architecture}-real", "-DCMAKE_BUILD_TYPE=Release"]
        if errors := _cmake(["-S", str(project.absolute()), "-B", build, *options], path):
            raise UnavailableError(
                "CMake cannot configure the plugin. It needs TensorRT's headers: install "
                f"libnvinfer-dev, or set TENSORRT_INCLUDE_DIR.\n{errors}"
            )
        if errors := _cmake(["--build", build], path):
            raise GpuError(f"The plugin does not compile. Use the cuda back end.\n{errors}")
        with replacing(library) as draft:
            shutil.copy(Path(build, PLUGIN_LIBRARY), draft)


def _cmake(arguments: list[str], path: str) -> str:
    """What it printed if it failed, and else nothing."""
    variables = os.environ | {"PATH": path}
    done = subprocess.run(
        ["cmake", *arguments], env=variables, capture_output=True, text=True, errors="replace"
    )
    return (done.stderr or done.stdout or "It gave no reason.")[:2000] if done.returncode else ""
