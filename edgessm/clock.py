"""From event times to a model's time inputs. Times stay float64 until the gap is taken."""

import math
from typing import NamedTuple

import numpy as np

from edgessm.signature import Timing


class Clock(NamedTuple):
    """Where a session stands in time. Both are NaN before its first event."""

    last_time: float = math.nan
    origin: float = math.nan


class Ticks(NamedTuple):
    """The time inputs of a run of events, and the clock after them."""

    gap: np.ndarray  # float64
    elapsed: np.ndarray  # float64, since the origin
    restarted: np.ndarray  # bool: the state starts afresh at this event
    clock: Clock


def gaps_since(last_time: float, times: np.ndarray) -> np.ndarray:
    return times - np.concatenate([[last_time], times[:-1]])  # np.diff is slow for one event


def advance(
    timing: Timing, clock: Clock, *, time: np.ndarray | None = None, gap: np.ndarray | None = None
) -> Ticks:
    """Pass one or more events of a sequence, given by either their times or their gaps."""
    last_time, origin = clock
    fresh = math.isnan(last_time)
    if fresh:
        last_time = origin = timing.origin or 0.0
    if time is None:
        assert gap is not None
        gap = gap.astype(np.float64)
        time = np.cumsum(np.concatenate([[last_time], gap]))[1:]
    else:
        gap = gaps_since(last_time, time)
        if fresh and timing.origin is None:
            gap[0] = timing.first_gap
            origin = time[0] - timing.first_gap

    elapsed, restarted = time - origin, np.zeros(len(time), bool)
    if timing.restarts and timing.max_time is not None:
        for index, now in enumerate(time.tolist()):
            if not 0 <= now - origin <= timing.max_time:
                origin, gap[index], restarted[index] = now, 0.0, True
            elapsed[index] = now - origin
    return Ticks(gap, elapsed, restarted, Clock(float(time[-1]), float(origin)))
