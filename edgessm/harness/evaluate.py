"""`edgessm eval`: the quality of a model or a bundle on an event file."""

import warnings
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edgessm.bundle import resembles_bundle
from edgessm.data import Columns, Events, Splits, fit_to, read_events
from edgessm.data.fitting import number_classes
from edgessm.data.reading import as_splits
from edgessm.errors import DataWarning, EdgessmError
from edgessm.meaning import Meaning
from edgessm.measure.quality import Predictor, Quadrature, Quality, measure
from edgessm.runtime import open_engine
from edgessm.signature import Signature
from edgessm.targets.packages import naming_missing_packages

if TYPE_CHECKING:
    from edgessm.pipeline.load import Model


class _Subject(NamedTuple):
    new_session: Callable[[], Predictor]
    signature: Signature
    meaning: Meaning


@naming_missing_packages()
def evaluate(
    model: "Model",
    events: str | PathLike[str] | Events,
    *,
    split: str | None = None,
    backend: str = "native",
    settings: Mapping[str, Any] | None = None,
    prefix: str | None = None,
    weights: str | PathLike[str] | None = None,
    trust_code: bool = False,
    columns: Columns | None = None,
    integral: str = "gauss",
    points: int = 24,
) -> Quality:
    """Score whatever `convert` takes in torch, or a bundle on `backend`.

    `split` picks the part of `events` that training would use under that name. `integral` and
    `points` apply to a point process with no `surprise`, whose intensity is integrated by peeking.
    """
    if split not in (None, *Splits._fields):
        raise EdgessmError(f"--split {split}: choose from {', '.join(Splits._fields)}.")
    quadrature, engine = Quadrature.named(integral, points), None
    if isinstance(model, str | PathLike) and resembles_bundle(Path(model)):
        if settings or prefix or weights:
            raise EdgessmError("A bundle's settings are fixed. Pass such options to `export`.")
        engine = open_engine(model, backend)
        subject = _Subject(engine.session, engine.signature, engine.manifest.meaning)
    elif backend != "native":
        raise EdgessmError(f"--backend {backend} runs a bundle. Export the model first.")
    else:
        subject = _load_model(
            model, settings=settings, prefix=prefix, weights=weights, trust_code=trust_code
        )
    columns = (columns or Columns()).defaulting_to(subject.signature)
    if split is not None:
        events = as_splits(events, columns)._asdict()[split]
    elif not isinstance(events, Events):
        events = read_events(events, columns)
    events = number_classes(fit_to(events, subject.signature), subject.signature.classes)
    if engine and (doubt := engine.manifest.doubt_about_length(np.diff(events.bounds).max())):
        warnings.warn(f"{events.source}: {doubt}", DataWarning, stacklevel=3)
    return measure(*subject, events, quadrature)


def _load_model(source: "Model", **options: Any) -> _Subject:
    from edgessm.pipeline.load import load_source
    from edgessm.tracing.fidelity import reference_session  # torch, which a bundle does not need

    model = load_source(source, data=None, columns=None, **options)[0].model
    return _Subject(lambda: reference_session(model), model.signature, model.meaning)
