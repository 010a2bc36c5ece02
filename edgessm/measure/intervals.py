"""Estimates over seeds, with 95% intervals."""

import math
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from edgessm.signature import Record

Z_95 = 1.96
RESAMPLES = 1000


class Estimate(Record):
    value: float
    low: float
    high: float

    def scaled(self, factor: float) -> "Estimate":
        return Estimate(value=self.value * factor, low=self.low * factor, high=self.high * factor)


class Mean(Record):
    """Over a few seeds. The interval is `value` ± `margin`, and one seed has none."""

    value: float
    margin: float | None

    @staticmethod
    def over(samples: ArrayLike) -> "Mean":
        """By Student's t, since a bootstrap of three values is far too narrow."""
        values = np.asarray(samples, np.float64)
        if len(values) == 1:
            return Mean(value=values[0], margin=None)
        with np.errstate(invalid="ignore"):  # what is not finite stays so
            error = values.std(ddof=1) / math.sqrt(len(values))
        return Mean(value=values.mean(), margin=_t_95(len(values) - 1) * error)


def mean_of(samples: ArrayLike) -> Estimate:
    """The mean, with a bootstrap interval, since a fault's cost is far from normal."""
    values = np.asarray(samples, np.float64)
    means = np.random.default_rng(0).choice(values, (RESAMPLES, len(values))).mean(axis=1)
    low, high = np.quantile(means, [0.025, 0.975])
    return Estimate(value=values.mean(), low=low, high=high)


def share_of(hits: int, count: int) -> Estimate:
    """A share with Wilson's interval, which does not collapse at 0 or 1."""
    centre = (hits + Z_95**2 / 2) / (count + Z_95**2)
    half = Z_95 * math.sqrt(hits * (count - hits) / count + Z_95**2 / 4) / (count + Z_95**2)
    return Estimate(value=hits / count, low=max(centre - half, 0), high=min(centre + half, 1))


@cache
def _t_95(freedom: int) -> float:
    """Student's critical value. With t = √n·tan θ, the density of θ goes as cos θ ** (n − 1)."""
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.append(0, np.cumsum(np.cos(edges[:-1] + edges[1] / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges))
