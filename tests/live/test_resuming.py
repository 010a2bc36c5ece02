"""Snapshots, rotating logs and kills."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

import edgessm
from benchmarks.live_kills import trial
from edgessm.errors import BundleError, DataError, EdgessmError
from edgessm.live.store import open_store
from edgessm.signature import Ids, Signature, Timing
from tests.engines import point_process


def following(*steps):
    """A `stop` that does one step at every third look, and is set after the last."""
    turns = iter([turn for step in steps for turn in (step, None, None)] + [None] * 3)

    def is_set():
        turn = next(turns, "end")
        if callable(turn):
            turn()
        return turn == "end"

    return {
        "follow": True,
        "overdue": 0,
        "unit_seconds": 1e9,
        "stop": SimpleNamespace(is_set=is_set),
    }


def test_a_followed_log_loses_no_line_to_rotation(live, events):
    old = live.log.with_name("log.1")
    live.append(events[:10])
    steps = following(
        lambda: live.log.rename(old),
        live.log.touch,
        lambda: live.append(events[10:20], old),  # its writer has not reopened it yet
        lambda: live.append(events[20:30]),
        lambda: (live.append(events[30:35]), shutil.move(old, old.with_name("gone"))),
        lambda: (
            live.append(events[35:40]),
            shutil.copyfile(live.log, old),
            live.log.write_text(""),
        ),
        lambda: live.append(events[40:45]),
        lambda: (live.log.write_text(""), live.append(events[45:])),  # longer than it was
    )
    assert live.run(**steps) == live.as_a_file(events)
    assert ["truncated" in notice.message for notice in live.notices] == [True]


def test_rotations_between_runs_are_caught_up(live):
    live.log.write_text("time,type\n1,open\n2,re")
    assert len(live.run(state=live.state)) == 1
    live.append([b"ad\n"])
    live.log.rename(live.log.with_name("log.2"))
    live.log.with_name("log.1").write_text("type,time\nwrite,3\n")
    live.log.write_text("time,type\n4,close\n")
    types = enumerate(["open", "read", "write", "close"], 1)
    assert live.run(state=live.state) == live.as_a_file([{"time": t, "type": x} for t, x in types])
    assert not live.told("refused")


def test_a_log_that_was_empty_is_found_in_its_copy(live, events):
    live.log.touch()
    assert live.run(state=live.state) == []
    live.append(events[:5], live.log.with_name("log-20240503"))
    live.append(events[5:])
    assert live.run(state=live.state) == live.as_a_file(events)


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
    with open_store(live.state), pytest.raises(BundleError, match="in use"):
        live.run(state=live.state)
    for change, message in (
        ("user_version = 2", "newer format 2"),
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


def test_killed_runs_resume_bit_for_bit(int8_bundle, tmp_path):
    found = trial(int8_bundle, tmp_path, kills=3)
    assert found["same_rows"] and found["same_states"] and found["rows"] == found["good_lines"]
