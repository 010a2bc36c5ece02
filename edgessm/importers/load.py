"""Loading a checkpoint of any known layout."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from edgessm.errors import CheckpointError, EdgessmError
from edgessm.importers import hawkes, mamba, s2p2, s5, tides
from edgessm.importers.files import (
    Source,
    check_checksums,
    check_spec,
    find_tensors,
    locate,
    read_payload,
    unwrapped,
)
from edgessm.importers.settings import Config, Settings, find_config
from edgessm.importers.weights import (
    CannotStream,
    Imported,
    Importer,
    UnknownParts,
    Weights,
    summarize,
)
from edgessm.models import saved
from edgessm.models.base import StreamModel

IMPORTERS = (hawkes.HAWKES, mamba.STACK, mamba.MIXER, mamba.LITE, tides.TIDES, s5.S5, s2p2.S2P2)
MAX_TRIED_PARTS, MAX_SUGGESTED_PARTS = 32, 3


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
    weights = Weights(find_tensors(payload))
    if not any(weights):
        raise CheckpointError("it holds no tensors. Save the model's state_dict().")
    config = find_config(source.path, payload, overrides.pop("config", None))
    settings = Settings(overrides, config)
    try:
        model, family, layout = _read(_select(weights, prefix), settings)
    except UnknownParts as error:
        raise CheckpointError(" ".join([str(error), *_advice(weights, config, error)])) from None
    settings.check()
    timing = model.signature.timing
    if timing and "time_scale" in settings.values.keys() - settings.assumed:
        confirmed = timing.model_copy(update={"unit_confirmed": True})
        model.signature = model.signature.model_copy(update={"timing": confirmed})
    if config.ignored:
        settings.assumed["config"] = f"{config.ignored} is about another model, and was not read"
    return LoadedModel(model.eval(), family, layout, settings.values, settings.assumed, source.name)


def _select(weights: Weights, prefix: str | None) -> Weights:
    name = unwrapped((prefix or "").strip("."))
    selected = weights.under(f"{name}.") if name else weights
    if not any(selected):
        raise UnknownParts(f"no key starts with '{name}.'.")
    return selected


def _read(weights: Weights, settings: Settings) -> Imported:
    """Find the layout, looking through modules that only wrap another, as Lightning's does."""
    inner = weights
    while (importer := _importer_of(inner)) is None:
        children = inner.children()
        if len(children) != 1 or len(list(children[0])) < len(list(inner)):
            raise _unknown_layout(weights)
        inner = children[0]
    imported = importer.read(inner, settings)
    inner.check_used()
    return imported


def _importer_of(weights: Weights) -> Importer | None:
    return next((importer for importer in IMPORTERS if importer.matches(weights)), None)


def _unknown_layout(weights: Weights) -> UnknownParts:
    if found := weights.find(r"(.*\.self_attn)\.k_proj\."):
        return CannotStream(
            f"{weights.prefix}{found[1]} attends over all earlier events, so the model has no "
            "fixed-size state and cannot stream."
        )
    keys = summarize(weights.prefix + key for key in weights)
    return UnknownParts(
        f"unknown layout, with keys {keys}. "
        "MHP, A-MHP, Mamba-1, -2 and -3, TIDES, S5 and S2P2 are known."
    )


def _advice(weights: Weights, config: Config, error: UnknownParts) -> Iterator[str]:
    if prefixes := _working_prefixes(weights, config):
        options = " or ".join(f"--prefix {prefix}" for prefix in prefixes)
        yield f"To take out a known part, pass, for example, {options}."
    if not isinstance(error, CannotStream):
        yield "To export it whole, name its module: `edgessm export FILE.py:build --weights FILE`."


def _working_prefixes(weights: Weights, config: Config) -> list[str]:
    """Outermost parts that import on their own. Keys can mislead, so each part is tried."""
    working: list[str] = []
    for part in islice(_candidates(weights, working), MAX_TRIED_PARTS):
        with suppress(EdgessmError):
            _read(part.untouched(), Settings({}, config))
            working.append(part.prefix)
        if len(working) == MAX_SUGGESTED_PARTS:
            break
    return [prefix.rstrip(".") for prefix in working]


def _candidates(weights: Weights, accepted: list[str]) -> Iterator[Weights]:
    for child in weights.children():
        if _importer_of(child):
            yield child
        if child.prefix not in accepted:
            yield from _candidates(child, accepted)
