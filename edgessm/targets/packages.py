"""The packages that the runtime and the full install need, and which of them are here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from edgessm.errors import EdgessmError

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
FULL_INSTALL = "Run `pip install .` in a clone of edgessm, or use a machine that has all of it."
DASK_INSTALL = "Run `pip install distributed`."
# What the full install adds to the runtime, by the name of its module.
EXPORT_PACKAGES = ("torch", "brevitas", "onnx", "jinja2", "huggingface_hub")
_STAND_INS = {"onnxruntime": ["onnxruntime-gpu"]}  # the same module: installing ours would hide it


def requirements() -> list[str]:
    return [line for line in REQUIREMENTS.read_text().splitlines() if not line.startswith("#")]


def gpu_requirement(cuda_major: int) -> str:
    return f"cuda-core[cu{cuda_major}]"


def installed_version(name: str) -> str | None:
    for candidate in (name, *_STAND_INS.get(name, ())):
        try:
            return metadata.version(candidate)
        except metadata.PackageNotFoundError:
            continue
    return None


def unmet_requirements() -> list[str]:
    def is_met(name: str, lowest: str) -> bool:
        return _numbers(installed_version(name) or "") >= _numbers(lowest)

    return [line for line in requirements() if not is_met(*line.split(">="))]


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """Turn the failed import of a package that the runtime leaves out into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in EXPORT_PACKAGES:
            raise
        raise EdgessmError(
            f"Anything but a bundle needs torch and the rest of the full install, and {package} is "
            f"missing here. {FULL_INSTALL}"
        ) from None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
