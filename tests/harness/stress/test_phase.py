"""Phase interventions, against independent ones."""

import numpy as np
import pytest
from typer.testing import CliRunner

import edgessm
from edgessm.bundle.policy import Policy
from edgessm.cli import app
from edgessm.data import simulate
from edgessm.graph import GraphSlot
from edgessm.graph import node as ops
from edgessm.harness.stress.injection import NEVER, WARM_UP_EVENTS
from edgessm.harness.stress.phase import (
    INTERVENTIONS,
    PHASE_EVENTS,
    FramedRotor,
    ModalRotor,
    PhaseTest,
    find_rotors,
    intervene,
)
from edgessm.measure.policies import PolicyRunner
from edgessm.models import saved
from edgessm.models.streaming import ModelSession
from edgessm.nn import Phase
from edgessm.runtime.rows import part_of
from tests.engines import LOG, engines_of, graph_of, point_process

ADAPTIVE = Policy(kind="adaptive")
LENGTH = WARM_UP_EVENTS + PHASE_EVENTS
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


def test_removal_and_reversal_match_the_torch_model(guarded, rotating_model, monkeypatch):
    twin, events = edgessm.load(guarded / "twin"), simulate(LOG, LENGTH, 3).inputs(LOG)
    rotors = find_rotors(twin.manifest, twin.manifest)
    test, forward = (
        PhaseTest(PolicyRunner(twin, [NEVER, ADAPTIVE]), ADAPTIVE, rotors, events),
        Phase.forward,
    )
    for name, factor in (("removal", 0), ("reversal", -1)):
        session = ModelSession(rotating_model)
        session.run(**part_of(events, np.s_[:WARM_UP_EVENTS]))
        with monkeypatch.context() as patch:
            patch.setattr(Phase, "forward", lambda self, x, f=factor: forward(self, f * x))
            expected = session.run(**test.events)["type_logits"]
        actual = test.follow(INTERVENTIONS[name], 0)[0]["type_logits"]
        untouched = twin.session().run(**events)["type_logits"][WARM_UP_EVENTS:]
        assert np.abs(actual - expected).max() < 0.01 * np.abs(untouched - expected).max()


def test_one_sided_and_turning_states_match_complex_arithmetic(tmp_path):
    """Two one-mode oscillators that both compute z = 0.9·e^(-iθ)·z + x, each in its own way."""
    phase, framed, modes = (
        GraphSlot(name, "recurrent", np.zeros(shape, np.float32))
        for name, shape in (("phase", ()), ("framed", (2, 1)), ("modes", (2, 1)))
    )

    def turned(pair, turns):
        cos, sin = (ops.apply(f, turns * 2 * np.pi) for f in ("cos", "sin"))
        re, im = ops.take(pair, -2, 0, 1), ops.take(pair, -2, 1, 2)
        return ops.concat([re * cos - im * sin, re * sin + im * cos], -2)

    def step(x):
        theta, written = ops.take(x, -1, 0, 1), ops.take(x, -1, 1, 2) * np.array([[1.0], [0]])
        now = phase.read() + theta
        h, z = (
            0.9 * framed.read() + turned(written, now),
            0.9 * turned(modes.read(), -theta) + written,
        )
        return {"phase": now, "framed": h, "modes": z, "h": h + 1, "z": z + 1}

    (engine,) = engines_of(graph_of(step, 2, [phase, framed, modes]), tmp_path, ["native"])
    x = np.random.default_rng(0).uniform(-0.1, 0.1, (LENGTH, 2)).astype(np.float32)
    x[:WARM_UP_EVENTS] = 0
    fields, runner = (
        {f.name: f for f in engine.manifest.state},
        PolicyRunner(engine, [NEVER, ADAPTIVE]),
    )
    theta, u = x[WARM_UP_EVENTS:].T.astype(np.float64)
    turn = np.exp(2j * np.pi * theta.cumsum())

    def decayed(writes):
        return np.convolve(writes, 0.9 ** np.arange(len(u)))[: len(u)]

    framed_rotor = FramedRotor(fields["framed"], fields["phase"].model_copy(update={"shape": (1,)}))
    for rotor, name, output, expected in (  # an event reads its own write before it is changed
        (framed_rotor, "write side only", "h", decayed(u) - u + u * turn),
        (framed_rotor, "read side only", "h", decayed(u * turn) - u * turn + u),
        (ModalRotor(fields["modes"]), "removal", "z", decayed(u)),
        (ModalRotor(fields["modes"]), "reversal", "z", turn * decayed(u / turn)),
    ):
        test = PhaseTest(runner, ADAPTIVE, [rotor], {"x": x})
        pairs = test.follow(INTERVENTIONS[name], 0)[0][output][..., 0] - 1
        np.testing.assert_allclose(pairs @ [1, 1j], expected, atol=1e-4, err_msg=name)
