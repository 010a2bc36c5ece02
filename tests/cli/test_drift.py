import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from edgessm import EdgessmError
from edgessm.cli import app


def drift(*arguments):
    return CliRunner().invoke(app, ["drift", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def log(tmp_path):
    rows = [f"{at * 1.5},{('open', 'read', 'close')[at % 3]}" for at in range(60)]
    (tmp_path / "log.csv").write_text("\n".join(["time,type", *rows]))
    return [tmp_path / "log.csv", "--time-scale", "1"]


def test_a_failure_is_exit_1_with_json_and_without_torch_or_plots(int8_bundle):
    script = """
import sys
sys.modules.update(torch=None, matplotlib=None, jinja2=None)
from edgessm.cli import main
main()
"""
    arguments = ["drift", int8_bundle, "--events", "2e3", "--budget", "0.0001", "--json"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    fields = json.loads(done.stdout)
    assert (done.returncode, fields["passed"], fields["events"]) == (1, False, 2000)
    assert min(fields["error"], fields["error_last_tenth"], fields["state_bytes"]) > 0.0001


def test_a_pass_names_its_events_and_shows_the_predictions(int8_bundle, log):
    done = drift(int8_bundle, *log, "--events", "2000", "--budget", "0.5")
    assert done.exit_code == 0
    for words in ("events of log.csv", "predicted at 10M", "PASS: the budget of 50% holds"):
        assert words in done.stdout


def test_ids_and_gaps_run_without_events_or_a_summary_but_get_no_verdict(int8_bundle):
    done = drift(int8_bundle, "--events", "2000", "--budget", "0.5")
    assert done.exit_code == 0
    for words in ("simulated events", "NO VERDICT", "Pass an event file"):
        assert words in " ".join(done.stdout.split())
    fields = json.loads(drift(int8_bundle, "--events", "200", "--budget", "0.5", "--json").stdout)
    assert (fields["passed"], fields["representative"]) == (None, False)


def test_what_was_not_compared_is_null(int8_bundle, log):
    done = drift(int8_bundle / "twin", *log, "--events", "200", "--budget", "0.001", "--json")
    fields = json.loads(done.stdout)
    assert (done.exit_code, fields["error"], fields["passed"]) == (0, None, None)


def test_bundles_are_told_from_the_event_file(int8_bundle, log, tmp_path):
    other = shutil.copytree(int8_bundle, tmp_path / "named like.csv")
    done = drift(int8_bundle, *log, other, "--events", "500", "--budget", "0.9", "--json")
    fields = json.loads(done.stdout)
    assert fields["passed"]
    assert [(x["bundle"], x["source"]) for x in fields["bundles"]] == [
        (str(int8_bundle), "log.csv"),
        (str(other), "log.csv"),
    ]


def test_mistakes_are_named_before_the_run(int8_bundle, log, tmp_path):
    with pytest.raises(EdgessmError, match=r"Neither .*typo.edgessm nor .*log.csv is a bundle"):
        drift(int8_bundle, tmp_path / "typo.edgessm", *log)
    with pytest.raises(EdgessmError, match=r"log\.csv"):
        drift(*log)
    with pytest.raises(EdgessmError, match=r"Name it like report\.html"):
        drift(int8_bundle, "-o", log[0])
