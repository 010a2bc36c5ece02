import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import edgessm
from edgessm.live import lines


@pytest.fixture
def events():
    """Seven keys, interleaved, with no two events at one time."""
    random = np.random.default_rng(0)
    types = ["open", "read", "write", "404"]
    return [
        {
            "sequence": f"../{random.integers(7)}",
            "time": at + 0.5,
            "type": str(random.choice(types)),
        }
        for at in range(60)
    ]


@pytest.fixture
def live(int8_bundle, tmp_path, monkeypatch):
    return LiveRun(int8_bundle, tmp_path, monkeypatch)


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


def copy_and_truncate(path, copy):
    shutil.copyfile(path, copy)
    os.truncate(path, 0)


class LiveRun:
    """A log, and runs over it."""

    def __init__(self, bundle, folder, monkeypatch):
        self.bundle, self._monkeypatch = bundle, monkeypatch
        self.log, self.output, self.state = (folder / x for x in ("log", "out.jsonl", "state"))
        self.notices = []

    def append(self, events, path=None):
        with (path or self.log).open("ab") as file:
            for event in events:
                file.write(
                    event if isinstance(event, bytes) else json.dumps(event).encode() + b"\n"
                )

    def run(self, read_bytes=lines.READ_BYTES, **settings):
        self._monkeypatch.setattr("edgessm.live.following.READ_BYTES", read_bytes)
        self.result = edgessm.run_live(
            self.bundle, self.log, self.output, notify=self.notices.append, **settings
        )
        return self.rows()

    def rows(self):
        rows = [json.loads(line) for line in self.output.read_text().splitlines()]
        return [{name: x for name, x in row.items() if name != "line"} for row in rows]

    def told(self, kind):
        return [notice for notice in self.notices if notice.kind == kind]

    def as_a_file(self, events):
        """The rows of an ordinary run, in order of time."""
        source, output = self.log.with_name("whole.jsonl"), self.log.with_name("whole-out.jsonl")
        source.write_text("\n".join(map(json.dumps, events)))
        edgessm.run(self.bundle, source, output)
        rows = [json.loads(line) for line in output.read_text().splitlines()]
        for row in rows:
            row["type"] = int(row["type"]) if str(row["type"]).isdigit() else row["type"]
        return sorted(rows, key=lambda row: row["time"])
