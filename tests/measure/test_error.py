"""The error measure, on outputs whose errors have closed forms."""

from types import SimpleNamespace

import numpy as np
import pytest

from edgessm.harness.stress.injection import EventErrors
from edgessm.meaning import Meaning
from edgessm.measure.error import ErrorMeter, Errors, OutputErrors

SIGNS = np.resize([1.0, -1.0], 3200)[:, None]


def error(role, actual, expected):
    meter = ErrorMeter(role)
    for rows in np.array_split(np.arange(len(actual)), 3):
        meter.add(actual[rows], expected[rows])
    return meter.error


@pytest.mark.parametrize(
    ("role", "columns", "pooled"),
    [
        ("y", 16, False),
        ("values", 2, False),
        ("targets", 40, False),
        ("y", 17, True),
        ("logits", 2, True),
        ("intensity", 2, True),
    ],
)
def test_a_small_column_is_judged_on_its_own_scale_unless_pooled(role, columns, pooled):
    expected = SIGNS * np.append(np.full(columns - 1, 1e3), 1e-3) + 5e-3
    actual = expected.copy()
    actual[:, -1] += 0.25e-3
    assert error(role, actual, expected) == pytest.approx(
        0.25e-6 / np.sqrt(columns - 1) if pooled else 0.25
    )


def test_a_column_that_hardly_varies_is_judged_against_a_thousandth_of_its_size():
    expected = SIGNS * [1, 0] + [0, 1000]
    assert error("y", expected + np.array([0, 0.02]), expected) == pytest.approx(0.02)


def test_a_column_of_zeros_borrows_the_scale_of_the_others():
    expected = SIGNS * [2, 0]
    assert error("y", expected + np.array([0, 0.1]), expected) == pytest.approx(0.1 / np.sqrt(2))
    assert error("y", expected * 0 + 1, expected * 0) == np.inf
    assert error("y", expected * np.nan, expected) == np.inf


def test_what_pooling_hides_is_reported():
    expected = SIGNS * [1, -1, 0.01]
    actual, errors = expected.copy(), OutputErrors("logits", len(SIGNS))
    actual[640:672, 2] += 2  # enough to win
    for rows in np.array_split(np.arange(len(actual)), 7):
        errors.add(actual[rows], expected[rows])
    detail = errors.detail()
    assert (detail.pooled, detail.worst_column, detail.worst_stretch) == (True, 2, (640, 672))
    assert detail.worst_column_error == pytest.approx(200 * np.sqrt(0.01))
    assert detail.worst_stretch_error == pytest.approx(2 / np.sqrt(2.0001))
    assert detail.changed_decisions == 0.01


def test_roles_and_not_names_exempt_an_output():
    meaning = Meaning(roles={"done": "ready", "looked": "gate"})
    step = dict.fromkeys(["ready", "restarted", "action", "done", "looked"], ())
    errors = Errors(SimpleNamespace(meaning=meaning, outputs={"step": step}), 10)
    assert list(errors.outputs) == ["ready", "restarted", "action"]


def test_a_fault_in_a_small_column_counts():
    clean = {"y": SIGNS * [1e3, 1e-3]}
    faulted = {"y": clean["y"] + [0, 0.5e-3]}
    assert EventErrors(clean, Meaning())(faulted, clean) == pytest.approx(0.5)
