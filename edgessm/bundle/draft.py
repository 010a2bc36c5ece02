"""Writing a bundle whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgessm.bundle.folder import files_in, is_bundle, read_fields
from edgessm.bundle.manifest import MANIFEST
from edgessm.errors import BundleError
from edgessm.files import sibling

_ELSEWHERE = "Choose another path with -o."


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
