"""Snapshots, outputs and kills."""

import json
import os
import select
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import polars as pl
import pytest

import edgessm
from benchmarks.live_kills import trial
from edgessm.errors import BundleError, DataError, EdgessmError
from edgessm.live.state import open_state
from edgessm.signature import Ids, Signature, Timing
from tests.engines import point_process
from tests.live.conftest import copy_and_truncate, following


def copy_and_delete(path, copy):
    shutil.copyfile(path, copy)
    path.unlink()


def test_rows_past_the_snapshot_are_redone_and_the_window_is_kept(live, events):
    settings = {"state": live.state, "reorder": 5, "max_keys": 2}
    live.append([*events[:28], events[29]])
    assert len(live.run(**settings, **following())) == 25
    live.append([b'{"half a row'], live.output)
    live.append([events[28], *events[30:]])
    assert live.run(**settings) == live.as_a_file(events)


def test_a_retrained_bundle_replays_each_keys_history(live, events, tmp_path):
    live.append(events[:50])
    live.run(state=live.state, history=3, max_keys=2)
    ids = Ids(name="type", count=4, labels=("write", "read", "open", "404"))
    model = point_process(signature=Signature(ids=ids, timing=Timing(unit="s")), n_layers=1)
    live.bundle = edgessm.convert(model, tmp_path / "new.edgessm", check_events=0).path
    live.append(events[50:])
    keys = {event["sequence"] for event in events}
    recent = [x for key in keys for x in [x for x in events[:50] if x["sequence"] == key][-3:]]
    rows = live.run(state=live.state, max_keys=2)
    assert rows[50:] == live.as_a_file(recent + events[50:])[-10:]
    assert f"on {len(recent)} recent events" in live.notices[0].message


def test_a_state_file_is_ours_alone(live, events):
    live.append(events)
    live.run(state=live.state)
    rows = live.output.read_bytes()
    with open_state(live.state), pytest.raises(BundleError, match="in use"):
        live.run(state=live.state)
    for change, message in (
        ("user_version = 3", "newer format 3"),
        ("application_id = 1", "another"),
    ):
        with closing(sqlite3.connect(live.state)) as database:
            database.execute(f"PRAGMA {change}")
        with pytest.raises(BundleError, match=message):
            live.run(state=live.state)
    live.state.write_text("my notes" * 100)
    with pytest.raises(BundleError, match="not a database"):
        live.run(state=live.state)
    with pytest.raises(DataError, match="input or the output"):
        live.run(state=live.log)
    with pytest.raises(EdgessmError, match="--max-keys 0"):
        live.run(max_keys=0)
    assert live.state.read_text() == "my notes" * 100 and live.output.read_bytes() == rows


def test_a_csv_of_other_columns_is_not_added_to(live, events):
    live.append(events[:5])
    live.run(state=live.state)
    live.append(events[5:])
    live.output = live.output.with_suffix(".csv")
    live.output.write_text("a,b\n")
    with pytest.raises(DataError, match="other columns"):
        live.run(state=live.state)


def test_a_terminated_run_takes_a_last_snapshot(live, events):
    live.append(events[:30])
    command = [sys.executable, "-m", "edgessm", "run", live.bundle, live.log, "--follow"]
    command += [f"--state={live.state}", "--snapshot-seconds=1e6"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        assert all(run.stdout.readline() for _ in range(30))
        run.send_signal(signal.SIGTERM)
    assert run.returncode == 0
    live.append(events[30:])
    assert live.run(state=live.state) == live.as_a_file(events)[30:]


def test_a_signal_during_a_stalled_unbuffered_write_loses_no_row(live):
    live.append({"time": at, "type": "open"} for at in range(2000))
    command = [sys.executable, "-u", "-m", "edgessm", "run", live.bundle, live.log, "--follow"]
    source, sink = os.pipe()
    with subprocess.Popen([*command, f"--state={live.state}"], stdout=sink) as run:
        while select.select([], [sink], [], 0)[1] and run.poll() is None:  # until it is full
            time.sleep(0.01)
        run.send_signal(signal.SIGTERM)
        os.close(sink)
        with os.fdopen(source) as pipe:
            rows = list(map(json.loads, pipe))
    assert run.returncode == 0
    assert [row["time"] for row in rows + live.run(state=live.state)] == list(range(2000))


def test_a_second_run_cannot_take_the_output(live, events, tmp_path):
    def others():
        whole = shutil.copyfile(live.log, tmp_path / "whole.jsonl")
        for run in (edgessm.run_live, edgessm.run):
            with pytest.raises(DataError, match="A live run is writing"):
                run(live.bundle, whole, live.output)

    live.append(events[:30])
    steps = following(lambda: None, others, lambda: live.append(events[30:]))
    assert live.run(**steps) == live.as_a_file(events)


@pytest.mark.parametrize("rotate", [os.rename, copy_and_truncate, copy_and_delete])
def test_rows_follow_a_rotated_output(live, events, tmp_path, rotate):
    new, old = tmp_path / "rows.csv", tmp_path / "rows.csv.1"
    live.append(events[:20])
    steps = following(lambda: None, lambda: (rotate(new, old), live.append(events[20:])))
    assert edgessm.run_live(live.bundle, live.log, new, **steps).events == 60
    times = [event["time"] for event in events]
    assert [pl.read_csv(path)["time"].to_list() for path in (old, new)] == [times[:20], times[20:]]


def test_starting_afresh_as_advised_keeps_the_earlier_rows(live, events, tmp_path):
    live.append(events[:50])
    live.run(state=live.state)
    earlier = live.output.read_bytes()
    live.state.write_text("damage" * 100)
    live.log.unlink()
    live.append(events[50:])
    with pytest.raises(BundleError, match="another --state file to start afresh"):
        live.run(state=live.state)
    assert live.run(state=tmp_path / "second") == live.as_a_file(events[50:])
    assert (tmp_path / "out.earlier-1.jsonl").read_bytes() == earlier
    assert "out.earlier-1.jsonl" in live.notices[0].message
    live.run(**following())
    assert (tmp_path / "out.earlier-1.jsonl").read_bytes() == earlier


def test_a_run_that_ended_takes_back_no_rows_of_another(live, events):
    live.append(events[:5])
    live.run(state=live.state)
    live.append([{"time": "theirs"}], live.output)
    assert live.run(state=live.state)[5:] == [{"time": "theirs"}]


def test_killed_runs_resume_bit_for_bit(int8_bundle, tmp_path):
    found = trial(int8_bundle, tmp_path, kills=3)
    assert found["same_rows"] and found["same_states"] and found["rows"] == found["good_lines"]
