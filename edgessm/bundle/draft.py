"""Writing a bundle whole or not at all."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from edgessm.bundle.folder import files_in, is_bundle, read_fields
from edgessm.bundle.manifest import MANIFEST
from edgessm.errors import BundleError
from edgessm.files import sibling

_DRAFT_PREFIX = ".edgessm-draft-"
_ELSEWHERE = "Choose another path with -o."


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
