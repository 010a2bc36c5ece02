"""The statistics behind limits and reports, and the text of `--reset`."""

import numpy as np
import pytest
from scipy.stats import binomtest

from edgessm import EdgessmError
from edgessm.harness.stress.injection import CALM_EVENTS, EventErrors, recovery_point
from edgessm.health import parse_policy
from edgessm.meaning import Meaning
from edgessm.measure.intervals import mean_of, share_of
from edgessm.measure.policies import rare_level


def test_a_level_is_about_as_rare_as_asked_far_beyond_the_sample():
    rng = np.random.default_rng(0)
    levels = [rare_level(rng.exponential(size=50_000), 1e-7) for _ in range(40)]
    assert np.mean(levels) == pytest.approx(-np.log(1e-7), abs=0.7)


@pytest.mark.parametrize("hits", [0, 3, 20])
def test_shares_have_wilsons_interval(hits):
    share, expected = share_of(hits, 20), binomtest(hits, 20).proportion_ci(method="wilson")
    assert (share.low, share.high) == pytest.approx(tuple(expected), abs=1e-4)


def test_a_means_interval_is_two_standard_errors():
    samples = np.random.default_rng(0).normal(size=400)
    mean = mean_of(samples)
    assert (mean.high - mean.low) / 2 == pytest.approx(1.96 * samples.std() / 20, rel=0.1)


def test_recovery_needs_a_calm_stretch_after_the_fault():
    errors = np.zeros(300)
    errors[[10, 10 + CALM_EVENTS]] = 0.5
    assert recovery_point(errors, 0, 0.1) == 11 + CALM_EVENTS
    assert recovery_point(errors, 100, 0.1) == 100
    assert recovery_point(errors[: 10 + 2 * CALM_EVENTS], 0, 0.1) is None


def test_an_events_error_is_in_spreads_and_at_most_one():
    clean = {"y": np.array([-2.0, 2, -2, 2])}
    errors = EventErrors(clean, Meaning())({"y": np.array([-2, 3, 1e30, np.nan])}, clean)
    assert errors.tolist() == [0, 0.5, 1, 1]


@pytest.mark.parametrize(
    "text",
    ["", "often", "never:3", "periodic:0", "periodic:2.5", "periodic:", "silence:-1", "adaptive:1"],
)
def test_a_bad_policy_is_named(text):
    with pytest.raises(EdgessmError, match=f"--reset {text}:"):
        parse_policy(text)
