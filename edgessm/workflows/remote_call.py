"""Calling one of this package's functions on a device. As a program, this is the device's end."""

import json
import sys
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

import edgessm
from edgessm.bundle import open_bundle
from edgessm.bundle.manifest import MANIFEST
from edgessm.targets.messages import Progress, answer
from edgessm.targets.remote import Remote


def bundle_files(bundle: str | PathLike[str]) -> dict[str, Path]:
    """What to send of a bundle. A damaged one is refused here, before it is copied."""
    names = [MANIFEST, *open_bundle(Path(bundle)).sha256]
    return {f"bundle/{name}": Path(bundle, name) for name in names}


def call_on(
    device: str | Remote,
    function: str,
    bundle: str | PathLike[str],
    on_progress: Progress,
    **arguments: Any,
) -> Any:
    """The result of `edgessm.<function>` on a copy of the bundle there, as plain data."""
    job = {"job": "call", "function": function, "arguments": {"bundle": "bundle", **arguments}}
    return Remote.of(device).do(job, bundle_files(bundle), on_progress)


def _serve(function: str) -> Any:
    result = getattr(edgessm, function)(**json.load(sys.stdin))
    return to_jsonable_python(result, inf_nan_mode="constants")


if __name__ == "__main__":
    answer(lambda: _serve(sys.argv[1]))
