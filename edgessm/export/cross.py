"""Adds the libraries for another machine to a bundle."""

from pathlib import Path

from edgessm.bundle import Manifest, open_bundle, write_manifest
from edgessm.bundle.manifest import C_PROJECT, TWIN
from edgessm.targets.compiler import build_library, library_name
from edgessm.targets.profiles import Target


def cross_compile(folder: Path, manifest: Manifest, target: Target) -> None:
    """Build the engine of a draft, and its float twin, for `target`.

    A target of the host's own kind replaces the host's library, whose glibc may be too new for it.
    """
    build_library(folder / C_PROJECT, folder / library_name(manifest, target), target)
    if (folder / TWIN).exists():
        twin = open_bundle(folder / TWIN)
        cross_compile(folder / TWIN, twin, target)
        write_manifest(folder / TWIN, twin.model_copy(update={"target": target.name}))
