import csv
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import edgessm
from edgessm.cli import app
from edgessm.data import Columns, read_events
from edgessm.data import writing as results
from edgessm.errors import DataError, EdgessmError
from edgessm.importers import load_model
from edgessm.live import run as workflow
from edgessm.meaning import Meaning
from edgessm.signature import Ids, Signature
from tests.golden_cases import TOLERANCE, golden_case, relative_error

FOLDER, SEQUENCES = golden_case("mhp")
NAMES = ("=1+1", "-5", "unknown", "오류")
LOG = """\
Node;When;Event;x0;label
@b;1,5;오류;n/a;
a;2,25;=cmd|calc;;
a;-0,5;-5;;
"""
LOG_COLUMNS = Columns(key="node", time="when", type="event")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """The golden MHP, with names for four of its five types."""
    model = load_model(FOLDER, {}).model
    ids = Ids(name="type", count=5, labels=NAMES, unknown=4)
    model.signature = model.signature.model_copy(update={"ids": ids})
    path = tmp_path_factory.mktemp("run") / "named.edgessm"
    edgessm.convert(model, path, check_events=0)
    return path


@pytest.fixture
def golden_events(tmp_path):
    """Both golden sequences in one file, interleaved."""
    frames = [
        pl.DataFrame(inputs).with_columns(sequence=at) for at, (inputs, _) in enumerate(SEQUENCES)
    ]
    names = pl.col("type").replace_strict(dict(enumerate((*NAMES, "new"))))
    frame = pl.concat(frames).with_columns(names).sort("time", maintain_order=True)
    frame.write_csv(tmp_path / "golden.csv")
    return tmp_path / "golden.csv"


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.csv").write_text(LOG, encoding="utf-8")
    return tmp_path / "log.csv"


def assert_matches_upstream(table):
    for output in "type_logits", "time_pred", "intensity":
        expected = np.concatenate([outputs[output] for _, outputs in SEQUENCES])
        actual = table.select(pl.selectors.starts_with(output)).to_numpy()
        assert relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize("backend", ["native", "onnx"])
@pytest.mark.parametrize("chunk_rows", [1, 32, 50, 1000])  # sequences have 64 events
def test_each_sequence_gives_upstreams_outputs(
    bundle, golden_events, monkeypatch, backend, chunk_rows
):
    monkeypatch.setattr(workflow, "CHUNK_VALUES", 15 * chunk_rows)
    result = edgessm.run(bundle, golden_events, backend=backend)
    assert (result.events, result.sequences, len(result.columns)) == (128, 2, 15)
    assert_matches_upstream(result.table)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.csv", pl.read_csv),
        ("out.csv.gz", pl.read_csv),
        ("out.jsonl", pl.read_ndjson),
        ("out.parquet", pl.read_parquet),
    ],
)
def test_every_format_holds_the_result(bundle, golden_events, tmp_path, monkeypatch, name, read):
    monkeypatch.setattr(workflow, "CHUNK_VALUES", 500)
    edgessm.run(bundle, golden_events, tmp_path / name)
    table = read(tmp_path / name)
    assert_matches_upstream(table)
    assert table["sequence"].to_list() == [0] * 64 + [1] * 64
    assert table["time"].to_list() == [t for inputs, _ in SEQUENCES for t in inputs["time"]]


def test_a_very_wide_output_stays_one_column(bundle, golden_events, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "MAX_TYPED_COLUMNS", 4)
    edgessm.run(bundle, golden_events, tmp_path / "out.parquet")
    expected = np.concatenate([outputs["intensity"] for _, outputs in SEQUENCES])
    actual = pl.read_parquet(tmp_path / "out.parquet")["intensity"].to_numpy()
    assert relative_error(actual, expected) < TOLERANCE


def test_rows_carry_the_users_own_values_as_text(bundle, log, tmp_path):
    result = edgessm.run(bundle, log, tmp_path / "out.csv", columns=LOG_COLUMNS)
    header, *rows = csv.reader((tmp_path / "out.csv").read_text(encoding="utf-8").splitlines())
    assert [row[:4] for row in (header, *rows)] == [
        ["Node", "When", "Event", "unknown"],
        ["'@b", "1,5", "오류", "false"],
        ["a", "-0,5", "-5", "false"],
        ["a", "2,25", "'=cmd|calc", "true"],
    ]
    assert [name for name in header if name.startswith("intensity")] == [
        f"intensity_{name}" for name in (*NAMES, "unknown_")
    ]
    assert result.unknown_events == 1


def test_a_refused_event_is_located_and_leaves_the_earlier_output(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(workflow, "CHUNK_VALUES", 2 * 14)
    events, output = tmp_path / "events.csv", tmp_path / "out.csv"
    events.write_text("time,type\n1,-5\n1e300,-5\n2,-5\n3,-5\n")
    output.write_text("earlier")
    with pytest.raises(DataError, match=r"row 3: time 1e\+300"):
        edgessm.run(bundle, events, output)
    assert output.read_text() == "earlier"
    assert sorted(tmp_path.iterdir()) == [events, output]


def test_no_input_is_ever_replaced(bundle, log, tmp_path):
    (tmp_path / "link.csv").symlink_to(log)
    (tmp_path / "train.csv").hardlink_to(log)
    for events, output, message in [
        (log, tmp_path / "link.csv", "is the input"),
        (tmp_path, tmp_path / "train.csv", "is the input"),
        (log, bundle / "out.csv", "inside the bundle"),
        (log, tmp_path, "is a folder"),
        (log, tmp_path / "out.xlsx", "end the name with"),
    ]:
        with pytest.raises(DataError, match=message):
            edgessm.run(bundle, events, output, columns=LOG_COLUMNS)
    assert log.read_text(encoding="utf-8") == LOG


def test_the_command_pipes_csv_without_loading_torch(bundle, golden_events):
    command = [sys.executable, "-X", "importtime", "-m", "edgessm", "run", bundle, "-"]
    done = subprocess.run(
        command, input=golden_events.read_bytes(), capture_output=True, check=True
    )
    assert_matches_upstream(pl.read_csv(done.stdout).sort("sequence", maintain_order=True))
    assert b" polars\n" in done.stderr and b" torch\n" not in done.stderr


def test_the_command_sums_up_in_json(bundle, log, tmp_path):
    options = ["--key=node", "--time-column=when", "--type-column=event", "--json"]
    arguments = ["run", str(bundle), str(log), *options]
    with pytest.raises(EdgessmError, match="add -o"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    summary = json.loads(CliRunner().invoke(app, [*arguments, f"-o{tmp_path}/a.csv"]).stdout)
    assert (summary["events"], summary["sequences"], summary["unknown_events"]) == (3, 2, 1)


def test_columns_are_labelled_by_role_and_not_by_name(tmp_path):
    (tmp_path / "log.csv").write_text("type\nopen\nshut\n")
    signature = Signature(ids=Ids(name="type", count=2, labels=("open", "shut")))
    shapes, meaning = {"rate": (2,), "intensity": (2,)}, Meaning(roles={"rate": "intensity"})
    events = read_events(tmp_path / "log.csv")
    layout = results.ResultLayout(events, signature, shapes, meaning, typed=False)
    assert layout.columns == ["type", "rate_open", "rate_shut", "intensity_0", "intensity_1"]
