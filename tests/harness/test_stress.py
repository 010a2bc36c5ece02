"""`edgessm stress`, and its phase interventions against independent ones."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import edgessm
from edgessm.bundle.policy import Policy
from edgessm.data import simulate
from edgessm.graph import GraphSlot
from edgessm.graph import node as ops
from edgessm.harness.stress.faults import FAULTS
from edgessm.harness.stress.injection import NEVER, WARM_UP_EVENTS
from edgessm.harness.stress.phase import (
    INTERVENTIONS,
    PHASE_EVENTS,
    FramedRotor,
    ModalRotor,
    PhaseTest,
    find_rotors,
)
from edgessm.measure.policies import PolicyRunner
from edgessm.models.streaming import ModelSession
from edgessm.nn.blocks import Phase
from edgessm.runtime.rows import part_of
from tests.engines import LOG, engines_of, graph_of

ADAPTIVE = Policy(kind="adaptive")
LENGTH = WARM_UP_EVENTS + PHASE_EVENTS
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from edgessm.cli import main; main()"


@pytest.fixture(scope="module")
def report(guarded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stress")
    bundle = shutil.copytree(guarded, folder / "<b>old.edgessm")
    events = simulate(LOG, 4000, 2).inputs(LOG)
    rows = [
        f"{time!r},{id}"
        for time, id in zip(*(events[n].tolist() for n in ("time", "type")), strict=True)
    ]
    (folder / "log.csv").write_text("\n".join(["time,type", *rows]))
    options = ["--seeds=4", "--horizon=512", "--reset=adaptive", "--reset=periodic:200", "--json"]
    arguments = ["stress", bundle, folder / "log.csv", *options, "-o", folder / "stress.html"]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *arguments])
    return json.loads(printed), (folder / "stress.html").read_text()


def test_stored_damage_is_caught_at_once_and_a_rollback_leaves_no_trace(report):
    result, _ = report
    assert list(result["costs"]) == ["never", "adaptive", "periodic:200", "rollback"]
    for name in ("bit flip", "scrambled block", "lost page", "NaN"):
        policies = result["faults"][name]["policies"]
        assert policies["adaptive"]["caught_at_once"] == policies["rollback"]["caught_at_once"] == 4
        assert policies["rollback"]["contaminations"] == [0] * 4
    never = result["faults"]["NaN"]["policies"]["never"]
    assert (never["contamination"]["value"], never["recovery_rate"]["value"]) == (512, 0)
    assert result["costs"]["periodic:200"]["false_resets"] == 3999 // 200
    assert result["recommended"] in result["faults"]["NaN"]["helped_by"]
    assert result["faults"]["silence"]["helped_by"] == []


def test_the_page_has_every_fault_and_keeps_names_as_text(report):
    result, page = report
    assert all(f"<h2>{fault.name}: " in page for fault in FAULTS)
    assert list(result["phase"]) == list(INTERVENTIONS) and page.count("<img") == 2
    assert "&lt;b&gt;old" in page and "<b>old" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 1}, "--seeds 1"),
        ({"tolerance": 2}, "--tolerance"),
        ({"policies": ["adaptive:1e-4"]}, "one rate"),
        ({"data": simulate(LOG, 900)}, "has 900 events.*needs 1,532"),
    ],
)
def test_bad_input_is_named(guarded, options, message):
    with pytest.raises(edgessm.EdgessmError, match=message):
        edgessm.stress(guarded, **options)


def test_events_that_no_fault_touches_keep_their_contents():
    clean = {"type": np.arange(600), "time": np.arange(600.0)}
    for fault in (fault for fault in FAULTS if fault.spoil):
        columns, origins, end = fault.spoil(clean, np.random.default_rng(0))
        assert (columns["type"] == origins)[origins >= 0].all(), fault.name
        assert (np.diff(origins[end:]) == 1).all() and origins[-1] == 599, fault.name
        assert not np.array_equal(columns["time"], clean["time"]), fault.name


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
    fields, trial = (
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
        test = PhaseTest(trial, ADAPTIVE, [rotor], {"x": x})
        pairs = test.follow(INTERVENTIONS[name], 0)[0][output][..., 0] - 1
        np.testing.assert_allclose(pairs @ [1, 1j], expected, atol=1e-4, err_msg=name)
