"""The models and bundles of a comparison, each with the events as it reads them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from edgessm.bundle import Manifest, resembles_bundle
from edgessm.data import Columns, Events, Splits, fit_to, read_events, read_splits
from edgessm.data.splitting import complete
from edgessm.errors import DataError, EdgessmError
from edgessm.harness.quality import Scoring, Session, first_outputs
from edgessm.meaning import Meaning
from edgessm.runtime import load
from edgessm.runtime.rows import Rows
from edgessm.signature import FileOptions, Origin, Signature
from edgessm.workflows.evaluate import number_classes
from edgessm.workflows.notes import ORIGIN, read_note
from edgessm.workflows.sweep import Sent

Data = str | PathLike[str] | Events | Splits
SPLITS = (*Splits._fields, "all")


class Parts(NamedTuple):
    calibration: Events  # what an export takes its ranges from
    scored: Events


@dataclass(frozen=True)
class Source:
    path: str
    family: str
    signature: Signature
    meaning: Meaning
    origin: Origin | None
    digest: str  # of what it computes
    manifest: Manifest | None  # if it is a bundle
    files: dict[str, Any]  # the arguments of a job that name it


@dataclass(frozen=True)
class Entrant(Source):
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
        if isinstance(data, Splits):
            splits = data
        elif split == "all":
            events = data if isinstance(data, Events) else read_events(data, options)
            return Parts(events, events)
        else:
            splits = complete(data) if isinstance(data, Events) else read_splits(data, options)
        return Parts(splits.train, getattr(splits, split))

    return read


def _is_folder(data: Data) -> bool:
    return isinstance(data, str | PathLike) and Path(data).is_dir()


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


def _portable(events: Events) -> Events:
    """Without the file's own table, but with the factor that its times were read with."""
    scale = events.table.options.time_factor if events.table else events.time_scale
    return replace(events, table=None, time_scale=scale)


def _bundle(path: str) -> tuple[Source, Session]:
    engine, files = load(path), {"bundle": Sent(Path(path))}
    manifest, origin = engine.manifest, read_note(Path(path, ORIGIN), Origin)
    facts = manifest.family, manifest.signature, manifest.meaning, origin, manifest.fingerprint
    return Source(path, *facts, manifest, files), engine.session()


def _model(path: str) -> tuple[Source, Session]:
    from edgessm.models.saved import origin_of  # these load torch, which a bundle does not need
    from edgessm.tracing.fidelity import reference_session
    from edgessm.workflows.sources import load_source
    from edgessm.workflows.tuning.variants import model_digest, model_files

    loaded, _ = load_source(path, None, None, None, None)
    model, files = loaded.model, model_files(path, {"settings": None, "weights": None})
    digest = f"{loaded.family} {loaded.settings} {model_digest(model, files['model'])}"
    facts = loaded.family, model.signature, model.meaning, origin_of(model), digest
    return Source(path, *facts, None, files), reference_session(model)


def _task(outputs: Rows, scoring: Scoring, events: Events) -> str:
    """Whether logits are of a sequence, an event or the next token is for the events to say."""
    shapes = {name: x.shape[1:] for name, x in outputs.items()}
    task = scoring.meaning.settled(shapes, scoring.signature).task or "forecaster"
    if task in ("point-process", "forecaster"):
        return task
    if "label" not in events.columns:
        return "tokens"
    return "tagger" if scoring.labels_each_event else "classifier"
