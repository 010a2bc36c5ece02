"""A bundle's folder: written whole or not at all, and opened only if it is intact."""

import fcntl
import hashlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from edgessm.bundle.manifest import FORMAT_VERSION, INITIAL_STATE, MANIFEST, Manifest
from edgessm.bundle.migration import from_format_1
from edgessm.errors import BundleError
from edgessm.files import sibling

MAX_STATE_BYTES = 2**30  # of one stream
MAX_EVENT_VALUES = 2**24  # ids, features or outputs

MAX_MANIFEST_BYTES = 64 * 2**20
_AGAIN = "Copy the bundle again, or delete it and export it anew."

_DRAFT_PREFIX = ".edgessm-draft-"
_ELSEWHERE = "Choose another path with -o."


def is_bundle(path: Path) -> bool:
    """Whether `path` is a folder that an export wrote, whatever its condition."""
    try:
        return {"format_version", "fingerprint", "sha256"} <= set(read_fields(path))
    except BundleError:
        return False


def resembles_bundle(path: Path) -> bool:
    """Whether `path` is meant as a bundle and not as a model, even if it is too damaged to open."""
    return is_bundle(path) or (path / INITIAL_STATE).is_file()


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


def read_fields(folder: Path) -> dict:
    """The manifest's JSON, not yet validated."""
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


def _validated(fields: dict, folder: Path) -> Manifest:
    try:
        is_format_1 = fields.get("format_version") == 1
        manifest = from_format_1(fields) if is_format_1 else Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        fault: str | None = f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}"
    else:
        fault = next((fault for holds, fault in _rules(manifest) if not holds), None)
    if fault:
        raise BundleError(f"{folder / MANIFEST} is not valid: {fault}. {_AGAIN}")
    return manifest


def _rules(manifest: Manifest) -> Iterator[tuple[bool, str]]:
    """What must hold, beyond the types of the fields, before the manifest's sizes are allocated."""
    for path in map(PurePosixPath, manifest.sha256):
        yield not path.is_absolute() and ".." not in path.parts, f"{path} is outside the bundle"

    end = 0
    for field in manifest.state:
        fits = field.offset_bytes == end and field.size <= field.size_bytes
        yield fits, f"{field.name} does not fit its place in the state"
        end += field.size_bytes
    decoded = sum(math.prod(slot.shape) for slot in manifest.slots)
    yield max(end, decoded) <= MAX_STATE_BYTES, f"its state is over {MAX_STATE_BYTES >> 30} GiB"

    yield (manifest.window is None) == (manifest.hop is None), "a window needs a hop"
    yield bool(manifest.outputs.get("step")), "it has no outputs"
    for name in manifest.meaning.roles:
        known = any(name in shapes for shapes in manifest.outputs.values())
        yield known, "it gives a role to an output that it does not have"
    ids, features = manifest.signature.ids, manifest.signature.features
    counts = [sum(map(math.prod, shapes.values())) for shapes in manifest.outputs.values()]
    for count in [*counts, *(given.count for given in (ids, features) if given)]:
        yield 0 <= count <= MAX_EVENT_VALUES, f"an event has 0 to {MAX_EVENT_VALUES:,} values"
    if ids:
        yield 0 <= (ids.unknown or 0) < ids.count, "its unknown id is not among its ids"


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


@contextmanager
def drafting(destination: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `destination` if the block succeeds.

    Temporary files may lie beside that folder. They are removed with it.
    """
    destination = Path(os.path.realpath(destination))  # `resolve` raises on a loop of links
    with _writing(destination):
        check_replaceable(destination)
        new_parents = [folder for folder in destination.parents if not folder.exists()]
        destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        with ExitStack() as stack:
            with _writing(destination):
                draft = stack.enter_context(_hidden_folder(destination.parent)) / "bundle"
                draft.mkdir()
            yield draft
            with _writing(destination):
                check_replaceable(destination)
                _replace(destination, draft)
    finally:
        with suppress(OSError):  # they stay if anything is in them
            for folder in new_parents:
                folder.rmdir()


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
    exported = {MANIFEST, *read_fields(destination)["sha256"]}
    for name in set(files_in(destination)) - exported:  # what the user put there stays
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


@contextmanager
def _hidden_folder(parent: Path) -> Iterator[Path]:
    """A folder that is locked while in use, so that a later export can clear a killed one's."""
    for other in parent.glob(f"{_DRAFT_PREFIX}*"):
        with suppress(OSError):
            if any(other.iterdir()):  # an empty one may be about to be locked
                with _locked(other):
                    shutil.rmtree(other)
    folder = Path(tempfile.mkdtemp(prefix=_DRAFT_PREFIX, dir=parent))
    with ExitStack() as stack:
        with suppress(OSError):  # where folders cannot be locked, none is cleared either
            stack.enter_context(_locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _writing(destination: Path) -> Iterator[None]:
    """Name the path that the user chose, and not the hidden draft's."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise BundleError(f"{destination} cannot be written: {reason}. {_ELSEWHERE}") from None
