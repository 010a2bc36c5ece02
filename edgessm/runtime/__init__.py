"""Engines and sessions. Nothing here imports torch."""

from importlib import import_module
from os import PathLike
from pathlib import Path

from edgessm.bundle import Manifest, open_bundle
from edgessm.errors import EdgessmError
from edgessm.runtime.engine import Engine, Session

__all__ = ["BACKENDS", "Engine", "Session", "load", "start"]

BACKENDS = {"native": "native.NativeEngine", "onnx": "onnx_runtime.OnnxEngine"}


def load(bundle: str | PathLike[str], backend: str = "native") -> Engine:
    """Open a bundle on the named back end. No other ever stands in for it."""
    return start(Path(bundle), open_bundle(Path(bundle)), backend)


def start(folder: Path, manifest: Manifest, backend: str) -> Engine:
    """An engine over files that are known to be whole."""
    if backend not in BACKENDS:
        raise EdgessmError(f"There is no back end {backend!r}. Use {' or '.join(BACKENDS)}.")
    module, name = BACKENDS[backend].split(".")
    try:
        engine_class = getattr(import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        raise EdgessmError(f"The {backend} back end needs `pip install {error.name}`.") from None
    return engine_class(folder, manifest)
