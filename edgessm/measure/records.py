"""Small records on disk, and the digests that name them."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from edgessm.data import Events
from edgessm.files import replacing
from edgessm.signature import Record

ORIGIN = "origin.json"  # in the bundle of a model that was trained here

RecordType = TypeVar("RecordType", bound=Record)


def read_record(path: Path, kind: type[RecordType]) -> RecordType | None:
    """None if it is missing or damaged."""
    with suppress(FileNotFoundError, ValueError):
        return kind.model_validate_json(path.read_bytes())
    return None


def write_record(path: Path, note: Record) -> None:
    with replacing(path) as draft:
        draft.write_text(note.model_dump_json(indent=1), encoding="utf-8")


def digest_of(facts: object, *parts: Events) -> str:
    digest = hashlib.sha256(repr(facts).encode())
    for events in parts:
        for array in (events.bounds, *events.columns.values()):
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]
