"""The forgetting probe: how much of an event of a given age is left in each layer's state."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from edgessm.bundle.policy import Forgetting
from edgessm.harness.states import StateMeter
from edgessm.harness.trial import copy_of
from edgessm.health.anatomy import Anatomy
from edgessm.runtime.engine import Outputs, width
from edgessm.runtime.native import NativeEngine, event_records
from edgessm.runtime.rows import length_of, part_of

AGES = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)
PROBE_EVENTS = AGES[-1] + 1
USUAL_QUANTILES = (0.05, 0.95)


def probe_forgetting(
    engine: NativeEngine, state: np.ndarray, events: Outputs, onsets: Iterable[int]
) -> Forgetting:
    """Copies of `state` take the `events`, and at each of the rising `onsets` two differ in one.

    What is left of that event is the distance between their states.
    """
    names = [watch.name for watch in Anatomy(engine.manifest).watches]
    traces = np.array([_trace(engine, *x, names) for x in _branches(engine, state, events, onsets)])
    with np.errstate(invalid="ignore"):
        shares = np.nan_to_num(traces / traces.max(axis=1, keepdims=True)).transpose(2, 0, 1)
    left, usual = {}, {}
    for name, curves in zip(names, shares, strict=True):
        left[name] = np.median(curves, axis=0).tolist()
        usual[name] = np.quantile(memory_ratio(curves, left[name]), USUAL_QUANTILES).tolist()
    return Forgetting(ages=AGES, left=left, usual=usual)


def memory_ratio(left: ArrayLike, reference: ArrayLike) -> np.ndarray:
    """The ages double, so a memory that is twice as long adds one to the sum of its curve."""
    return np.exp2(np.sum(left, axis=-1) - np.sum(reference, axis=-1))


def _branches(
    engine: NativeEngine, state: np.ndarray, events: Outputs, onsets: Iterable[int]
) -> Iterator[tuple[np.ndarray, Outputs]]:
    """The state before each onset, and the events from there."""
    for start, onset in pairwise([0, *onsets]):
        state = _after(engine, state, part_of(events, np.s_[start:onset]))
        yield state, part_of(events, np.s_[onset : onset + PROBE_EVENTS])


def _trace(
    engine: NativeEngine, state: np.ndarray, events: Outputs, names: list[str]
) -> list[list[float]]:
    """[ages, tensors]"""
    sides, distances = [(state, events), (state, _other_first(events))], []
    for start, stop in pairwise([0, *(age + 1 for age in AGES)]):
        sides = [(_after(engine, state, part_of(x, np.s_[start:stop])), x) for state, x in sides]
        meter = StateMeter(engine, engine)
        meter.add(*(state for state, _ in sides))
        distances.append([meter.error(name) * meter.norms(name)[1] for name in names])
    return distances


def _after(engine: NativeEngine, state: np.ndarray, events: Outputs) -> np.ndarray:
    """A copy that has taken the events. No policy runs: a reset is not the model's forgetting."""
    copy, count = copy_of(state), length_of(events)
    records = event_records(engine.signature, events, count)
    row = np.empty(width(engine.outputs), np.float32)
    step = engine.function("step_without_policy" if engine.manifest.policy else "step")
    stream, first, outputs = map(engine.pointer, (copy, records, row))
    first = engine.ffi.cast("event *", first)
    for at in range(count):
        step(engine.model, stream, first + at, outputs)
    return copy


def _other_first(events: Outputs) -> Outputs:
    """The first event takes the contents of one that differs; or, if it has none, comes later."""
    changed = {name: values.copy() for name, values in events.items()}
    for name, values in changed.items():
        if name not in ("time", "gap"):
            values[0] = values[(values != values[0]).reshape(len(values), -1).any(axis=1).argmax()]
        elif len(changed) == 1 and name == "time":
            values[0] = values[:2].mean()
        elif len(changed) == 1:
            values[:2] += values[1] / 2 * np.array([1, -1])
    return changed
