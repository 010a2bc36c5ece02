import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import edgessm
from edgessm.data import simulate
from edgessm.harness.stress.faults import FAULTS
from edgessm.harness.stress.injection import (
    RECOVERY_EVENTS,
    EventErrors,
    recovery_point,
)
from edgessm.harness.stress.phase import (
    INTERVENTIONS,
)
from edgessm.harness.stress.report import verdict_lines
from edgessm.meaning import Meaning
from edgessm.models import tasks
from edgessm.signature import Features, Signature
from tests.engines import LOG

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
    for fault in (fault for fault in FAULTS if fault.corrupt):
        columns, origins, end = fault.corrupt(clean, np.random.default_rng(0))
        assert (columns["type"] == origins)[origins >= 0].all(), fault.name
        assert (np.diff(origins[end:]) == 1).all() and origins[-1] == 599, fault.name
        assert not np.array_equal(columns["time"], clean["time"]), fault.name


def test_recovery_needs_a_calm_stretch_after_the_fault():
    errors = np.zeros(300)
    errors[[10, 10 + RECOVERY_EVENTS]] = 0.5
    assert recovery_point(errors, 0, 0.1) == 11 + RECOVERY_EVENTS
    assert recovery_point(errors, 100, 0.1) == 100
    assert recovery_point(errors[: 10 + 2 * RECOVERY_EVENTS], 0, 0.1) is None


def test_an_events_error_is_in_spreads_and_at_most_one():
    clean = {"y": np.array([-2.0, 2, -2, 2])}
    errors = EventErrors(clean, Meaning())({"y": np.array([-2, 3, 1e30, np.nan])}, clean)
    assert errors.tolist() == [0, 0.5, 1, 1]


def test_features_at_an_arbitrary_scale_give_no_recommendation(tmp_path):
    signature = Signature(features=Features(count=2))
    settings = {"d_model": 8, "n_layers": 1, "d_state": 4}
    spec = tasks.Spec(
        family="mamba1", task="forecaster", settings=settings, signature=signature, targets=2
    )
    bundle = edgessm.convert(tasks.build(spec), tmp_path / "m.edgessm", check_events=0).path
    options = {"policies": ["periodic:100"], "seeds": 2, "horizon": 512, "workers": 1}
    guessed = edgessm.stress(bundle, **options)
    assert json.loads(guessed.model_dump_json())["recommended"] is None
    (line,) = verdict_lines(guessed)
    assert line.startswith("No policy is recommended.") and "--data" in line
    real = edgessm.stress(bundle, simulate(signature, 9000), **options)
    assert real.recommended in real.costs
