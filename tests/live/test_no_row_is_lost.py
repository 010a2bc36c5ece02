"""Drawn rotations, stalled readers, signals, kills and restarts lose no row and double none.

`EDGESSM_SEEDS=1000 pytest tests/live/test_no_row_is_lost.py` draws more.
"""

import csv
import fcntl
import gzip
import json
import os
import random
import select
import shutil
import signal
import sys
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from io import FileIO
from types import SimpleNamespace

import pytest

import edgessm
from edgessm.cli.run import _stopping_on_signals
from edgessm.data import Columns
from edgessm.files import write_all
from edgessm.live import following, output
from edgessm.live.state import StateFile
from tests.live.conftest import copy_and_truncate

NAMES = ["e.log.{}", "e.{}.log", "e.log-202701{:02}", "e-2027-01-{:02}.log", "e_part{}.log.bak"]
SHIFTED = NAMES[:2]  # the newest is number 1


class Killed(BaseException):
    """Ends a run with nothing saved."""


class Log:
    """Two programs write it, each with its own keys. They reopen it when they please."""

    def __init__(self, folder, rng):
        self.path, self.rng, self.events, self.rotations = folder / "e.log", rng, [], 0
        self.name, self.is_csv = rng.choice(NAMES), rng.random() < 0.4
        self.copies = self.name != NAMES[-1] and rng.random() < 0.3
        self.compresses = self.name != NAMES[-1] and rng.random() < 0.3
        self._begin()
        self.writers = [self.path.open("ab", 0) for _ in range(2)]

    def write(self, count):
        for _ in range(count):
            writer, time = self.rng.randrange(2), len(self.events) + 0.5
            event = {"sequence": f"{writer}{self.rng.choice('ab')}", "time": time}
            self.events.append(event := event | {"type": self.rng.choice(["open", "read"])})
            line = ",".join(map(str, event.values())) if self.is_csv else json.dumps(event)
            self.writers[writer].write(f"{line}\n".encode())

    def reopen(self):
        self.writers[writer := self.rng.randrange(2)].close()
        self.writers[writer] = self.path.open("ab", 0)

    def rotate(self):
        self.rotations += 1
        for number in range(self.rotations - 1, 0, -1) if self.name in SHIFTED else ():
            for suffix in ("", ".gz"):
                with suppress(FileNotFoundError):
                    self._rotated(number, suffix).rename(self._rotated(number + 1, suffix))
        newest = self._rotated(1 if self.name in SHIFTED else self.rotations)
        (shutil.copyfile if self.copies else os.rename)(self.path, newest)
        self._begin()
        held = {os.fstat(writer.fileno()).st_ino for writer in self.writers}
        for number in range(1, self.rotations + 1) if self.compresses else ():
            if (old := self._rotated(number)).exists() and old.stat().st_ino not in held:
                self._rotated(number, ".gz").write_bytes(gzip.compress(old.read_bytes()))
                old.unlink()

    def close(self):
        for writer in self.writers:
            writer.close()

    def _begin(self):
        self.path.write_text("sequence,time,type\n" if self.is_csv else "")

    def _rotated(self, number, suffix=""):
        return self.path.with_name(self.name.format(number) + suffix)


class Trial:
    def __init__(self, bundle, folder, seed, monkeypatch):
        self.bundle, self.folder, self.monkeypatch = bundle, folder, monkeypatch
        self.rng = rng = random.Random(seed)
        self.log, self.notices, self.piped = Log(folder, rng), [], []
        self.output = "-" if seed % 3 == 0 else folder / rng.choice(["rows.csv", "rows.jsonl"])
        self.settings = {"state": folder / "state.db", "columns": Columns(time_scale=1)}
        self.settings |= {"overdue": 0, "max_keys": rng.choice([2, 9])}
        monkeypatch.setattr(following, "READ_BYTES", rng.choice([333, 2**18]))
        monkeypatch.setattr(following, "POLL_S", 0)

    def disturb(self):
        log, rng = self.log, self.rng
        steps = [lambda: log.write(rng.choice([1, 3, 15]))] * 4 + [log.rotate, log.reopen] * 2
        for step in rng.choices([*steps, self.rotate_output], k=rng.randrange(5)):
            step()

    def rotate_output(self):
        if self.output != "-" and self.output.exists():
            old = self.output.with_stem(f"rows-{len(list(self.folder.glob('rows*')))}")
            self.rng.choice([os.rename, os.rename, copy_and_truncate])(self.output, old)

    def run(self, ending):
        """`ending` is how the run is ended, unless a stalled reader's signal comes first."""
        turns = iter(range(self.rng.randrange(6)))
        with _stopping_on_signals() as stop, self.monkeypatch.context() as patch:

            def is_set():
                if ending != "input" and not stop.is_set():
                    self.disturb()
                    if next(turns, None) is None:
                        self.end(ending, stop)
                return stop.is_set()

            self.plant(ending, patch)
            settings = {"follow": ending != "input", "snapshot_seconds": self.rng.choice([0, 1e6])}
            settings |= {"notify": self.notices.append, "stop": SimpleNamespace(is_set=is_set)}
            reading = self.stalled_reader(patch, ending) if self.output == "-" else nullcontext()
            with reading, suppress(Killed):
                edgessm.run_live(
                    self.bundle, self.log.path, self.output, **settings, **self.settings
                )

    def end(self, ending, stop):
        if ending == "signal":
            signal.raise_signal(self.rng.choice([signal.SIGTERM, signal.SIGINT]))
        elif ending == "stall":
            stop.set()
        else:
            raise Killed

    def plant(self, ending, patch):
        def write_some(stream, content):
            write_all(stream, content[: self.rng.randrange(len(content))])
            raise Killed

        def commit_or_die(store, checkpoint, commit=StateFile.commit):
            if self.rng.random() < 0.3:
                raise Killed
            commit(store, checkpoint)

        if ending == "kill in a row":
            patch.setattr(output, "write_all", write_some)
        if ending == "kill in a snapshot":
            patch.setattr(StateFile, "commit", commit_or_die)

    @contextmanager
    def stalled_reader(self, patch, ending):
        """It reads nothing until the pipe is full, and may then send a signal."""
        source, sink = (FileIO(end, mode) for end, mode in zip(os.pipe(), "rw", strict=True))
        with suppress(AttributeError):
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 4096)
        os.set_blocking(sink.fileno(), self.rng.random() < 0.7)
        patch.setattr(sys, "stdout", SimpleNamespace(buffer=sink))
        has_ended, has_looked = threading.Event(), threading.Event()

        def read():
            while select.select([], [sink], [], 0)[1] and not has_ended.wait(0.002):
                pass
            if ending == "stall":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            has_looked.set()
            self.piped.append(source.readall().decode())

        (reader := threading.Thread(target=read)).start()
        with source:
            try:
                yield
            finally:
                has_ended.set()
                has_looked.wait()
                sink.close()
                reader.join()

    def rows(self):
        """The time and surprise of each whole row."""
        for text in self.piped or [path.read_text() for path in self.folder.glob("rows*")]:
            lines = text.split("\n")[:-1]
            is_json = text.startswith("{")
            for row in map(json.loads, lines) if is_json else csv.DictReader(lines):
                yield float(row["time"]), float(row["surprise"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDGESSM_SEEDS", 24))))
def test_no_row_is_lost_or_doubled_without_a_notice(live, tmp_path, seed, monkeypatch):
    trial = Trial(live.bundle, tmp_path, seed, monkeypatch)
    endings = ["signal", "stall", "stall", "input"]
    if is_killed := seed % 2:
        endings += ["kill", "kill in a row", "kill in a snapshot"]
    trial.log.write(1)
    trial.run("input")
    for ending in [*trial.rng.choices(endings, k=4), "input"]:
        trial.disturb()
        trial.run(ending)
    trial.log.close()

    rows = Counter(trial.rows())
    assert sorted(rows) == [(x["time"], x["surprise"]) for x in live.as_a_file(trial.log.events)]
    may_repeat = any("rows may repeat" in notice.message for notice in trial.notices)
    assert max(rows.values()) == 1 or (is_killed and may_repeat)
    assert {notice.kind for notice in trial.notices} <= {"note"}
