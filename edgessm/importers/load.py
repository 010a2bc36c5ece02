"""Loading a checkpoint of any known layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgessm.errors import CheckpointError, EdgessmError
from edgessm.importers import hawkes, mamba, s2p2, s5, tides
from edgessm.importers.bounds import check_spec
from edgessm.importers.configs import find_config
from edgessm.importers.files import check_checksums, find_tensors, read_payload, unwrapped
from edgessm.importers.layout import Importer
from edgessm.importers.settings import Settings
from edgessm.importers.sources import Source, locate
from edgessm.importers.weights import Weights, summarize
from edgessm.models import saved
from edgessm.models.base import StreamModel

IMPORTERS = (hawkes.HAWKES, mamba.STACK, mamba.MIXER, mamba.LITE, tides.TIDES, s5.S5, s2p2.S2P2)


@dataclass(frozen=True)
class LoadedModel:
    model: StreamModel  # float32, in eval mode
    family: str
    layout: str  # whose code saved it
    settings: dict[str, Any]  # all those in effect
    assumed: dict[str, object]  # upstream's defaults, taken because nothing said otherwise
    name: str


def load_model(
    source: str | Path, settings: Mapping[str, object] | None = None, *, prefix: str | None = None
) -> LoadedModel:
    """Load a file, a folder or a Hugging Face name.

    `settings` override the config, as text or as values. `prefix` selects part of a larger model.
    """
    try:
        found = locate(source)
        payload = read_payload(found.path)
        if "edgessm_format" in payload:
            return _restore(found, payload, [*(settings or {}), *(["prefix"] if prefix else [])])
        return _import(found, payload, dict(settings or {}), prefix)
    except EdgessmError as error:
        raise CheckpointError(f"{source}: {error}") from error
    except OSError as error:
        raise CheckpointError(f"{source}: {error.strerror or error}.") from error


def _restore(source: Source, payload: Mapping[Any, Any], options: list[str]) -> LoadedModel:
    if options:
        raise CheckpointError(
            f"{options[0]} does not apply: a model from `edgessm train` keeps its own settings."
        )
    check_checksums(source.path)
    check_spec(payload)
    model = saved.restore(dict(payload))
    return LoadedModel(
        model.eval(), model.spec.family, "edgessm", model.spec.settings, {}, source.name
    )


def _import(
    source: Source, payload: Mapping[Any, Any], overrides: dict[str, object], prefix: str | None
) -> LoadedModel:
    importer, weights = _recognize(_select(Weights(find_tensors(payload)), prefix))
    config = find_config(source.path, payload, overrides.pop("config", None))
    settings = Settings(overrides, config)
    model, family, layout = importer.read(weights, settings)
    weights.check_used()
    settings.check()
    timing = model.signature.timing
    if timing and "time_scale" in settings.values.keys() - settings.assumed:
        confirmed = timing.model_copy(update={"unit_confirmed": True})
        model.signature = model.signature.model_copy(update={"timing": confirmed})
    if config.ignored:
        settings.assumed["config"] = f"{config.ignored} is about another model, and was not read"
    return LoadedModel(model.eval(), family, layout, settings.values, settings.assumed, source.name)


def _select(weights: Weights, prefix: str | None) -> Weights:
    if not any(weights):
        raise CheckpointError("it holds no tensors. Save the model's state_dict().")
    name = unwrapped((prefix or "").strip("."))
    selected = weights.under(f"{name}.") if name else weights
    if not any(selected):
        raise CheckpointError(f"no key starts with '{name}.'. {_advice(weights)}")
    return selected


def _recognize(weights: Weights) -> tuple[Importer, Weights]:
    """Find the layout, looking through modules that only wrap another, as Lightning's does."""
    inner = weights
    while (importer := _importer_of(inner)) is None:
        children = inner.children()
        if len(children) != 1 or len(list(children[0])) < len(list(inner)):
            keys = summarize(weights.prefix + key for key in weights)
            raise CheckpointError(f"unknown layout, with keys {keys}. {_advice(weights)}")
        inner = children[0]
    return importer, inner


def _importer_of(weights: Weights) -> Importer | None:
    return next((importer for importer in IMPORTERS if importer.matches(weights)), None)


def _known_parts(weights: Weights) -> list[str]:
    if weights.prefix and _importer_of(weights):
        return [weights.prefix.rstrip(".")]
    return [part for child in weights.children() for part in _known_parts(child)]


def _advice(weights: Weights) -> str:
    own = "build it from edgessm.nn blocks: `edgessm export my_file.py:build --weights FILE`."
    if parts := _known_parts(weights):
        options = summarize(f"--prefix {part}" for part in parts)
        return f"To take out a known part, pass {options}. To export the whole model, {own}"
    return f"MHP, A-MHP, Mamba-1, -2 and -3, TIDES, S5 and S2P2 are known. For another model, {own}"
