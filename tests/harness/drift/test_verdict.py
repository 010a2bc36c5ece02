from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgessm.harness.drift.measurement import bin_edges
from edgessm.harness.drift.verdict import Overrun, is_rising

BUDGET = 0.5


def watched(spent, pieces=7):
    """`spent` is each event's squared error, in squared budgets."""
    overrun = Overrun(BUDGET, len(spent))
    for piece in np.array_split(spent * BUDGET**2, pieces):
        overrun.add(piece)
    return overrun


@pytest.mark.parametrize("wild", [1e9, np.inf, np.nan])
def test_one_wild_event_is_no_break(wild):
    spent = np.full(5000, 0.25)
    spent[3] = wild
    assert not watched(spent).broke


def test_the_first_break_counts_though_a_worse_one_follows():
    spent = np.full(20_000, 0.25)
    spent[3], spent[4000:5500], spent[15_000:] = 1e9, 4, 100
    overrun = watched(spent)
    assert (overrun.broke, overrun.onset) == (True, 4000)


@given(st.integers(0, 1000), st.integers(1, 40), st.sampled_from([3, 4, 5]))
def test_it_matches_the_recursion_written_out(seed, pieces, highest):
    spent = np.random.default_rng(seed).integers(0, highest, 2500).astype(float)
    debt, since, deepest, onset = 0, 0, 0, None
    for at, value in enumerate(spent):
        debt = max(0, debt + value - 1)
        since = since if debt else at + 1
        if debt > deepest:
            deepest, onset = debt, since
        if debt >= 1000:
            break
    overrun = watched(spent, pieces)
    assert (overrun.broke, overrun.onset) == (deepest >= 1000, onset)


@given(st.integers(100, 10**18))
def test_bins_are_few_and_show_both_ends(length):
    edges = bin_edges(length)
    assert len(edges) < 160
    assert edges[0] < 32
    assert edges[-1] == length
    assert all(0 < b - a <= length // 100 + 1 for a, b in pairwise(edges))


def test_each_column_has_a_debt_of_its_own():
    taking_turns = np.resize([[1.8, 0], [0, 1.8]], (20_000, 2))
    overrun = Overrun(1, len(taking_turns))
    overrun.add(taking_turns)
    assert not overrun.broke
    overrun.add(np.tile([0, 3.0], (2000, 1)))
    assert (overrun.broke, overrun.onset) == (True, 19_999)


def test_an_error_that_grows_is_rising_and_noise_is_not():
    stops = bin_edges(12_345)
    noise = np.random.default_rng(0).uniform(0.9, 1.1, len(stops))
    assert is_rising(stops, np.sqrt(stops))
    assert not is_rising(stops, noise)
    assert not is_rising(stops, np.full(len(stops), np.inf))
