"""The measurements, on sessions whose figures have closed forms."""

import numpy as np
import pytest

from edgessm.data import Events
from edgessm.errors import DataError, EdgessmError
from edgessm.meaning import Meaning
from edgessm.measure import quality
from edgessm.measure.quality import Quadrature, measure
from edgessm.signature import Ids, Signature, Timing

SIGNATURE = Signature(ids=Ids(name="type", count=2), timing=Timing())
TYPES, TIMES = np.array([0, 0, 1, 1, 1, 0, 0]), np.array([5.0, 6, 8, 8, 0, 40, 7])
GAPS, FOLLOWING = np.array([1.0, 2, 0, 40]), np.array([0, 1, 1, 0])
BASE, JUMP, RATE = np.array([0.2, 0.1]), np.array([3.0, 1.0]), 5.0


class Repeater:
    """Expects the same type again after a gap of 1. Its intensity decays from the last event."""

    def __init__(self, *names):
        self.names = names

    def flush(self):
        return {}

    def run(self, type, time):
        logits, column = np.log(np.eye(2)[type] / 2 + 0.25), np.ones((len(type), 1))
        outputs = {"type_logits": logits, "logits": logits, "time_pred": column, "y": column}
        if "targets" in self.names:
            return {"y": column * [1000, 0]}
        outputs |= {"surprise": time, "intensity": column * (BASE + JUMP)}
        return {name: outputs[name] for name in self.names}

    def peek(self, gap):
        return {"intensity": BASE + JUMP * np.exp(-RATE * gap)}


def score(*names, quadrature=None, bounds=(0, 4, 6, 7), class_labels=None, **targets):
    columns = {"type": TYPES, "time": TIMES} | targets
    events = Events(columns, np.array(bounds), "a log", class_labels=class_labels)
    return measure(
        lambda: Repeater(*names), SIGNATURE, Meaning.by_convention(SIGNATURE), events, quadrature
    )


@pytest.mark.parametrize("window_values", [1, 12, 1000])
def test_first_events_are_not_scored(window_values, monkeypatch):
    monkeypatch.setattr(quality, "_WINDOW_VALUES", window_values)
    result = score("surprise", "type_logits", "time_pred")
    assert result.log_likelihood == -(6 + 8 + 8 + 40) / 4
    assert result.type_accuracy == 0.5
    assert result.gap_rmse == pytest.approx(np.sqrt(np.mean((GAPS - 1) ** 2)))
    assert (result.sequences, result.events, result.accuracy) == (3, 7, None)


def test_without_surprise_the_intensity_is_integrated():
    at_event = np.log(BASE[FOLLOWING] + JUMP[FOLLOWING] * np.exp(-RATE * GAPS))
    integral = BASE.sum() * GAPS - JUMP.sum() * np.expm1(-RATE * GAPS) / RATE
    expected = np.mean(at_event - integral)
    assert score("intensity").log_likelihood == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("rule", "expected"), [("mean", 5 / 12), ("trapezoid", 3 / 8)])
def test_grid_rules(rule, expected):
    nodes, weights = Quadrature.named(rule, 3)
    assert weights @ nodes**2 == pytest.approx(expected)


def test_logits_score_the_next_token_or_the_class_at_the_end():
    tokens = score("logits")
    assert tokens.accuracy == 0.5
    assert tokens.cross_entropy == pytest.approx(-np.log([0.75, 0.25]).mean())
    assert score("logits", label=np.array([1, 1, 1, 1, 0, 0, 1])).accuracy == pytest.approx(2 / 3)


def test_labels_that_change_within_a_sequence_are_scored_at_each_event():
    assert score("logits", label=np.array([0, 1, 1, 1, 1, 0, 1])).accuracy == pytest.approx(5 / 7)


def test_each_column_of_a_forecast_is_scored_on_its_own_scale():
    y = (np.arange(7.0)[:, None] - 3) * [1, 1e-3] + [1000, 4e-3]  # spreads of 2 and 0.002
    result = score("targets", y=y)
    assert result.rmse_by_column == pytest.approx({"y0": 2, "y1": np.hypot(2e-3, 4e-3)})
    assert result.standardized_rmse == pytest.approx(np.sqrt((1 + 5) / 2))


def test_a_forecast_is_of_y_or_else_of_the_next_x():
    assert score("y", y=np.full((7, 1), 4.0)).rmse == 3
    assert score("y", x=TIMES[:, None]).rmse == pytest.approx(np.sqrt((25 + 49 + 49 + 39**2) / 4))


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("surprise", {"bounds": range(8)}, "nothing to score"),
        ("logits", {"label": TYPES * 2}, "2 classes"),
        ("logits", {"label": TYPES * 0, "class_labels": ("b",)}, "2 classes"),
        ("y", {"y": np.ones((7, 3))}, "has 3"),
    ],
)
def test_events_that_cannot_be_scored_are_refused(output, options, message):
    with pytest.raises(DataError, match=message):
        score(output, **options)


def test_an_unknown_rule_is_refused():
    with pytest.raises(EdgessmError, match="trapezoid"):
        Quadrature.named("simpson")
