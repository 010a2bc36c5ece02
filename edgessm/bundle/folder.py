"""Opening a bundle with its checksums, and writing one whole or not at all."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from edgessm.bundle.manifest import FORMAT_VERSION, INITIAL_STATE, MANIFEST, Manifest
from edgessm.errors import BundleError
from edgessm.files import sibling

_ELSEWHERE = "Choose another path with -o."
_AGAIN = "Copy the bundle again, or delete it and export it anew."


def is_bundle(path: Path) -> bool:
    """Whether `path` is a folder that an export wrote, whatever its condition."""
    try:
        return {"format_version", "fingerprint", "sha256"} <= set(_fields(path))
    except BundleError:
        return False


def resembles_bundle(path: Path) -> bool:
    """Whether `path` is meant as a bundle and not as a model, even if it is too damaged to open."""
    return is_bundle(path) or (path / INITIAL_STATE).is_file()


def _fields(folder: Path) -> dict:
    if not folder.exists():
        raise BundleError(f"There is no bundle at {folder}. `edgessm export` makes one.")
    if not (folder / MANIFEST).is_file():
        raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}. Export a model first.")
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise BundleError(f"{folder / MANIFEST} is damaged: {error}. {_AGAIN}") from None


def open_bundle(folder: Path) -> Manifest:
    """The manifest, once it and every file that it lists have matched their checksums."""
    fields = _fields(folder)
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BundleError(f"{folder} has the newer bundle format {version}. Upgrade edgessm.")
    checksum = fields.pop("manifest_sha256", None)
    if checksum != _digest_of_fields(fields):
        raise BundleError(f"{folder / MANIFEST} is damaged or was edited. {_AGAIN}")
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        raise BundleError(f"{folder / MANIFEST} is not valid: {error}") from None
    for name, expected in manifest.sha256.items():
        if not (folder / name).is_file():
            raise BundleError(f"{folder} is damaged: {name} is missing. {_AGAIN}")
        if _digest(folder / name) != expected:
            raise BundleError(f"{folder} is damaged: {name} has changed. {_AGAIN}")
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Complete a bundle: record the checksum of each file that is in it."""
    files = sorted(set(_files(folder)) - {MANIFEST})
    manifest = manifest.model_copy(update={"sha256": {n: _digest(folder / n) for n in files}})
    fields = manifest.model_dump()
    text = json.dumps(fields | {"manifest_sha256": _digest_of_fields(fields)}, indent=1)
    (folder / MANIFEST).write_text(text + "\n")
    return manifest


@contextmanager
def drafting(destination: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `destination` if the block succeeds."""
    destination = Path(os.path.realpath(destination))  # `resolve` raises on a loop of links
    with _writing(destination):
        check_replaceable(destination)
        new_parents = [folder for folder in destination.parents if not folder.exists()]
        draft = sibling(destination)
        draft.mkdir(parents=True)
    try:
        yield draft
        with _writing(destination):
            check_replaceable(destination)
            _replace(destination, draft)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):  # they stay if anything is in them
            for folder in new_parents:
                folder.rmdir()


@contextmanager
def _writing(destination: Path) -> Iterator[None]:
    """Name the path that the user chose, and not the hidden draft's."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise BundleError(f"{destination} cannot be written: {reason}. {_ELSEWHERE}") from None


def check_replaceable(destination: Path) -> None:
    empty = destination.is_dir() and not any(destination.iterdir())
    if os.path.lexists(destination) and not empty and not is_bundle(destination):
        raise BundleError(f"{destination} exists and is not a bundle. {_ELSEWHERE}")
    if destination.exists() and not os.access(destination, os.W_OK):
        raise BundleError(f"{destination} is read-only. {_ELSEWHERE}")
    if destination.exists() and destination.samefile(os.curdir):  # the shell would lose its folder
        raise BundleError(f"A bundle cannot replace the current folder. {_ELSEWHERE}")


def _replace(destination: Path, draft: Path) -> None:
    if not is_bundle(destination):
        draft.replace(destination)
        return
    exported = {MANIFEST, *_fields(destination)["sha256"]}
    for name in set(_files(destination)) - exported:  # what the user put there stays
        if (draft / name).exists():
            raise BundleError(f"{destination / name} is not the bundle's own file. Move it away.")
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(destination / name, draft / name, follow_symlinks=False)
    earlier = destination.rename(sibling(destination))
    try:
        draft.rename(destination)
    except BaseException:
        earlier.rename(destination)
        raise
    shutil.rmtree(earlier)


def _files(folder: Path) -> list[str]:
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
