"""Refusing a checkpoint that claims far more than it holds, before that is allocated."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from edgessm.data.formats.safe_pickle import check_pickle
from edgessm.data.formats.source import MAX_DEPTH, MAX_EXPANSION, max_unpacked_bytes
from edgessm.errors import CheckpointError
from edgessm.models import FAMILIES
from edgessm.models.saved import MAX_MODEL_BYTES, planned_bytes, tensor_bytes
from edgessm.models.tasks import Spec

MAX_TENSORS = 20_000
LEGACY_PICKLES = 5  # a mark, a version, the platform, the payload and its storages' keys


def check_model_bytes(size_bytes: int, file_bytes: int) -> None:
    if size_bytes > max_unpacked_bytes(file_bytes):
        raise CheckpointError(
            f"it expands to more than {MAX_EXPANSION} times its size. "
            "Save the model's state_dict() again, with torch.save or as safetensors."
        )
    if size_bytes > MAX_MODEL_BYTES:
        raise CheckpointError(
            f"it holds more than {MAX_MODEL_BYTES >> 30} GiB, the limit for a model. "
            "Save the weights alone, without the optimizer's state, or use a smaller model."
        )


def check_torch_file(path: Path) -> None:
    """The archive and the pickles that `torch.load` would unpack."""
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        if file.peek(4)[:4] != b"PK\x03\x04":
            for _ in range(LEGACY_PICKLES):
                check_pickle(file, file_bytes)
            return
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            check_model_bytes(sum(member.file_size for member in members), file_bytes)
            for member in members:
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile("torch reads no other packing")
                if member.filename.lower().endswith("/data.pkl"):
                    del member.CRC  # torch may leave it out, and does not check it
                    pickled = archive.open(member).read(member.file_size)
                    check_pickle(io.BytesIO(pickled), file_bytes)


def check_tensors(payload: object, file_bytes: int) -> None:
    """A tensor can have any shape over a single stored value."""
    check_model_bytes(tensor_bytes(_tensors_in(payload)), file_bytes)


def check_keys(tensors: Mapping[str, torch.Tensor]) -> None:
    if len(tensors) > MAX_TENSORS:
        raise CheckpointError(f"it has {len(tensors):,} tensors, and the limit is {MAX_TENSORS:,}.")
    if any(key.count(".") > MAX_DEPTH for key in tensors):
        raise CheckpointError(f"its modules are nested more than {MAX_DEPTH} levels deep.")


def check_spec(payload: Mapping[Any, Any]) -> None:
    """A model from `edgessm train` is built from its settings, before its weights are seen."""
    weights = _tensors_in(payload.get("weights"))
    try:
        spec = Spec.model_validate(payload["spec"])
        if spec.family not in FAMILIES:
            return
        size_bytes = planned_bytes(spec, len(weights) + 100)
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError):
        return  # restoring it names the damage
    if size_bytes > tensor_bytes(weights) + max_unpacked_bytes(0):
        raise CheckpointError(
            "the saved model is damaged (its settings describe far more than its weights). "
            "Train it again."
        )


def _tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, Mapping):
        return [tensor for inner in value.values() for tensor in _tensors_in(inner)]
    return [value] if isinstance(value, torch.Tensor) else []
