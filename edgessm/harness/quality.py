"""How well a model or an engine predicts events. Its outputs decide what is measured."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from edgessm.data import Events
from edgessm.errors import DataError, EdgessmError
from edgessm.runtime.rows import Rows, length_of, part_of
from edgessm.signature import Record, Signature

_WINDOW_VALUES = 2**22  # outputs held at once
_TINY = float(np.finfo(np.float32).tiny)


class Session(Protocol):
    def run(self, *args: Any, **columns: Any) -> Rows: ...
    def peek(self, gap: float) -> Rows: ...


class Quality(Record):
    """A figure is None where the model has no output for it, or the events no target."""

    sequences: int
    events: int
    unknown_events: int | None = None  # any with a type that training did not see
    log_likelihood: float | None = None  # nats per event, in the user's unit of time
    type_accuracy: float | None = None
    gap_rmse: float | None = None
    accuracy: float | None = None  # of a sequence's class, or of the next token
    cross_entropy: float | None = None  # nats
    rmse: float | None = None


class Quadrature(NamedTuple):
    """A rule for the mean of a function over a gap."""

    nodes: np.ndarray  # as shares of the gap
    weights: np.ndarray

    @classmethod
    def named(cls, rule: str = "gauss", points: int = 24) -> "Quadrature":
        """`mean` and `trapezoid` are EasyTPP's, with and without its `use_mc_samples`."""
        if not 2 <= points <= 1000:
            raise EdgessmError(f"--points {points}: pass a number from 2 to 1000.")
        if rule == "gauss":
            nodes, weights = np.polynomial.legendre.leggauss(points)
            root = (nodes + 1) / 2  # cubed, to crowd the start, where intensities change fastest
            return cls(root**3, 1.5 * root**2 * weights)
        if rule not in ("mean", "trapezoid"):
            raise EdgessmError(f"--integral {rule}: choose from gauss, mean, trapezoid.")
        weights = np.ones(points)
        if rule == "trapezoid":
            weights[[0, -1]] = 0.5
        return cls(np.linspace(0, 1, points), weights / weights.sum())


class Window(NamedTuple):
    """Neighbouring events of one sequence, after `session` has passed them."""

    session: Session
    outputs: Rows
    now: Rows
    following: Rows  # the event after each, so one row short at the end of a sequence
    opens: bool
    closes: bool

    def predictions(self, name: str) -> np.ndarray:
        """An output, at the events that have another after them."""
        return self.outputs[name][: length_of(self.following)].astype(np.float64)


class Ahead(NamedTuple):
    """The two terms of an event's log-likelihood."""

    log_intensity: float  # of its type, at its time
    expected_events: float  # of all types, over its gap


def measure(
    new_session: Callable[[], Session],
    signature: Signature,
    events: Events,
    quadrature: Quadrature | None = None,
) -> Quality:
    """Score events that fit the signature, with each sequence in a session of its own.

    Nothing predicts the first event of a sequence, so only a target `y` is scored there.
    """
    sample = first_outputs(new_session(), signature, events)
    integrates = "intensity" in sample and "surprise" not in sample
    length = 1 if integrates else window_length(sample)
    quadrature = quadrature or Quadrature.named()
    totals: defaultdict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for window in windows(new_session, signature, events, length):
        scores, after = window_scores(window, signature), window.following
        if integrates and not window.closes:
            ahead = look_ahead(window.session, after["gap"].item(), after["type"][0], quadrature)
            scores["log_likelihood"] = np.array(ahead.log_intensity - ahead.expected_events)
        for name, values in scores.items():
            totals[name] += float(values.sum(dtype=np.float64))
            counts[name] += values.size
    means = {name: totals[name] / count for name, count in counts.items() if count}
    if not means:
        raise nothing_to_score(events, sample)
    figures = {name: figure(name, mean) for name, mean in means.items()}
    ids = signature.ids
    unknown = int((events.columns[ids.name] == ids.unknown).sum()) if ids else 0
    return Quality(
        sequences=len(events.bounds) - 1,
        events=len(events),
        unknown_events=unknown or None,
        **figures,
    )


def figure(name: str, mean: float) -> float:
    """From the mean of the values that `window_scores` gives under that name."""
    return math.sqrt(mean) if name.endswith("rmse") else mean


def first_outputs(session: Session, signature: Signature, events: Events) -> Rows:
    """Those of one event, which show what a model predicts."""
    sample = session.run(**part_of(events.inputs(signature), slice(1)))
    if "logits" in sample:
        _check_classes(sample["logits"].shape[-1], signature, events)
    return sample


def window_length(sample: Rows) -> int:
    return max(1, _WINDOW_VALUES // sum(x.size for x in sample.values()))


def nothing_to_score(events: Events, sample: Rows) -> DataError:
    return DataError(
        f"{events.source} has nothing to score the outputs {', '.join(sample)} against. "
        "Give sequences of two or more events, with a label or y column if the model has one."
    )


def _check_classes(logits: int, signature: Signature, events: Events) -> None:
    if "label" in events.columns:
        highest = events.columns["label"].max()
        fits = len(events.class_labels) == logits if events.class_labels else highest < logits
    else:
        fits = signature.ids is not None and signature.ids.count == logits
    if not fits:
        raise DataError(
            f"the model tells {logits} classes apart, and {events.source} does not have those. "
            "Give it a column named label, with the classes that the model was trained on."
        )


def windows(
    new_session: Callable[[], Session], signature: Signature, events: Events, length: int
) -> Iterator[Window]:
    inputs = list(events.inputs(signature))
    for sequence in events.sequences():
        session, count = new_session(), len(sequence[inputs[0]])
        if "time" in sequence:
            sequence["gap"] = np.diff(sequence["time"], prepend=np.nan)
        for start in range(0, count, length):
            stop = start + length
            now = {name: column[start:stop] for name, column in sequence.items()}
            following = {name: column[start + 1 : stop + 1] for name, column in sequence.items()}
            outputs = session.run(**{name: now[name] for name in inputs})
            yield Window(session, outputs, now, following, start == 0, stop >= count)


def window_scores(window: Window, signature: Signature) -> Rows:
    """Values to average, by the name of their figure. Those of an RMSE are squared errors."""
    outputs, now, following = window.outputs, window.now, window.following
    scores = {}
    if "surprise" in outputs:
        scores["log_likelihood"] = -outputs["surprise"][int(window.opens) :]
    if "type_logits" in outputs and "type" in now:
        scores["type_accuracy"] = window.predictions("type_logits").argmax(-1) == following["type"]
    if "time_pred" in outputs and "gap" in now:
        scores["gap_rmse"] = (window.predictions("time_pred").ravel() - following["gap"]) ** 2
    if "logits" in outputs and "label" in now:
        if window.closes:
            scores |= _class_scores(outputs["logits"][-1:], now["label"][-1:])
    elif "logits" in outputs and signature.ids:
        scores |= _class_scores(window.predictions("logits"), following[signature.ids.name])
    if "y" in outputs and "y" in now:
        scores["rmse"] = _squared_errors(outputs["y"], now["y"], "y")
    elif "y" in outputs and "x" in now:
        scores["rmse"] = _squared_errors(window.predictions("y"), following["x"], "x")
    return scores


def _class_scores(logits: np.ndarray, targets: np.ndarray) -> Rows:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    loss = np.log(np.exp(shifted).sum(axis=-1)) - shifted[np.arange(len(targets)), targets]
    return {"accuracy": logits.argmax(axis=-1) == targets, "cross_entropy": loss}


def _squared_errors(forecast: np.ndarray, target: np.ndarray, column: str) -> np.ndarray:
    if forecast.shape != target.shape:
        raise DataError(
            f"the model forecasts {forecast.shape[-1]} values, and the events' {column} has "
            f"{target.shape[-1]}. Give as many target columns, named y0, y1, …"
        )
    return (forecast.astype(np.float64) - target) ** 2


def look_ahead(session: Session, gap: float, kind: int, quadrature: Quadrature) -> Ahead:
    """At the event that comes next, by peeking."""
    gaps = np.append(quadrature.nodes, 1) * gap
    if hasattr(session, "peek_many"):
        intensities = session.peek_many(gaps)["intensity"]
    else:
        intensities = np.array([session.peek(gap=at)["intensity"] for at in gaps.tolist()])
    totals = intensities[:-1].sum(axis=-1, dtype=np.float64)
    return Ahead(log_intensity(intensities[-1], kind), gap * float(quadrature.weights @ totals))


def log_intensity(intensities: np.ndarray, kind: int) -> float:
    """A float32 intensity that underflowed is a very unlikely event, not an impossible one."""
    return math.log(max(intensities[kind], _TINY))
