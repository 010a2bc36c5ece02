"""Engines and sessions. Nothing here imports torch."""

from contextlib import suppress
from importlib import import_module
from os import PathLike
from pathlib import Path

from edgessm.bundle import Manifest, open_bundle
from edgessm.errors import BundleError, EdgessmError, PolicyError
from edgessm.runtime.engine import Engine, Session
from edgessm.targets.gpu import GpuError

__all__ = ["BACKENDS", "Engine", "Session", "load", "start", "start_all"]

BACKENDS = {
    "native": "native.NativeEngine",
    "onnx": "onnx_runtime.OnnxEngine",
    "cuda": "cuda.CudaEngine",
    "tensorrt": "tensorrt.TensorRtEngine",
}


def load(bundle: str | PathLike[str], backend: str = "native") -> Engine:
    """Open a bundle on the named back end. No other ever stands in for it.

    An option follows a colon, as in `onnx:cuda` or `tensorrt:plugin`.
    """
    if not isinstance(bundle, str | PathLike):
        raise BundleError(f"Pass the path of a bundle's folder, not {type(bundle).__name__}.")
    engine = start(Path(bundle), open_bundle(Path(bundle)), backend)
    engine.awaits_review = True
    return engine


def start(folder: Path, manifest: Manifest, backend: str) -> Engine:
    """An engine over files that are known to be whole."""
    backend, *option = str(backend).split(":", 1)
    if backend not in BACKENDS:
        raise EdgessmError(f"There is no back end {backend!r}. Use {' or '.join(BACKENDS)}.")
    module, name = BACKENDS[backend].split(".")
    try:
        engine_class = getattr(import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        raise EdgessmError(f"The {backend} back end needs `pip install {error.name}`.") from None
    except (ImportError, OSError) as error:
        raise EdgessmError(
            f"A library of the {backend} back end is installed but does not load ({error}). "
            "Install it anew, or use another back end."
        ) from None
    options = getattr(engine_class, "options", ())
    if option and option[0] not in options:
        known = " or ".join([backend, *(f"{backend}:{x}" for x in options)])
        raise EdgessmError(f"The {backend} back end has no option {option[0]!r}. Use {known}.")
    return engine_class(folder, manifest, *option)


def start_all(folder: Path, manifest: Manifest) -> list[Engine]:
    """An engine on each back end, but for those that cannot run this bundle here."""
    engines = []
    for backend in BACKENDS:
        with suppress(GpuError, PolicyError):
            engines.append(start(folder, manifest, backend))
    return engines
