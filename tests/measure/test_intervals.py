import numpy as np
import pytest
from scipy import stats
from scipy.stats import binomtest

from edgessm.measure.intervals import Mean, mean_of, share_of


@pytest.mark.parametrize("hits", [0, 3, 20])
def test_shares_have_wilsons_interval(hits):
    share, expected = share_of(hits, 20), binomtest(hits, 20).proportion_ci(method="wilson")
    assert (share.low, share.high) == pytest.approx(tuple(expected), abs=1e-4)


def test_a_means_interval_is_two_standard_errors():
    samples = np.random.default_rng(0).normal(size=400)
    mean = mean_of(samples)
    assert (mean.high - mean.low) / 2 == pytest.approx(1.96 * samples.std() / 20, rel=0.1)


@pytest.mark.parametrize("seeds", [2, 3, 5, 40, 1000])
def test_the_interval_over_seeds_is_students(seeds):
    values = np.random.default_rng(seeds).normal(3, 2, seeds)
    mean, expected = Mean.over(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert mean.value == pytest.approx(values.mean())
    assert mean.margin == pytest.approx((expected.high - expected.low) / 2, rel=1e-4)


def test_one_seed_has_no_interval():
    assert Mean.over([1.5]) == Mean(value=1.5, margin=None)
