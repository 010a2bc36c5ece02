"""Estimates over seeds, with 95% intervals."""

import math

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


def mean_of(samples: ArrayLike) -> Estimate:
    """By the bootstrap, since a fault's cost is far from normal."""
    values = np.asarray(samples, np.float64)
    means = np.random.default_rng(0).choice(values, (RESAMPLES, len(values))).mean(axis=1)
    low, high = np.quantile(means, [0.025, 0.975])
    return Estimate(value=values.mean(), low=low, high=high)


def share_of(hits: int, count: int) -> Estimate:
    """Wilson's interval, which stays honest at a share of 0 or 1."""
    centre = (hits + Z_95**2 / 2) / (count + Z_95**2)
    half = Z_95 * math.sqrt(hits * (count - hits) / count + Z_95**2 / 4) / (count + Z_95**2)
    return Estimate(value=hits / count, low=max(centre - half, 0), high=min(centre + half, 1))
