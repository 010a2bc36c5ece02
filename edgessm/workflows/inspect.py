"""`edgessm inspect`: what a model or a bundle is, what it keeps, and what was assumed."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from edgessm.bundle import Manifest, open_bundle
from edgessm.bundle.manifest import MANIFEST
from edgessm.errors import EdgessmError
from edgessm.signature import Record


class Inspection(Record):
    """For a model, `engine` describes its float32 export. The rest is known of models only."""

    engine: Manifest
    state_bytes: int
    layout: str | None = None
    parameters: int | None = None
    settings: dict[str, Any] = {}


def inspect(
    source: str | PathLike[str],
    *,
    settings: Mapping[str, object] | None = None,
    prefix: str | None = None,
) -> Inspection:
    if not (Path(source) / MANIFEST).is_file():
        return _inspect_model(source, settings, prefix)
    if settings or prefix:
        raise EdgessmError("A bundle's settings are fixed. Pass --set and --prefix to `export`.")
    manifest = open_bundle(Path(source))
    return Inspection(engine=manifest, state_bytes=manifest.state_bytes)


def _inspect_model(
    source: str | PathLike[str], settings: Mapping[str, object] | None, prefix: str | None
) -> Inspection:
    # A bundle is inspected without torch.
    from edgessm.export.layout import describe
    from edgessm.tracing import trace
    from edgessm.workflows.sources import load_source

    loaded, _ = load_source(source, settings, prefix, data=None, columns=None)
    facts = {"family": loaded.family, "assumed": {k: str(v) for k, v in loaded.assumed.items()}}
    manifest = describe(trace(loaded.model), loaded.name).model_copy(update=facts)
    return Inspection(
        engine=manifest,
        state_bytes=manifest.state_bytes,
        layout=loaded.layout,
        parameters=sum(parameter.numel() for parameter in loaded.model.parameters()),
        settings=loaded.settings,
    )
