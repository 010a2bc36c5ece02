"""`edgessm inspect`: what a model or a bundle is, what it keeps, and what was assumed."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgessm.bundle import Manifest, open_bundle, resembles_bundle
from edgessm.errors import EdgessmError
from edgessm.signature import Record
from edgessm.targets.packages import naming_missing_packages

if TYPE_CHECKING:
    from edgessm.importers import LoadedModel
    from edgessm.pipeline.load import Model
    from edgessm.tracing.arguments import Example


class Inspection(Record):
    """For a model, `engine` describes its float32 export. The rest is known of models only."""

    engine: Manifest
    state_bytes: int
    layout: str | None = None
    parameters: int | None = None
    settings: dict[str, Any] = {}


@naming_missing_packages()
def inspect(
    source: "Model",
    *,
    settings: Mapping[str, object] | None = None,
    prefix: str | None = None,
    weights: str | PathLike[str] | None = None,
    example: "Example | None" = None,
) -> Inspection:
    if not (isinstance(source, str | PathLike) and resembles_bundle(Path(source))):
        from edgessm.pipeline.load import load_source  # a bundle is inspected without torch

        return _inspect_model(
            load_source(source, settings, prefix, None, None, weights, example)[0]
        )
    if settings or prefix or weights:
        raise EdgessmError("A bundle's settings are fixed. Pass such options to `export`.")
    manifest = open_bundle(Path(source))
    return Inspection(engine=manifest, state_bytes=manifest.state_bytes)


def _inspect_model(loaded: "LoadedModel") -> Inspection:
    from edgessm.export.layout import describe
    from edgessm.pipeline.load import step_graph

    facts = {"family": loaded.family, "assumed": {k: str(v) for k, v in loaded.assumed.items()}}
    manifest = describe(step_graph(loaded), loaded.name).model_copy(update=facts)
    return Inspection(
        engine=manifest,
        state_bytes=manifest.state_bytes,
        layout=loaded.layout,
        parameters=sum(parameter.numel() for parameter in loaded.model.parameters()),
        settings=loaded.settings,
    )
