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
from edgessm.targets.gpu import GpuError

MOST_PLUGIN_EVENTS = 256  # in one call
PLUGIN_LIBRARY = "libedgessm_plugin.so"


def find_tensorrt() -> Any:
    try:
        trt = import_module("tensorrt")
    except (ImportError, OSError) as error:
        raise GpuError(
            f"TensorRT cannot be imported ({error}). On a Jetson it comes with JetPack: make the "
            "virtual environment with --system-site-packages. Elsewhere, run "
            "`pip install tensorrt`. The cuda back end does not need it."
        ) from None
    if int(trt.__version__.split(".")[0]) < 10:
        raise GpuError(
            f"TensorRT {trt.__version__} is too old. Install 10 or later (JetPack 6.1 has 10.3), "
            "or use the cuda back end."
        )
    return trt


@cache  # TensorRT keeps the first logger that it is given for the life of the process
def logger_of(trt: Any) -> Any:
    return trt.Logger(trt.Logger.ERROR)


def build_engine(trt: Any, graph: Path) -> bytes:
    """Flags go by name, since their numbers differ between TensorRT 10 and 11."""
    builder = trt.Builder(logger_of(trt))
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
            raise GpuError(f"Building the plugin needs {tool}. Install it, or put it on the PATH.")
    with tempfile.TemporaryDirectory() as build:
        options = [f"-DCMAKE_CUDA_ARCHITECTURES={architecture}-real", "-DCMAKE_BUILD_TYPE=Release"]
        for arguments in (
            ["-S", str(project.absolute()), "-B", build, *options],
            ["--build", build],
        ):
            done = subprocess.run(
                ["cmake", *arguments],
                env=os.environ | {"PATH": path},
                capture_output=True,
                text=True,
                errors="replace",
            )
            if done.returncode:
                raise GpuError(
                    "CMake could not build the plugin. It needs TensorRT's headers: install "
                    f"libnvinfer-dev, or set TENSORRT_INCLUDE_DIR.\n{done.stderr[:2000]}"
                )
        with replacing(library) as draft:
            shutil.copy(Path(build, PLUGIN_LIBRARY), draft)
