"""What a drift run comes to: where the budget broke, and whether the error is still growing."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from edgessm.harness.drift.measurement import EVEN_BINS, SLIP_EVENTS, Span
from edgessm.harness.drift.overrun import Overrun

# Over the median of the earlier tenths. An error that grows as √events reaches 1.45.
RISING_RATIO = 1.25
RISING_SCATTERS = 3  # of the steps from one tenth to the next, so that noise is no trend


def first_break(overruns: Iterable[Overrun], over_budget: bool, last_tenth: Span) -> int | None:
    """A session that is `over_budget` always has a break: the start of its worst stretch."""
    onsets = [(not x.broke, x.onset) for x in overruns if x.onset is not None]
    unbroken, onset = min(onsets, default=(True, last_tenth.start))
    return onset if over_budget or not unbroken else None


def is_rising(bins: Sequence[Span]) -> bool | None:
    """Whether the last tenth is the worst, by a margin. None if the session is too short."""
    length = bins[-1].stop
    if length < EVEN_BINS * SLIP_EVENTS:
        return None
    *earlier, last = (
        _pooled_error([b for b in bins if length * n // 10 < b.stop <= length * (n + 1) // 10])
        for n in range(10)
    )
    with np.errstate(invalid="ignore"):  # the earlier tenths may be infinite
        usual, scatter = float(np.median(earlier)), float(np.diff(earlier).std())
    return last > max(*earlier, RISING_RATIO * usual, usual + RISING_SCATTERS * scatter)


def _pooled_error(bins: Sequence[Span]) -> float:
    events = [span.stop - span.start for span in bins]
    return math.sqrt(np.average([span.error * span.error for span in bins], weights=events))
