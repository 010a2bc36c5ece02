"""The forgetting probe: how much of an event of a given age is left in each layer's state."""

from itertools import pairwise

import numpy as np

from edgessm.harness.states import StateMeter
from edgessm.harness.stress import NEVER, StressTest
from edgessm.harness.trial import copy_of, part_of
from edgessm.runtime.engine import Outputs
from edgessm.signature import Record

AGES = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)


class Forgetting(Record):
    ages: tuple[int, ...] = AGES  # in events
    left: dict[str, tuple[float, ...]]  # by tensor: the median share of an event's largest trace


def probe_forgetting(test: StressTest) -> Forgetting:
    """Two sessions differ in one event. What is left of it is the distance between their states."""
    traces = np.array([_trace(test, at) for at in range(len(test.onsets))])
    with np.errstate(invalid="ignore"):
        shares = np.nan_to_num(traces / traces.max(axis=1, keepdims=True))
    names = [watch.name for watch in test.trial.anatomy.watches]
    return Forgetting(left=dict(zip(names, np.median(shares, axis=0).T.tolist(), strict=True)))


def _trace(test: StressTest, at: int) -> list[list[float]]:
    """[ages, tensors]"""
    trial, onset, distances = test.trial, test.onsets[at], []
    events = part_of(test.clean, np.s_[onset : onset + AGES[-1] + 1])
    sides = [(copy_of(test.states["never"][at]), x) for x in (events, _other_first(events))]
    for start, stop in pairwise([0, *(age + 1 for age in AGES)]):
        for state, columns in sides:
            trial.run(NEVER, state, part_of(columns, np.s_[start:stop]))
        meter = StateMeter(trial.engine, trial.engine)
        meter.add(*(state for state, _ in sides))
        names = (watch.name for watch in trial.anatomy.watches)
        distances.append([meter.error(name) * meter.norms(name)[1] for name in names])
    return distances


def _other_first(events: Outputs) -> Outputs:
    """The first event takes the contents of one that differs; or, if it has none, comes later."""
    changed = {name: values.copy() for name, values in events.items()}
    for name, values in changed.items():
        if name != "time":
            values[0] = values[(values != values[0]).reshape(len(values), -1).any(axis=1).argmax()]
        elif len(changed) == 1:
            values[0] = values[:2].mean()
    return changed
