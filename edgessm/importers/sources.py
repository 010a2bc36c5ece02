"""From what the user names to a file of weights."""

import re
from pathlib import Path
from typing import NamedTuple

from edgessm.bundle import resembles_bundle
from edgessm.errors import CheckpointError

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pkl")
USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "saved_model",
    "models/saved_model",
)


class Source(NamedTuple):
    path: Path  # the weights, or the index of their shards
    name: str


def locate(source: str | Path) -> Source:
    """The weights of a file, a folder or a Hugging Face name."""
    path = Path(source).expanduser()
    if resembles_bundle(path):
        raise CheckpointError("this is a bundle. Pass the model that it was exported from.")
    if path.is_dir():
        return Source(_weights_in(path), path.resolve().name)
    if path.exists():
        return Source(path, path.stem.removesuffix(".safetensors.index").removesuffix(".bin.index"))
    if _is_hub_name(source):
        return Source(_weights_in(_download(str(source))), path.name)
    raise CheckpointError("there is no such file or folder.")


def _weights_in(folder: Path) -> Path:
    for name in USUAL_NAMES:
        if (folder / name).is_file():
            return folder / name
    found = sorted(path for path in folder.iterdir() if path.suffix in SUFFIXES and path.is_file())
    if not found:
        raise CheckpointError(f"the folder holds no weights ({', '.join(SUFFIXES)}).")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise CheckpointError(f"the folder holds several checkpoints ({names}). Name one of them.")
    return found[0]


def _is_hub_name(source: str | Path) -> bool:
    """Whether it reads as owner/model, and not as a mistyped path."""
    path = Path(source)
    shaped = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    return bool(shaped) and path.suffix not in SUFFIXES and not path.parent.exists()


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        for patterns in (
            ["*.safetensors", "*.safetensors.index.json"],
            ["pytorch_model*"],
            ["*.pt"],
        ):
            wanted = ["config.json", *patterns]
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
            if any(path.suffix in SUFFIXES for path in folder.iterdir()):
                break
    except Exception as error:  # the hub's errors have no common base, and differ by version
        reason = str(error).partition("\n")[0]
        raise CheckpointError(
            f"there is no such file or folder, and Hugging Face did not provide it: {reason}"
        ) from error
    return folder
