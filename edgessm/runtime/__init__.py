"""Engines and sessions. Nothing here imports torch."""

import sys
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, cast

from edgessm.bundle import Manifest, open_bundle
from edgessm.errors import BundleError, CheckError, EdgessmError, PolicyError
from edgessm.runtime.engine import Engine, Session
from edgessm.targets.board import read_fact
from edgessm.targets.gpu import GpuError
from edgessm.targets.messages import NoAnswerError, in_own_process
from edgessm.targets.packages import UnavailableError, pip_install
from edgessm.units import check_count

__all__ = ["BACKENDS", "Backend", "Engine", "Session", "load", "open_engine", "start", "start_all"]

BACKENDS = {
    "native": ("native", "NativeEngine"),
    "onnx": ("onnx_runtime", "OnnxEngine"),
    "cuda": ("cuda", "CudaEngine"),
    "tensorrt": ("tensorrt", "TensorRtEngine"),
}
GPU_BACKENDS = ("cuda", "tensorrt")
OFFLINE_CORES = Path("/sys/devices/system/cpu/offline")


class Backend(NamedTuple):
    name: str
    option: str | None

    @staticmethod
    def parse(text: str) -> "Backend":
        name, colon, option = str(text).partition(":")
        if name not in BACKENDS:
            raise EdgessmError(f"There is no back end {name!r}. Use {' or '.join(BACKENDS)}.")
        return Backend(name, option if colon else None)

    @property
    def processor(self) -> Literal["cpu", "gpu"]:
        return "gpu" if self.name in GPU_BACKENDS or self.option in GPU_BACKENDS else "cpu"

    def engine_class(self) -> Any:
        """This imports the back end's libraries."""
        if self.name == "onnx" and "onnxruntime" not in sys.modules and read_fact(OFFLINE_CORES):
            probe_onnx_runtime()
        module, name = BACKENDS[self.name]
        return getattr(_imported(f"{__name__}.{module}", self.name), name)


def load(bundle: str | PathLike[str], backend: str = "native", threads: int = 1) -> Engine:
    """Open a bundle on the named back end. No other ever stands in for it.

    An option follows a colon, as in `onnx:cuda` or `tensorrt:plugin`. A large model's step is
    shared among `threads`, with the same bits; `engine.threads` says how many it uses.
    """
    engine = open_engine(bundle, backend, threads)
    engine.awaits_review = True
    return engine


def open_engine(bundle: str | PathLike[str], backend: str = "native", threads: int = 1) -> Engine:
    """`load`, for a tool that checks its own events: a whole file says more than its start."""
    check_count("--threads", threads, 1)
    if threads > 1 and backend != "native":
        raise EdgessmError(f"Only the native back end takes threads. Leave them out for {backend}.")
    if not isinstance(bundle, str | PathLike):
        raise BundleError(f"Pass the path of a bundle's folder, not {type(bundle).__name__}.")
    engine = start(Path(bundle), open_bundle(Path(bundle)), backend)
    if threads > 1:
        cast(Any, engine).start_threads(threads)
    return engine


def start(folder: Path, manifest: Manifest, backend: str) -> Engine:
    """An engine over files that are known to be whole."""
    name, option = chosen = Backend.parse(backend)
    engine_class = chosen.engine_class()
    if option is None:
        return engine_class(folder, manifest)
    if option not in (options := getattr(engine_class, "options", ())):
        known = " or ".join([name, *(f"{name}:{x}" for x in options)])
        raise EdgessmError(f"The {name} back end has no option {option!r}. Use {known}.")
    return engine_class(folder, manifest, option)


def start_all(folder: Path, manifest: Manifest) -> list[Engine]:
    """An engine on each back end, but for those that this machine or this bundle rules out."""
    engines = []
    for backend in BACKENDS:
        try:
            engines.append(start(folder, manifest, backend))
        except UnavailableError:
            if backend not in GPU_BACKENDS:
                raise
        except PolicyError:  # the bundle is older than policies on this back end
            continue
        except GpuError as error:
            raise CheckError(
                f"The {backend} back end is installed, but fails on this model. To leave the GPU "
                f"out, run again with CUDA_VISIBLE_DEVICES set to nothing.\n{error}"
            ) from None
    return engines


def probe_onnx_runtime() -> str:
    """Its version, from another process: some releases abort on import if cores are offline."""
    try:
        return str(in_own_process(_onnx_runtime_version))
    except NoAnswerError as error:
        remedy = f"Run {pip_install('--upgrade', '--force-reinstall', 'onnxruntime')}"
        if read_fact(OFFLINE_CORES):
            remedy = "Bring all CPU cores online (on a Jetson, choose nvpmodel's MAXN mode)"
        raise UnavailableError(
            f"ONNX Runtime crashes when it is imported. {remedy}, or use another back end.\n{error}"
        ) from None


def _onnx_runtime_version() -> str:
    return str(_imported("onnxruntime", "onnx").__version__)


def _imported(module: str, backend: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        install = pip_install(str(error.name).partition(".")[0])
        raise UnavailableError(f"The {backend} back end needs {install}.") from None
    except (ImportError, OSError) as error:
        raise UnavailableError(
            f"A library of the {backend} back end is installed but does not load ({error}). "
            "Install it anew, or use another back end."
        ) from None
