"""Phase interventions on a whole session, and options for angles that a model does not have."""

import numpy as np
import pytest
from typer.testing import CliRunner

import edgessm
from edgessm.cli import app
from edgessm.data import simulate
from edgessm.harness.stress.phase import INTERVENTIONS, intervene
from edgessm.models import saved
from edgessm.models.streaming import ModelSession
from edgessm.nn import Phase
from tests.engines import LOG, point_process

EVENTS = simulate(LOG, 100).inputs(LOG)


def test_reversal_matches_a_model_that_turns_backwards(tmp_path, monkeypatch):
    model = point_process("mamba3", d_state=8, headdim=8)
    engine = edgessm.load(edgessm.convert(model, tmp_path / "m.edgessm", check_events=0))
    actual = intervene(engine, INTERVENTIONS["reversal"], EVENTS)[0]["type_logits"]
    untouched, forward = engine.session().run(**EVENTS)["type_logits"], Phase.forward
    monkeypatch.setattr(Phase, "forward", lambda self, turns: forward(self, -turns))
    expected = ModelSession(model).run(**EVENTS)["type_logits"]
    assert np.abs(actual - expected).max() < 0.01 * np.abs(untouched - expected).max()


def test_a_model_with_real_poles_has_no_angle(tmp_path):
    model, bundle = tmp_path / "m.pt", tmp_path / "m.edgessm"
    saved.save(point_process("mamba3", n_layers=1, damping="critical"), model)
    options = ["-o", str(bundle), "--angle-bits", "8", "--check-events", "0"]
    result = CliRunner().invoke(app, ["export", str(model), *options])
    assert result.exit_code == 0 and "no angle to round" in result.output
    with pytest.raises(edgessm.EdgessmError, match="a model that rotates"):
        intervene(edgessm.load(bundle), INTERVENTIONS["removal"], EVENTS)
