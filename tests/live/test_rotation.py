"""Logs that are rotated, in the ways of logrotate, log4j, lumberjack and others."""

import gzip
import json
import os
import shutil

import pytest

from tests.live.conftest import copy_and_truncate, following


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


@pytest.mark.parametrize("is_up", [True, False], ids=["following", "between runs"])
def test_a_writer_may_stay_with_the_renamed_file(live, events, is_up):
    """The two writers share their keys, so the files must be merged by time."""
    old = live.log.with_name("log.1")
    live.append(events[:10])
    steps = [lambda: live.log.rename(old)] + [
        lambda part=events[at : at + 10]: (live.append(part[::2]), live.append(part[1::2], old))
        for at in range(10, 60, 10)
    ]
    if is_up:
        live.run(**following(*steps))
    for step in [] if is_up else [lambda: None, *steps]:
        step()
        live.run(state=live.state)
    assert live.rows() == live.as_a_file(events) and not live.notices


def test_a_renamed_file_keeps_its_own_header_and_its_unfinished_line(live):
    old = live.log.with_name("log.1")
    live.log.write_text("time,type\n1,open\n3,re")
    live.run(state=live.state)
    live.log.rename(old)
    live.log.write_text("type,time\nwrite,2\n")
    live.run(state=live.state)
    live.append([b"ad\n"], old)
    live.append([b"close,4\n"])
    assert [row["type"] for row in live.run(state=live.state)] == ["open", "write", "read", "close"]
    live.append([b"5,open"], old)
    os.utime(old, (0, 0))  # its writer is long gone
    assert len(live.run(state=live.state)) == 5 and not live.told("refused")


@pytest.mark.parametrize("is_in_use", [True, False])
def test_a_rotated_file_that_is_deleted_between_runs_is_named_if_in_use(live, events, is_in_use):
    old = live.log.with_name("log.1")
    live.append(events[:10])
    live.run(state=live.state)
    live.log.rename(old)
    if not is_in_use:
        os.utime(old, (0, 0))
    live.append(events[10:20])
    live.run(state=live.state)
    live.append(events[20:30] * is_in_use, old)
    old.unlink()
    live.append(events[30:])
    live.run(state=live.state)
    assert len(live.run(state=live.state)) == 50
    assert ["line 10 was read" in notice.message for notice in live.notices] == [True] * is_in_use


def compress(path, name):
    name.with_name(f"{name.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


@pytest.mark.parametrize("rotate", [os.rename, copy_and_truncate, compress])
@pytest.mark.parametrize(
    "names",
    [
        ("e-20270101.jsonl", "e-20270102.jsonl"),
        ("e.2.jsonl", "e.1.jsonl"),
        ("e.jsonl.2", "e.jsonl.1"),
        ("e-2027-01-01T10-00-00.000.jsonl", "e-2027-01-01T11-00-00.000.jsonl"),
        ("old-7-e.jsonl", "old-8-e.jsonl"),
    ],
)
def test_the_middle_file_of_two_rotations_is_read(live, events, tmp_path, names, rotate):
    live.log = tmp_path / "e.jsonl"
    live.append(events[:10])
    live.run(state=live.state)
    live.append([events[0] | {"sequence": "of another log"}], tmp_path / "e2.log")
    for name, part in zip(names, (events[10:20], events[20:40]), strict=True):
        live.append(part)
        rotate(live.log, tmp_path / name)
    live.append(events[40:])
    live.run(state=live.state)
    assert live.run(state=live.state) == live.as_a_file(events) and not live.notices


def test_a_file_that_is_compressed_before_its_lines_are_read_is_read_once(live, events):
    def rotate():
        live.append(events[:10])
        compress(live.log, live.log.with_name("log.1"))
        live.append(events[10:])

    live.log.touch()
    assert live.run(**following(lambda: None, rotate)) == live.as_a_file(events)
    assert not live.notices


def test_a_file_that_may_be_a_part_is_named_and_a_backup_is_not_read_again(live, events, tmp_path):
    live.log = tmp_path / "e.jsonl"
    live.append(events[:10])
    live.run(state=live.state)
    shutil.copyfile(live.log, tmp_path / "e.jsonl.20270101")
    live.append(events[10:20])
    live.run(state=live.state)
    live.log.rename(tmp_path / "e.jsonl.aa")
    (tmp_path / "e.jsonl.ab").write_text(json.dumps(events[20]))
    live.append(events[21:])
    assert len(live.run(state=live.state)) == 59
    assert ["e.jsonl.ab is not read" in notice.message for notice in live.notices] == [True]


def test_more_rotations_than_files_are_watched(live, events):
    live.append(events[:1])
    live.run(state=live.state)
    for at, event in enumerate(events[1:], 1):
        live.log.rename(live.log.with_name(f"log-2027{at:04}"))
        live.append([event])
        if at > 50:
            live.run(state=live.state)
    assert live.rows() == live.as_a_file(events) and not live.notices
