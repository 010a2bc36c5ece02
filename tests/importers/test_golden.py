import numpy as np
import pytest
import torch

from edgessm.errors import CheckpointError, EventError
from edgessm.importers import load_model
from edgessm.models.streaming import ModelSession
from tests.golden_cases import CASES, GOLDEN, TOLERANCE, golden_case, relative_error
from tests.importers.checks import assert_matches_golden, run_in_steps


@pytest.mark.parametrize("name", CASES)
def test_matches_upstream_as_a_sequence_and_in_steps(name):
    folder, [(inputs, expected), _] = golden_case(name)
    loaded = load_model(folder)
    assert (loaded.name, loaded.family) == (name, name.partition("_")[0])
    assert not loaded.model.training
    assert {(p.dtype, p.device.type) for p in loaded.model.parameters()} == {(torch.float32, "cpu")}
    assert_matches_golden(loaded.model, name)
    for output, rows in run_in_steps(loaded.model, inputs).items():
        assert relative_error(rows, expected[output]) < TOLERANCE


def test_a_bidirectional_model_is_refused():
    with pytest.raises(CheckpointError, match=r"bidirectional.*cannot stream"):
        load_model(GOLDEN / "tides_bidir_refuse")


@pytest.mark.parametrize("name", ["s2p2", "s2p2_plain"])
def test_s2p2_looks_ahead_as_upstream(name):
    folder, [(inputs, _), _] = golden_case(name)
    arrays, session, peeks = np.load(folder / "io.npz"), ModelSession(load_model(folder).model), []
    gaps = np.column_stack([arrays["query_dt"][0], np.roll(inputs["gap"], -1)])
    for at in range(len(gaps)):
        session.run(**{key: column[at : at + 1] for key, column in inputs.items()})
        peeks.append(session.peek_many(gaps[at])["intensity"])
    peeks = np.stack(peeks)
    assert relative_error(peeks[:, :-1], arrays["intensity_at_query"][0]) < TOLERANCE
    assert relative_error(peeks[:-1, -1], arrays["intensity_at_event"][0]) < TOLERANCE


@pytest.mark.parametrize("name", ["mhp", "amhp"])
def test_released_hawkes_looks_ahead_from_the_last_event(name, golden_weights):
    folder, [(inputs, _), _] = golden_case(name)
    session, weights = ModelSession(load_model(folder).model), golden_weights(name)
    session.run(**inputs)
    hidden = torch.tensor(np.load(folder / "io.npz")["hidden"][0, -1])
    level = weights["linear.weight"] @ hidden + weights["linear.bias"] + 2.5 * weights["alpha"]
    expected = torch.nn.functional.softplus(level, beta=weights["beta"].item()).numpy()
    assert relative_error(session.peek(2.5)["intensity"], expected) < TOLERANCE


def test_a_tides_forecast_is_a_step_with_no_input():
    folder, [(inputs, _), _] = golden_case("tides_forecast")
    session = ModelSession(load_model(folder).model)
    session.run(**inputs)
    forecast = session.peek(0.7)["y"]
    np.testing.assert_allclose(forecast, session.run(x=np.zeros((1, 3)), gap=[0.7])["y"][0])


def test_s5_can_step_without_times():
    arrays = np.load(GOLDEN / "s5_pytorch" / "io.npz")
    model = load_model(GOLDEN / "s5_pytorch", {"timed": "false"}).model
    actual = ModelSession(model).run(x=arrays["x"][0])["y"]
    assert relative_error(actual, arrays["y_unit_step"][0]) < TOLERANCE


@pytest.mark.parametrize("name", ["mhp", "amhp", "s2p2", "s5_pytorch", "tides_lti"])
def test_time_scale_converts_inputs_and_outputs(name):
    folder, [(inputs, expected), _] = golden_case(name)
    model = load_model(folder, {"time_scale": str(1 / 64)}).model
    inputs |= {key: 64 * inputs[key] for key in ("time", "gap") if key in inputs}
    for output, rows in ModelSession(model).run(**inputs).items():
        factor = {"time_pred": 64, "intensity": 1 / 64}.get(output, 1)
        assert relative_error(rows, factor * expected[output]) < TOLERANCE


def test_released_amhp_restarts_after_its_span_or_refuses():
    events = {"type": np.array([1, 2, 0, 3]), "time": np.array([1.0, 2.0, 3e6, 3e6 + 1])}
    with pytest.raises(EventError, match="max_time"):
        ModelSession(load_model(GOLDEN / "amhp").model).run(**events)
    model = load_model(GOLDEN / "amhp", {"max_time": "50"}).model
    fresh = ModelSession(model).run(type=events["type"][2:], time=np.array([0.0, 1.0]))
    late = ModelSession(model).run(**events)
    np.testing.assert_allclose(late["type_logits"][2:], fresh["type_logits"])
