"""What the user says once, at training or at export, holds for the bundle."""

import numpy as np
import polars as pl
import pytest

import edgessm
from edgessm.data import Columns
from edgessm.errors import ExportError
from tests.golden_cases import GOLDEN

COLUMNS = Columns(time="at_ms", type="code", x=["load"], key="machine", time_scale=1e-3)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Twelve machines of two classes, whose events are interleaved."""
    rng, machines = np.random.default_rng(0), np.arange(240) % 12
    columns = {
        "machine": machines,
        "at_ms": np.cumsum(rng.integers(1, 2000, 240)),
        "code": rng.integers(0, 3, 240),
        "load": rng.normal(size=240),
        "label": np.where(machines % 2, "healthy", "worn out"),
    }
    path = tmp_path_factory.mktemp("log") / "log.csv"
    pl.DataFrame(columns).write_csv(path)
    return path


@pytest.fixture(scope="module")
def model(log):
    settings = {"d_model": 8, "n_layers": 1}
    path = log.with_name("model.pt")
    return edgessm.train("mhp", log, path, settings=settings, epochs=1, columns=COLUMNS).path


@pytest.fixture(scope="module")
def bundle(model, log):
    return edgessm.convert(model, log.with_name("model.edgessm"), data=log, check_events=240)


def test_run_needs_no_options_and_names_the_classes(bundle, log):
    result = edgessm.run(bundle, log)
    assert result.sequences == 12
    assert result.columns == ["machine", "at_ms", "code", "logits_healthy", "logits_worn out"]
    assert result.table.equals(edgessm.run(bundle, log, columns=COLUMNS).table)


def test_eval_needs_no_options_and_knows_the_classes(model, bundle, log, tmp_path):
    one_class = tmp_path / "worn.csv"
    pl.read_csv(log).filter(label="worn out").write_csv(one_class)
    expected = edgessm.evaluate(model, one_class, columns=COLUMNS)
    assert edgessm.evaluate(model, one_class) == expected
    assert edgessm.evaluate(bundle, one_class).cross_entropy == pytest.approx(
        expected.cross_entropy, rel=1e-4
    )


def test_an_imported_bundle_takes_the_users_own_dates(tmp_path):
    # Gaps of a minute are small for a model of hours, which would put the unit in doubt.
    seconds, types = 60.0 * np.arange(1, 21), np.arange(20) % 3
    dates = [f"1970-01-01 00:{minute:02}" for minute in range(1, 21)]
    pl.DataFrame({"at": dates, "type": types}).write_csv(log := tmp_path / "log.csv")
    columns = Columns(time="at", time_scale=1 / 3600)
    own = edgessm.convert(GOLDEN / "mhp", tmp_path / "own", columns=columns, check_events=0)
    plain = edgessm.convert(GOLDEN / "mhp", tmp_path / "plain", check_events=0)

    in_hours = edgessm.load(plain).session().run(type=types, time=seconds / 3600)
    stepped = edgessm.load(own).session().run(type=types, time=seconds)
    np.testing.assert_allclose(stepped["type_logits"], in_hours["type_logits"], atol=1e-4)
    np.testing.assert_allclose(stepped["time_pred"] / 3600, in_hours["time_pred"], atol=1e-4)
    assert (
        edgessm.run(own, log).table["time_pred"].to_list() == stepped["time_pred"].ravel().tolist()
    )


def test_two_time_scales_are_refused(tmp_path):
    options = {"columns": Columns(time_scale=2), "settings": {"time_scale": "3"}}
    with pytest.raises(ExportError, match="the same option"):
        edgessm.convert(GOLDEN / "mhp", tmp_path / "model", **options)
