"""The statistics behind limits, and the text of `--reset`."""

import numpy as np
import pytest

from edgessm import EdgessmError
from edgessm.health import parse_policy
from edgessm.measure.policies import rare_level


def test_a_level_is_about_as_rare_as_asked_far_beyond_the_sample():
    rng = np.random.default_rng(0)
    levels = [rare_level(rng.exponential(size=50_000), 1e-7) for _ in range(40)]
    assert np.mean(levels) == pytest.approx(-np.log(1e-7), abs=0.7)


@pytest.mark.parametrize(
    "text",
    ["", "often", "never:3", "periodic:0", "periodic:2.5", "periodic:", "silence:-1", "adaptive:1"],
)
def test_a_bad_policy_is_named(text):
    with pytest.raises(EdgessmError, match=f"--reset {text}:"):
        parse_policy(text)
