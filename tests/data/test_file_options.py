"""What the user says once, at training or at export, holds for the bundle."""

import numpy as np
import polars as pl
import pytest

import edgessm
from edgessm.data import Columns, fit_to, read_events
from edgessm.errors import DataError, ExportError
from edgessm.signature import FileOptions, Ids, Signature, Timing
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


LOG = "machine,at,code\na,1,0\nb,2,1\na,3,1\n"
NAMES = {"key": "machine", "time": ("at",), "type": "code"}


@pytest.fixture
def read_as(tmp_path):
    def read(content, remembered, **given):
        path = tmp_path / "events.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        signature = Signature(
            ids=Ids(name="type", count=2),
            timing=Timing(typical_gap=2),
            file_options=FileOptions(**remembered),
        )
        return fit_to(read_events(path, Columns(**given).only_for(signature)), signature)

    return read


def test_columns_are_found_below_a_title(read_as):
    events = read_as("plant,north,2,shift\n" + LOG, NAMES)
    assert [part["time"].tolist() for part in events.sequences()] == [[1, 3], [2]]


def test_a_file_without_them_is_read_by_the_usual_names(read_as):
    assert read_as("time,type\n1,0\n2,1\n", NAMES).bounds.tolist() == [0, 2]


def test_a_given_option_wins_and_takes_its_column(read_as):
    events = read_as("machine,at,code,type\na,1,0,1\nb,2,0,1\n", NAMES, key="code")
    assert events.bounds.tolist() == [0, 2]
    assert events.columns["type"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("time", "remembered", "given", "expected"),
    [
        ("02/01/1970", {"time_format": "%d/%m/%Y"}, {}, 86400),
        ("1970-01-02", {"time_format": "%d/%m/%Y"}, {}, 86400),
        ("7", {"time_format": "%d/%m/%Y"}, {}, 7),
        ("7", {"time_scale": 60}, {}, 420),
        ("7", {"time_scale": 60}, {"time_scale": 1}, 7),
        ("1,500", {"decimal": ","}, {}, 1.5),
        ("1,500", {"decimal": "."}, {}, 1500),
        ("1.25", {"decimal": ","}, {}, 1.25),
    ],
)
def test_ways_of_writing_times(time, remembered, given, expected, read_as):
    assert read_as(f"time;type\n{time};0\n", remembered, **given).columns["time"] == [expected]


@pytest.mark.parametrize("encoding", ["cp949", "utf-8"])
def test_unicode_is_tried_before_the_remembered_encoding(encoding, read_as):
    content = "시각,type\n5,0\n".encode(encoding)
    assert read_as(content, {"time": ("시각",), "encoding": "cp949"}).columns["time"] == [5]


def test_a_remembered_scale_does_not_confirm_another_unit(read_as):
    content = "time,type\n" + "".join(f"{2 * at},0\n" for at in range(10))
    with pytest.raises(DataError, match="another unit"):
        read_as(content, {"time_scale": 1e-3})
