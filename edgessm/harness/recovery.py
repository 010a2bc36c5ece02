"""How far a faulted session's answers are from the right ones, and when they come back."""

import numpy as np

from edgessm.harness.error import Spread, squared_differences
from edgessm.meaning import Meaning
from edgessm.runtime.engine import Outputs

CALM_EVENTS = 64


class EventErrors:
    """An event's error is the worst of its outputs', against their spread in a clean session.

    It stops at 1, where an answer is no better than the mean. An event with no answer counts as 1.
    """

    def __init__(self, clean: Outputs, meaning: Meaning) -> None:
        self._spreads = {x: Spread(meaning.role(x), clean[x]) for x in meaning.predictions(clean)}

    def __call__(self, actual: Outputs, expected: Outputs) -> np.ndarray:
        squares = [
            spread.relative(squared_differences(actual[name], expected[name])).max(axis=1)
            for name, spread in self._spreads.items()
        ]
        return np.fmin(np.sqrt(np.max(squares, axis=0)), 1)


def recovery_point(errors: np.ndarray, start: int, tolerance: float) -> int | None:
    """The first event from `start` on that begins `CALM_EVENTS` in a row within the tolerance."""
    edges = np.concatenate(
        [[-1], np.flatnonzero(errors[start:] > tolerance), [len(errors) - start]]
    )
    calm = np.flatnonzero(np.diff(edges) > CALM_EVENTS)
    return start + int(edges[calm[0]]) + 1 if len(calm) else None
