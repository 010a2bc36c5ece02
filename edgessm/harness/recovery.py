"""How far a faulted session's answers are from the right ones, and when they come back."""

import numpy as np

from edgessm.harness.tracking import SMALLEST_SPREAD
from edgessm.meaning import Meaning
from edgessm.runtime.engine import Outputs

CALM_EVENTS = 64


class EventErrors:
    """An event's error is that of its worst output, over that output's spread in a clean session.

    It stops at 1, where an answer is no better than the mean. An event with no answer counts as 1.
    """

    def __init__(self, clean: Outputs, meaning: Meaning) -> None:
        self._spreads = {name: _spread(clean[name]) for name in meaning.predictions(clean)}

    def __call__(self, actual: Outputs, expected: Outputs) -> np.ndarray:
        with np.errstate(all="ignore"):
            errors = [
                np.square(actual[name] - expected[name], dtype=np.float64)
                .reshape(len(actual[name]), -1)
                .mean(axis=1)
                / spread**2
                for name, spread in self._spreads.items()
            ]
        return np.fmin(np.sqrt(np.max(errors, axis=0)), 1)


def recovery_point(errors: np.ndarray, start: int, tolerance: float) -> int | None:
    """The first event from `start` on that begins `CALM_EVENTS` in a row within the tolerance."""
    edges = np.concatenate(
        [[-1], np.flatnonzero(errors[start:] > tolerance), [len(errors) - start]]
    )
    calm = np.flatnonzero(np.diff(edges) > CALM_EVENTS)
    return start + int(edges[calm[0]]) + 1 if len(calm) else None


def _spread(x: np.ndarray) -> float:
    return max(_rms(x - x.mean(axis=0)), SMALLEST_SPREAD * _rms(x), 1e-30)


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.square(x, dtype=np.float64).mean()))
