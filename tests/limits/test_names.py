"""Names from users' files stay text. The tests of deploy have those that meet ssh."""

import csv
import html
import re
import unicodedata

import polars as pl
import pytest
import torch

import edgessm
from edgessm.errors import CheckpointError
from edgessm.importers import load_model
from edgessm.report import tables as console
from edgessm.signature import Ids, Signature, Timing
from tests.engines import point_process

NAMES = ("=MARK()", "＝MARK()", '*/\n#error MARK "\\', "<i>MARK", "[/b]MARK", "\x1b[2JMARK", "과열")
FILE_NAME = '<i>MARK */ ${x} $(x) "\\'


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    ids = Ids(name="type", count=len(NAMES) + 1, labels=NAMES, unknown=len(NAMES))
    model = point_process(signature=Signature(ids=ids, timing=Timing()), d_model=4, n_layers=1)
    path = tmp_path_factory.mktemp("names") / f"{FILE_NAME}.edgessm"
    return edgessm.convert(model, path, check_events=0).path


@pytest.fixture
def events(tmp_path):
    path = tmp_path / "<i>MARK.csv"
    pl.DataFrame({"time": range(len(NAMES)), "type": NAMES}).write_csv(path)
    return path


def test_generated_sources_hold_names_only_as_identifiers(bundle):
    sources = [*bundle.glob("c/**/*.*"), *bundle.glob("cuda/**/*.*")]
    assert {".c", ".h", ".cu", ".txt"} <= {source.suffix for source in sources}
    assert [s.name for s in sources if re.search(rb"\bMARK\b", s.read_bytes())] == []


def test_csv_has_the_names_and_no_formula(bundle, events, tmp_path):
    edgessm.run(bundle, events, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["type"] for row in rows] == ["'=MARK()", "'＝MARK()", *NAMES[2:]]
    assert all(f"intensity_{name}" in rows[0] for name in NAMES)


def test_a_report_escapes_them(bundle, events, tmp_path):
    edgessm.drift_report([edgessm.drift(bundle, events, events=200)], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert html.escape(events.name) in page
    assert "<i>MARK" not in page


def test_a_message_spells_out_control_characters(tmp_path):
    torch.save({"\x1b[2J": torch.ones(1)}, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=re.escape(r"keys \x1b[2J.")):
        load_model(tmp_path / "model.pt")


def test_a_session_reads_a_name_as_a_file_does(bundle):
    names = ["과열", unicodedata.normalize("NFD", "과열"), " 과열", "과"]
    outputs = edgessm.load(bundle).session().run(type=names, time=[0, 1, 2, 3])
    assert outputs["unknown"].tolist() == [False, False, False, True]


@pytest.mark.parametrize("name", NAMES)
def test_names_do_not_command_the_terminal(name, capsys):
    console.say(name)
    console.print_table([name], [[name]])
    with console.stages() as on_stage:
        on_stage(name)
    printed = capsys.readouterr().out
    assert printed.count(name.replace("\x1b", r"\x1b").split("\n")[0]) == 3


def test_eval_counts_the_events_of_unseen_types(bundle, tmp_path):
    (tmp_path / "new.csv").write_text("time,type\n1,new\n2,과열\n3,newer\n", encoding="utf-8")
    assert edgessm.evaluate(bundle, tmp_path / "new.csv").unknown_events == 2
