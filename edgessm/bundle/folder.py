"""A bundle's manifest, and the checksums that it keeps of the files."""

import hashlib
import json
import os
from pathlib import Path

from pydantic import ValidationError

from edgessm.bundle.consistency import first_fault
from edgessm.bundle.manifest import FORMAT_VERSION, INITIAL_STATE, MANIFEST, Manifest
from edgessm.bundle.migration import from_format_1
from edgessm.errors import BundleError

MAX_MANIFEST_BYTES = 64 * 2**20
_AGAIN = "Copy the bundle again, or delete it and export it anew."


def is_bundle(path: Path) -> bool:
    """Whether `path` is a folder that an export wrote, whatever its condition."""
    try:
        return {"format_version", "fingerprint", "sha256"} <= set(read_fields(path))
    except BundleError:
        return False


def resembles_bundle(path: Path) -> bool:
    """Whether `path` is meant as a bundle and not as a model, even if it is too damaged to open."""
    return is_bundle(path) or (path / INITIAL_STATE).is_file()


def read_fields(folder: Path) -> dict:
    """What the manifest says, unchecked."""
    if not folder.exists():
        raise BundleError(f"There is no bundle at {folder}. `edgessm export` makes one.")
    if not (folder / MANIFEST).is_file():
        raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}. Export a model first.")
    if (folder / MANIFEST).stat().st_size > MAX_MANIFEST_BYTES:
        raise BundleError(f"{folder / MANIFEST} is over {MAX_MANIFEST_BYTES >> 20} MiB. {_AGAIN}")
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise BundleError(f"{folder / MANIFEST} is damaged: {error}. {_AGAIN}") from None


def open_bundle(folder: Path) -> Manifest:
    """The manifest, once it and every file that it lists have matched their checksums."""
    fields = read_fields(folder)
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BundleError(f"{folder} has the newer bundle format {version}. Upgrade edgessm.")
    checksum = fields.pop("manifest_sha256", None)
    if checksum != _digest_of_fields(fields):
        raise BundleError(f"{folder / MANIFEST} is damaged or was edited. {_AGAIN}")
    manifest = _validated(fields, folder)
    for name, expected in manifest.sha256.items():
        if not os.path.isfile(folder / name):  # noqa: PTH113 (pathlib raises for a long name)
            raise BundleError(f"{folder} is damaged: {name} is missing. {_AGAIN}")
        if _digest(folder / name) != expected:
            raise BundleError(f"{folder} is damaged: {name} has changed. {_AGAIN}")
    return manifest


def _validated(fields: dict, folder: Path) -> Manifest:
    try:
        is_format_1 = fields.get("format_version") == 1
        manifest = from_format_1(fields) if is_format_1 else Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        fault: str | None = f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}"
    else:
        fault = first_fault(manifest)
    if fault:
        raise BundleError(f"{folder / MANIFEST} is not valid: {fault}. {_AGAIN}")
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Complete a bundle: record the checksum of each file that is in it."""
    files = sorted(set(files_in(folder)) - {MANIFEST})
    digests = {name: _digest(folder / name) for name in files}
    manifest = manifest.model_copy(update={"format_version": FORMAT_VERSION, "sha256": digests})
    fields = manifest.model_dump()
    text = json.dumps(fields | {"manifest_sha256": _digest_of_fields(fields)}, indent=1)
    (folder / MANIFEST).write_text(text + "\n")
    return manifest


def files_in(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return [path.relative_to(folder).as_posix() for path in found]


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _digest_of_fields(fields: dict) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
