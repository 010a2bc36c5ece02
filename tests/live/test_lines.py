"""What a live run makes of good, bad and late lines."""

import json
import subprocess
import sys
from types import SimpleNamespace

import polars as pl
import pytest

import edgessm
from edgessm.data import Columns
from edgessm.errors import DataError
from edgessm.live import reordering, run_live
from edgessm.live.lines import MAX_LINE_BYTES, Lines, Splitter
from edgessm.live.reader import LineReader
from edgessm.signature import Features, Signature, Timing

BAD_LINES = {
    b'{"sequence": "../1", "time": 1e3': "not JSON",
    b"[1, 2]": "must be a JSON object",
    b"[" * 5000: "nested too deeply",
    b'{"sequence": "../1", "time": 1e3, "type": "\xff"}': "not UTF-8",
    b'{"sequence": "\\ud800", "time": 1e3, "type": "open"}': "UTF-16 pair",
    b'{"sequence": "../1", "time": NaN, "type": "open"}': "is not a time",
    b'{"sequence": "../1", "time": "2024-05-03", "type": "open"}': "must be a number",
    b'{"sequence": "../1", "time": "1,500", "type": "open"}': "two ways",
    b'{"sequence": "../1", "time": 1e3, "type": {}}': "'type' is empty",
    b'{"time": 1e3, "type": "open"}': "'sequence' is empty",
    b'{"sequence": "../1", "time": -1, "type": "open"}': "event's. To wait longer for late lines",
    b'{"sequence": "../1", "time": 1e300, "type": "open"}': "too large",
}


@pytest.mark.parametrize(
    "settings", [{}, {"read_bytes": 40}, {"max_keys": 3}, {"max_keys": 2, "backend": "onnx"}]
)
def test_rows_are_those_of_a_file(live, events, settings):
    live.append(events)
    rows, expected = live.run(**settings), live.as_a_file(events)
    if "backend" in settings:
        assert rows == live.run(backend="onnx") and len(rows) == len(expected)
    else:
        assert rows == expected
    assert not live.notices


@pytest.mark.parametrize("read_bytes", [100, 10**6])
def test_a_bad_line_is_reported_and_touches_nothing(live, events, read_bytes):
    live.append([*events[:30], *(line + b"\n" for line in BAD_LINES), b" \r\n", *events[30:]])
    assert live.run(read_bytes) == live.as_a_file(events)
    notices = sorted(live.notices, key=lambda notice: notice.line)
    for number, (notice, reason) in enumerate(zip(notices, BAD_LINES.values(), strict=True), 31):
        assert (
            notice.message.startswith(f"{live.log}, line {number}: ") and reason in notice.message
        )


@pytest.mark.parametrize(
    "content",
    [
        b'[{"time": 1, "type": "open"}]',
        b"time,type\r1,open\r",
        b"PAR1\x15\x04",
        *("time,type\n1,open\n".encode(x) for x in ("utf-16", "utf-16-be", "utf-32-be")),
    ],
)
def test_a_file_that_is_not_made_of_lines_is_named(live, content):
    live.append([content])
    with pytest.raises(DataError, match="need one event to a line"):
        live.run(state=live.state)


def test_a_log_may_start_with_the_hole_that_copytruncate_leaves(live, events):
    live.append([b"\0" * 64 + b"\n", *events])
    assert live.run() == live.as_a_file(events)


def test_a_long_line_is_refused_in_bounded_memory(live, events):
    splitter = Splitter()
    given = [len(splitter.split(b"x" * MAX_LINE_BYTES).texts) for _ in range(5)]
    assert given == [0, 1, 0, 0, 0] and not splitter.unfinished  # before its newline, and once
    assert splitter.split(b"x\nnext\n") == Lines(2, [b"next"])
    live.append([events[0], events[1] | {"note": "x" * 3 * MAX_LINE_BYTES}, events[2]])
    assert live.run() == live.as_a_file([events[0], events[2]])
    assert [(x.line, "1,048,576 bytes" in x.message) for x in live.notices] == [(2, True)]


def test_csv_is_read_as_a_file_is(live):
    live.log.write_text(
        "\ufeffExport\r\nNode; When ;TYPE\r\n7;03/05/2024 09:00:00;open\r\n;;\r\n"
        "7.0;03/05/2024 09:00:02;read"
        '\r\n7;03/05/2024 09:02;"a\r\n7;1;2;3\r\n=b;03/05/2024 09:00:00;open',
        encoding="utf-8",
    )
    columns = Columns(key="node", time="when", time_format="%d/%m/%Y %H:%M:%S")
    same = [(7, 0, "open"), (7, 2, "read"), (8, 3, "open")]
    expected = live.as_a_file([{"sequence": k, "time": t, "type": x} for k, t, x in same])
    rows = live.run(columns=columns)
    assert [row["surprise"] for row in rows] == [row["surprise"] for row in expected]
    assert [notice.line for notice in live.notices] == [6, 7]


def test_features_come_as_a_list_or_by_name():
    def read(labels, *lines):
        refused, features = [], Features(count=2, labels=labels)
        reader = LineReader(
            "-", Signature(features=features), Columns(), lambda n, _: refused.append(n)
        )
        batch = reader.read(Splitter().split("\n".join([*lines, ""]).encode()))
        assert (
            reader.reread(batch.records(), None).inputs["x"].tolist() == batch.inputs["x"].tolist()
        )
        return batch.inputs["x"].tolist(), refused

    lists = ['{"x": [1]}', '{"x": [1, 2.5]}', '{"x": [1, "a"]}', '{"x": 3}', '{"x": [3, 4]}']
    assert read(None, *lists) == ([[1, 2.5], [3, 4]], [1, 3, 4])
    assert read(("a", "b"), '{"B": 1, "a": 2}', '{"a": 1}') == ([[2, 1]], [2])


def test_keys_never_merge_for_want_of_a_first_one(live, events):
    live.append([{"time": 0, "type": "open"}, events[0]])
    assert len(live.run()) == 1 and "Pass --key sequence" in live.notices[0].message


def test_a_missing_column_or_another_unit_ends_the_run(live, events, monkeypatch):
    live.log.write_text("when,type\n1,open\n")
    with pytest.raises(DataError, match="choose with --time-column"):
        live.run()
    engine = edgessm.load(live.bundle)
    engine.signature = engine.signature.model_copy(update={"timing": Timing(typical_gap=1e-3)})
    monkeypatch.setattr(run_live, "open_engine", lambda *_: engine)
    live.log.unlink()
    live.append(events * 3)
    with pytest.raises(DataError, match="another unit of time"):
        live.run()
    assert live.rows() == []


@pytest.mark.parametrize("read_bytes", [100, 10**6])
def test_late_events_take_their_place(live, events, read_bytes):
    shuffled = [event for at in range(0, 60, 4) for event in reversed(events[at : at + 4])]
    live.append([*shuffled, events[0]])
    assert live.run(read_bytes, reorder=4) == live.as_a_file(events)
    assert [notice.line for notice in live.notices] == [61]


def test_the_window_is_bounded(live, events, monkeypatch):
    monkeypatch.setattr(reordering, "MAX_HELD", 2)
    live.append({**events[0], "time": time} for time in (3, 2, 4, 5, 1))
    assert [row["time"] for row in live.run(reorder=100)] == [2, 3, 4, 5]


@pytest.mark.parametrize("max_keys", [1, 9])
def test_a_silent_key_is_reported_once_by_its_forecast(live, max_keys):
    settings = {"overdue": 50, "max_keys": max_keys, "state": live.state}
    live.append([{"sequence": "quiet", "time": 0, "type": "open"}])
    due = 50 * live.run(**settings)[0]["time_pred"]
    for time, overdue in [(0.99 * due, []), (1.01 * due, ["quiet"]), (1.02 * due, ["quiet"])]:
        live.append([{"sequence": "busy", "time": time, "type": "open"}])
        live.run(**settings)
        assert [notice.key for notice in live.told("overdue")] == overdue


def test_time_passes_while_no_line_comes(live, events, monkeypatch):
    seconds = iter(range(10**4))
    monkeypatch.setattr(reordering, "time", SimpleNamespace(monotonic=lambda: 10 * next(seconds)))
    live.append(events[:1])
    stop = SimpleNamespace(is_set=lambda: live.told("overdue"))
    assert len(live.run(follow=True, reorder=30, state=live.state, stop=stop)) == 1


def test_a_pipe_answers_each_line_before_the_next(int8_bundle, events):
    command = [sys.executable, "-m", "edgessm", "run", int8_bundle, "-"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as run:
        for number, event in enumerate(events[:3], 1):
            run.stdin.write(json.dumps(event).encode() + b"\n")
            assert json.loads(run.stdout.readline())["line"] == number
        _, errors = run.communicate(b"oops")
    assert run.returncode == 2 and b"line 4" in errors and b"1 of 4 lines" in errors


def test_other_formats_on_a_pipe_are_read_whole(events, tmp_path):
    pl.DataFrame(events).write_parquet(tmp_path / "a")
    whole = [(tmp_path / "a").read_bytes(), "time,type".encode("utf-16"), b"time\r1\r"]
    whole += [json.dumps(x, indent=1).encode() for x in (events, events[0])]
    assert all(map(run_live._NOT_LINES.match, [*whole, b'{"time_since_start": [0]}']))
    assert not any(map(run_live._NOT_LINES.match, [b"time,type\r\n", b'{"x": [1]}\n']))
