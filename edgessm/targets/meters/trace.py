"""A meter's readings, as the energy used up to each moment."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from edgessm.errors import EdgessmError

LONGEST_HOLE = 0.5  # of a window; across a longer one its energy would be a guess


class MeterError(EdgessmError):
    """A meter is absent, or its readings cannot be used."""


@dataclass(frozen=True)
class Trace:
    times_s: np.ndarray  # Unix time, rising
    joules: np.ndarray  # since the first reading

    @classmethod
    def of_power(cls, times_s: ArrayLike, watts: ArrayLike) -> "Trace":
        times_s, watts = np.asarray(times_s, float), np.asarray(watts, float)
        return cls._of_steps(times_s, np.diff(times_s) * (watts[1:] + watts[:-1]) / 2)

    @classmethod
    def of_counters(
        cls, times_s: ArrayLike, joules: ArrayLike, wraps_at: ArrayLike | None = None
    ) -> "Trace":
        """`joules` is [readings, counters]. A counter may wrap once between two readings."""
        steps = np.diff(np.asarray(joules, float), axis=0)
        if wraps_at is not None:
            steps = np.where(steps < 0, steps + wraps_at, steps)
        if (steps < 0).any():
            raise MeterError("Its counter went back during the measurement. Measure again.")
        return cls._of_steps(np.asarray(times_s, float), steps.sum(axis=1))

    @classmethod
    def _of_steps(cls, times_s: np.ndarray, steps_j: np.ndarray) -> "Trace":
        return cls(times_s, np.concatenate([[0.0], np.cumsum(steps_j)]))

    def watts(self, start_s: float, stop_s: float) -> float:
        """The mean power between two moments."""
        times_s = self.times_s
        first = np.searchsorted(times_s, start_s, side="right") - 1
        last = np.searchsorted(times_s, stop_s)
        if first < 0 or last == len(times_s):
            raise MeterError("Its readings do not span the measurement. Check that it kept going.")
        if (hole_s := np.diff(times_s[first : last + 1]).max()) > LONGEST_HOLE * (stop_s - start_s):
            raise MeterError(f"It gave no reading for {hole_s:.2g} s. Raise --seconds.")
        before, after = np.interp([start_s, stop_s], times_s, self.joules)
        if after <= before:
            raise MeterError("It reads no energy at all. Use an external one, with --meter-log.")
        return float((after - before) / (stop_s - start_s))

    def changes_per_s(self) -> float:
        """How often the sensor really gave a new value, whatever its settings promise."""
        distinct = np.diff(self.times_s) > 0
        watts = np.diff(self.joules)[distinct] / np.diff(self.times_s)[distinct]
        changed = ~np.isclose(watts[1:], watts[:-1], rtol=1e-6) & (watts[1:] > 0)
        return float(changed.sum() / np.ptp(self.times_s))
