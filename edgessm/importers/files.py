"""Reading a checkpoint as tensors and plain values. No code in it ever runs."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from edgessm.data.config_file import read_config
from edgessm.data.formats import source as kinds
from edgessm.data.formats.safe_pickle import OversizedPickle
from edgessm.errors import CheckpointError
from edgessm.importers.bounds import check_keys, check_model_bytes, check_tensors, check_torch_file

WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module", "net", "weights")
WRAPPER_MODULES = ("module", "_orig_mod")  # added by DataParallel and by torch.compile
FOLDER_FLAG = 0x10  # on a member of an archive; torch then leaves its tensor unfilled

_FROM_SOURCE = (
    ", which edgessm does not read. Export the torch module that it was made from: "
    "`edgessm export my_file.py:build`, with `--weights FILE` for its state_dict()."
)
OTHER_REMEDY = ", not a PyTorch checkpoint or a safetensors file."
REMEDIES = {
    kinds.LFS_POINTER: ". Fetch it with `git lfs pull`.",
    **dict.fromkeys([kinds.ONNX, kinds.TORCHSCRIPT, kinds.TORCH_EXPORT], _FROM_SOURCE),
    **dict.fromkeys(kinds.ARCHIVES, f"{OTHER_REMEDY} Unpack it, and name the file inside."),
}

_numpy_scalar = np.float64().__reduce__()[0]
# What training scripts save beside the weights: their arguments, paths and the last loss.
PLAIN_TYPES: list[Any] = [
    argparse.Namespace,
    (PosixPath, "pathlib.PosixPath"),
    (PosixPath, "pathlib._local.PosixPath"),
    (_numpy_scalar, "numpy.core.multiarray.scalar"),
    (_numpy_scalar, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "bool")),
]


def read_payload(path: Path) -> Mapping[Any, Any]:
    """Whatever dictionary the file holds, or the shards that it lists."""
    files = shards_of(path) if path.name.endswith(".index.json") else [path]
    file_bytes = sum(file.stat().st_size for file in files)
    check_model_bytes(file_bytes, file_bytes)
    payload = {key: value for file in files for key, value in _read_dictionary(file).items()}
    check_tensors(payload, file_bytes)
    return payload


def shards_of(index: Path) -> list[Path]:
    try:
        names = sorted({Path(name).name for name in read_config(index)["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index.name} is not an index of shards: {error!r}.") from error
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        raise CheckpointError(f"{index.name} lists shards that are missing: {', '.join(missing)}.")
    return [index.parent / name for name in names]


def _read_dictionary(path: Path) -> Mapping[Any, Any]:
    payload = _read_file(path)
    if not isinstance(payload, Mapping):
        raise CheckpointError(
            f"it holds a {type(payload).__name__}. Save the model's state_dict()."
        )
    return payload


def check_checksums(path: Path) -> None:
    """`torch.load` ignores them, and would take a changed bit for a weight."""
    if not zipfile.is_zipfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            recorded = any(member.CRC for member in members)  # torch can leave them out
            skipped = any(member.external_attr & FOLDER_FLAG for member in members)
            whole = not skipped and not (recorded and archive.testzip())
    except Exception:  # a damaged archive raises nearly anything
        whole = False
    if not whole:
        raise CheckpointError(f"{path.name} has changed since it was saved. Copy it again.")


def find_tensors(payload: Mapping[Any, Any]) -> dict[str, Tensor]:
    """The state_dict inside a payload, under the names that the bare model would give it."""
    for key in WRAPPER_KEYS:
        if isinstance(payload.get(key), Mapping):
            return find_tensors(payload[key])
    tensors = _tensors_of(payload) or {
        f"{key}.{name}": tensor
        for key, value in payload.items()
        if isinstance(value, Mapping)
        for name, tensor in _tensors_of(value).items()
    }
    check_keys(tensors)
    return tensors


def unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPER_MODULES)


def _tensors_of(mapping: Mapping[Any, Any]) -> dict[str, Tensor]:
    return {unwrapped(str(key)): value for key, value in mapping.items() if torch.is_tensor(value)}


def _read_file(path: Path) -> object:
    with path.open("rb") as file:
        start, kind = file.read(32), kinds.kind_of(file)
    is_safetensors = start[8:9] == b"{" and start[4:8] == bytes(4)
    if kind and kind != kinds.CHECKPOINT and not is_safetensors:
        raise CheckpointError(f"{path.name} is {kind}{REMEDIES.get(kind, OTHER_REMEDY)}")
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        check_torch_file(path)
        with torch.serialization.safe_globals(PLAIN_TYPES), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about some files before it refuses them
            return torch.load(path, map_location="cpu", weights_only=True)
    except CheckpointError:
        raise
    except Exception as error:  # damaged bytes surface as almost any exception
        raise CheckpointError(_explain(path, error)) from error


def _explain(path: Path, error: Exception) -> str:
    if isinstance(error, OversizedPickle):
        return f"{error}. Save the model's state_dict() alone."
    refused = re.search(r"GLOBAL ([\w.]+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and refused:
        return (
            f"{path.name} holds a Python object ({refused[1]}), and loading it could run code. "
            "Only tensors and plain values are read: save the model's state_dict() instead."
        )
    return (
        f"{path.name} is truncated, damaged, or neither a PyTorch nor a safetensors file. "
        "Copy or save it again."
    )
