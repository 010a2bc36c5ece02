"""Refuses to set figures side by side that do not measure the same thing."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from edgessm.data import Events
from edgessm.errors import EdgessmError
from edgessm.signature import Timing
from edgessm.workflows.comparing.entrants import Entrant

_MOST_GAP_RATIO = 20  # between the training data of two models; a slip of the unit starts at 24
_SAME_UNIT = "Train both with the same --time-scale."
_SAME_EVENTS = "Train both on the same columns, with the same types."


def check_fair(entrants: Sequence[Entrant]) -> None:
    first, *others = entrants
    for other in others:
        if why := _unfairness(first, other):
            raise _refusal(first, other, why)
    for one, other in combinations(entrants, 2):
        if why := _trained_in_other_units(one, other):
            raise _refusal(one, other, why)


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
    if one.task != "point-process" or np.array_equal(_gaps(ours), _gaps(theirs)):
        return None
    if ours.time_scale != theirs.time_scale:
        scales = " and ".join(f"{events.time_scale or 1:g}" for events in (ours, theirs))
        return (
            f"they multiply times by {scales}, and a log-likelihood depends on the unit of time. "
            f"{_SAME_UNIT} If that factor suits both, pass it here."
        )
    return f"they read different times. {_SAME_EVENTS}"


def _gaps(events: Events) -> np.ndarray:
    return events.gaps() if events.columns.keys() & {"time", "gap"} else np.empty(0)


def _targets(entrant: Entrant) -> np.ndarray:
    """Classes are told by where they first occur, since each model has its own ids for them."""
    events, ids = entrant.parts.scored, entrant.signature.ids
    if entrant.task == "forecaster":
        return events.columns.get("y", events.columns.get("x", np.empty(0)))
    column = "label" if entrant.task in ("classifier", "tagger") else ids and ids.name
    classes = events.columns[column] if column else np.zeros(len(events))
    _, firsts, codes = np.unique(classes, return_index=True, return_inverse=True)
    return firsts[codes]


def _trained_in_other_units(one: Entrant, other: Entrant) -> str | None:
    """An explicit --time-scale gives both the same times, of which one would have seen none."""
    ours, theirs = _typical_gap(one), _typical_gap(other)
    if not (ours and theirs) or max(ours / theirs, theirs / ours) < _MOST_GAP_RATIO:
        return None
    return (
        f"they were trained on typical gaps of {ours:.3g} and {theirs:.3g}, so they seem to use "
        f"different units of time. {_SAME_UNIT}"
    )


def _typical_gap(entrant: Entrant) -> float | None:
    """None where no training measured it."""
    timing = entrant.signature.timing
    if timing is None or timing.unit_confirmed or timing.typical_gap == Timing().typical_gap:
        return None
    return timing.typical_gap
