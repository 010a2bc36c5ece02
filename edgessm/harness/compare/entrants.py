"""The models and bundles of a comparison, each with the events as it reads them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, takewhile
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgessm.bundle import Manifest, resembles_bundle
from edgessm.data import Columns, Events, Splits, fit_to, read_events
from edgessm.data.fitting import number_classes
from edgessm.data.reading import as_splits
from edgessm.errors import DataError, EdgessmError
from edgessm.harness.sweep import Sent
from edgessm.meaning import Meaning
from edgessm.measure.quality import Predictor, Scoring, first_outputs
from edgessm.measure.records import ORIGIN, read_record
from edgessm.runtime import open_engine
from edgessm.runtime.rows import Rows
from edgessm.signature import FileOptions, Origin, Signature
from edgessm.time_checks import records_unit

Data = str | PathLike[str] | Events | Splits
SPLITS = (*Splits._fields, "all")

_MAX_GAP_RATIO = 20  # between the training data of two models; days against hours is 24
_SAME_UNIT = "Train both with the same --time-scale."
_SAME_EVENTS = "Train both on the same columns, with the same types."


class Parts(NamedTuple):
    calibration: Events  # what an export takes its ranges from
    scored: Events


@dataclass(frozen=True)
class ModelFacts:
    path: str
    family: str
    signature: Signature
    meaning: Meaning
    origin: Origin | None
    digest: str  # of what it computes
    manifest: Manifest | None  # if it is a bundle
    files: dict[str, Any]  # the arguments of a job that name it


@dataclass(frozen=True)
class Entrant(ModelFacts):
    given_name: str | None
    task: str
    parts: Parts


def reader(data: Data, split: str, columns: Columns) -> Callable[[FileOptions], Parts]:
    """Reads `data` once for each set of options that a model remembers."""
    if split not in SPLITS:
        raise EdgessmError(f"--split {split}: choose from {', '.join(SPLITS)}.")
    if split == "all" and (isinstance(data, Splits) or _is_folder(data)):
        raise EdgessmError("--split all is for a single file. Name one, or another split.")

    @cache
    def read(remembered: FileOptions) -> Parts:
        options = replace(columns, remembered=remembered)
        if split == "all" and not isinstance(data, Splits):
            events = data if isinstance(data, Events) else read_events(data, options)
            return Parts(events, events)
        splits = as_splits(data, options)
        return Parts(splits.train, getattr(splits, split))

    return read


def enter(path: str, name: str | None, read: Callable[[FileOptions], Parts]) -> Entrant:
    source, session = _bundle(path) if resembles_bundle(Path(path)) else _model(path)
    signature = source.signature
    parts = read(signature.file_options)
    try:
        calibration, scored = (_portable(fit_to(x, signature)) for x in parts)
        scored = number_classes(scored, signature.classes)
        scoring = Scoring.of(signature, source.meaning, scored)
        task = _task(first_outputs(session, scoring, scored), scoring, scored)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    return Entrant(**vars(source), given_name=name, task=task, parts=Parts(calibration, scored))


def check_fair(entrants: Sequence[Entrant]) -> None:
    """Refuse entrants whose figures would not measure the same thing."""
    first, *others = entrants
    for other in others:
        if why := _unfairness(first, other):
            raise _refusal(first, other, why)
    for one, other in combinations(entrants, 2):
        if why := _trained_in_other_units(one, other):
            raise _refusal(one, other, why)


def group(entrants: Sequence[Entrant]) -> dict[str, list[Entrant]]:
    """The seeds of each model, by its row's name. With no name or origin, a model is alone."""
    groups: dict[Hashable, list[Entrant]] = defaultdict(list)
    for entrant in entrants:
        recipe = entrant.origin.recipe if entrant.origin else entrant.digest
        groups[entrant.given_name or (recipe, _export_options(entrant))].append(entrant)
    root = os.path.commonpath([Path(entrant.path).absolute().parent for entrant in entrants])
    taken = {key for key in groups if isinstance(key, str)}
    named = {}
    for key, members in groups.items():
        name = key if isinstance(key, str) else _unused(_common_name(members, root), taken)
        named[name] = members
        taken.add(name)
    return named


def _is_folder(data: Data) -> bool:
    return isinstance(data, str | PathLike) and Path(data).is_dir()


def _portable(events: Events) -> Events:
    """Without the file's own table, but with the factor that its times were read with."""
    scale = events.table.options.time_factor if events.table else events.time_scale
    return replace(events, table=None, time_scale=scale)


def _bundle(path: str) -> tuple[ModelFacts, Predictor]:
    engine, files = open_engine(path), {"bundle": Sent(Path(path))}
    manifest, origin = engine.manifest, read_record(Path(path, ORIGIN), Origin)
    facts = manifest.family, manifest.signature, manifest.meaning, origin, manifest.fingerprint
    return ModelFacts(path, *facts, manifest, files), engine.session()


def _model(path: str) -> tuple[ModelFacts, Predictor]:
    from edgessm.harness.model_files import model_digest, model_files
    from edgessm.models.saved import origin_of  # these load torch, which a bundle does not need
    from edgessm.pipeline.load import load_source
    from edgessm.tracing.fidelity import reference_session

    loaded, _ = load_source(path)
    model, files = loaded.model, model_files(path, {"settings": None, "weights": None})
    digest = f"{loaded.family} {loaded.settings} {model_digest(model, files['model'])}"
    facts = loaded.family, model.signature, model.meaning, origin_of(model), digest
    return ModelFacts(path, *facts, None, files), reference_session(model)


def _task(outputs: Rows, scoring: Scoring, events: Events) -> str:
    """The events' labels decide whether logits classify a sequence, an event or the next token."""
    shapes = {name: x.shape[1:] for name, x in outputs.items()}
    task = scoring.meaning.settled(shapes, scoring.signature).task or "forecaster"
    if task in ("point-process", "forecaster"):
        return task
    if "label" not in events.columns:
        return "tokens"
    return "tagger" if scoring.labels_each_event else "classifier"


def _refusal(one: Entrant, other: Entrant, why: str) -> EdgessmError:
    return EdgessmError(f"{one.path} and {other.path} cannot be compared: {why}")


def _unfairness(one: Entrant, other: Entrant) -> str | None:
    ours, theirs = one.parts.scored, other.parts.scored
    if one.task != other.task:
        return f"their tasks are {one.task} and {other.task}. Compare models of one task."
    if not np.array_equal(ours.bounds, theirs.bounds):
        return "they split the events into different sequences. Train both with the same --key."
    if not np.array_equal(_targets(one), _targets(other)):
        return f"they predict different things of these events. {_SAME_EVENTS}"
    if one.task != "point-process" or np.array_equal(ours.gaps(), theirs.gaps()):
        return None
    if ours.time_scale != theirs.time_scale:
        scales = " and ".join(f"{events.time_scale or 1:g}" for events in (ours, theirs))
        return (
            f"they multiply times by {scales}, and a log-likelihood depends on the unit of time. "
            f"{_SAME_UNIT} If that factor suits both, pass it here."
        )
    return f"they read different times. {_SAME_EVENTS}"


def _targets(entrant: Entrant) -> np.ndarray:
    """Classes are renumbered by their first occurrence, since each model has its own ids."""
    events, ids = entrant.parts.scored, entrant.signature.ids
    if entrant.task == "forecaster":
        return events.columns.get("y", events.columns.get("x", np.empty(0)))
    column = "label" if entrant.task in ("classifier", "tagger") else ids and ids.name
    classes = events.columns[column] if column else np.zeros(len(events))
    _, firsts, codes = np.unique(classes, return_index=True, return_inverse=True)
    return firsts[codes]


def _trained_in_other_units(one: Entrant, other: Entrant) -> str | None:
    """Catches a --time-scale that gives both models the same times, but suits only one."""
    ours, theirs = _typical_gap(one), _typical_gap(other)
    if not (ours and theirs) or max(ours / theirs, theirs / ours) < _MAX_GAP_RATIO:
        return None
    return (
        f"they were trained on typical gaps of {ours:.3g} and {theirs:.3g}, so they seem to use "
        f"different units of time. {_SAME_UNIT}"
    )


def _typical_gap(entrant: Entrant) -> float | None:
    """None where no training measured it."""
    timing = entrant.signature.timing
    is_measured = timing and records_unit(timing) and not timing.unit_confirmed
    return timing.typical_gap if timing and is_measured else None


def _export_options(entrant: Entrant) -> Hashable:
    """What sets a bundle apart from a plain export of its model, besides the precision."""
    manifest = entrant.manifest
    if manifest is None:
        return None
    formats = manifest.precision == "custom" and frozenset(
        format for part, format in manifest.formats.items() if part not in manifest.widened
    )
    narrow = manifest.precision != "float32"
    budget = narrow and manifest.budget != manifest.default_budget and f"{manifest.budget}"
    options = formats, budget, manifest.policy and str(manifest.policy), manifest.hop
    return options if any(options) else None


def _common_name(members: Sequence[Entrant], root: str) -> str:
    """The words that their paths start with: small-seed0.pt and small-seed1.pt are small."""
    paths = [Path(member.path).absolute().relative_to(root).with_suffix("") for member in members]
    if len(paths) == 1:
        return str(paths[0])
    columns = zip(*(re.split(r"([\W_]+)", str(path)) for path in paths), strict=False)
    words = [same[0] for same in takewhile(lambda column: len(set(column)) == 1, columns)]
    return re.sub(r"((^|[\W_]+)seed)?[\W_]*$", "", "".join(words)) or members[0].family


def _unused(name: str, taken: set[str]) -> str:
    numbered = (f"{name} ({number})" for number in range(2, len(taken) + 2))
    return next(x for x in (name, *numbered) if x not in taken)
