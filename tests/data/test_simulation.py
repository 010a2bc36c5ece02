import numpy as np
import pytest

from edgessm.data import read_events, simulate, simulate_hawkes, write_events
from edgessm.data import simulation as process
from edgessm.data.simulation import LABELS, NO_CAUSE, simulate_planted
from edgessm.signature import Features, Ids, Signature, Timing

SIGNATURE = Signature(
    ids=Ids(name="type", count=4, labels=("a", "b", "c"), unknown=3),
    features=Features(count=3),
    timing=Timing(typical_gap=250.0, origin=1e9),
)


def test_a_simulated_stream_fits_the_signature_and_is_bursty():
    events = simulate(SIGNATURE, 20_000)
    inputs, gaps = events.inputs(SIGNATURE), events.gaps()
    assert set(inputs["type"]) == {0, 1, 2}
    assert (inputs["x"].shape, inputs["x"].dtype) == ((20_000, 3), np.float32)
    assert inputs["time"][0] >= 1e9 and gaps.min() >= 0
    assert np.median(gaps) == pytest.approx(250, rel=0.01)
    assert gaps.std() > 1.5 * gaps.mean()  # the two are equal for a Poisson process
    assert "simulated" in events.source


def test_the_seed_decides_the_stream():
    first, again, other = (simulate(SIGNATURE, 50, seed).columns["time"] for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()


@pytest.mark.parametrize("restarts", [False, True])
def test_a_stream_outlasts_the_models_span_only_if_sessions_restart(restarts):
    timing = Timing(origin=0.0, max_time=100.0, restarts=restarts)
    assert (simulate(Signature(timing=timing), 1000).columns["time"][-1] > 100) == restarts


def test_the_hawkes_process_has_the_rates_that_theory_gives():
    events = simulate_hawkes(200_000)
    rates = np.bincount(events.columns["type"]) / events.columns["time"][-1]
    stationary = np.linalg.solve(np.eye(4) - process.HAWKES_EFFECTS.T, process.HAWKES_BASE_RATES)
    np.testing.assert_allclose(rates, stationary, rtol=0.05)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize("events", [simulate(SIGNATURE, 200), simulate_hawkes(200, sequences=3)])
def test_written_events_read_back_exactly(tmp_path, events, name):
    write_events(events, tmp_path / name)
    again = read_events(tmp_path / name)
    np.testing.assert_equal(again.columns, events.columns)
    assert (again.bounds.tolist(), again.type_labels) == (
        events.bounds.tolist(),
        events.type_labels,
    )


@pytest.mark.parametrize("reach", [10, 48])
def test_causes_are_what_reading_the_log_backwards_finds(reach):
    planted = simulate_planted(5000, seed=3, reach=reach)
    names = [LABELS[at] for at in planted.events.columns["type"]]
    expected = np.full(len(names), NO_CAUSE)
    for at in (at for at in range(1, len(names)) if names[at - 1].startswith("get")):
        wanted = names[at - 1].replace("get", "set")
        stores = [i for i in range(max(at - reach, 1), at) if names[i - 1] == wanted]
        assert names[at] == (names[stores[-1]] if stores else "miss")
        expected[at] = stores[-1] if stores else NO_CAUSE
    np.testing.assert_array_equal(planted.causes, expected)
    assert len(set(planted.causes[planted.effects])) == len(planted.effects) > 20


def test_most_events_are_background_and_names_are_in_the_order_of_training():
    events = simulate_planted(20_000).events
    assert np.mean([LABELS[at].startswith("background") for at in events.columns["type"]]) > 0.5
    assert events.gaps().min() > 0 and list(LABELS) == sorted(LABELS)
