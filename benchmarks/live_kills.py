"""Kill a live run at random moments, and compare its rows with those of a run left alone.

    python benchmarks/live_kills.py BUNDLE [--kills 100]

The bundle must read a type and a time. The log grows in pieces that end within a line, has late
and bad lines, and is rotated in both of logrotate's ways.
"""

import argparse
import json
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import edgessm
from edgessm.data import Columns
from edgessm.data.fitting import id_names

SETTINGS = {"max_keys": 20, "reorder": 8, "snapshot_seconds": 0.03, "overdue": 0}
SETTINGS["unit_seconds"] = 1e9  # so that the wait for a restart releases no event early
OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
LINES_PER_KILL = 500


def make_lines(bundle, count, rng):
    types = id_names(edgessm.load(bundle).signature.ids)
    for at in range(count):
        event = {"sequence": f"k{rng.randrange(30)}", "time": at + rng.uniform(0, 6)}
        line = json.dumps(event | {"type": rng.choice(types)})
        yield (line[:20] if at % 997 == 996 else line).encode() + b"\n"


def rotate(log, rng):
    for number in range(len(list(log.parent.glob(f"{log.name}.*"))), 0, -1):
        Path(f"{log}.{number}").rename(f"{log}.{number + 1}")
    rng.choice([shutil.move, shutil.copyfile])(log, f"{log}.1")
    log.write_bytes(b"")


def stamp(path):
    return path.stat().st_mtime_ns if path.exists() else None


def await_change(path, before, run):
    while stamp(path) == before and run.poll() is None:
        time.sleep(0.002)


def live_and_die(command, log, text, rng):
    """Start a run, write `text` under it, and kill it at some moment of the writing."""
    output, state = log.with_name("rows.csv"), log.with_name("state.db")
    before = stamp(state)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run, log.open("ab", 0) as file:
        await_change(state, before, run)
        cuts = sorted(rng.randrange(len(text) // 10, len(text)) for _ in range(12))
        awaited = rng.choice([output, state, state])  # so that most runs get somewhere
        before = stamp(awaited)
        last = rng.randrange(len(cuts) + 1)
        for at, (start, stop) in enumerate(zip([0, *cuts], [*cuts, len(text)], strict=True)):
            file.write(text[start:stop])
            if at == 0 and last > 0:
                await_change(awaited, before, run)
            if at <= last:
                time.sleep(rng.uniform(0, 0.04))
            if at == last:
                run.kill()
    assert run.returncode == -9, f"the run ended by itself, with {run.returncode}"


def finish(bundle, log, folder):
    """The rows without their line numbers, which restart in each file, and the last states."""
    output, state = folder / "rows.csv", folder / "state.db"
    columns = Columns(time_scale=1)
    settings = {"columns": columns, "notify": lambda _: None, "state": state} | SETTINGS
    result = edgessm.run_live(bundle, log, output, **settings)
    with closing(sqlite3.connect(state)) as database:
        states = dict(database.execute("SELECT key, saved FROM sessions"))
    return [row.partition(",")[2] for row in output.read_text().splitlines()], states, result


def trial(bundle, folder, kills, seed=0):
    rng, log, state = random.Random(seed), folder / "events.jsonl", folder / "state.db"
    lines = list(make_lines(bundle, kills * LINES_PER_KILL, rng))
    command = [sys.executable, "-m", "edgessm", "run", bundle, log, "--follow", "--time-scale=1"]
    command += [f"--state={state}", f"-o{folder / 'rows.csv'}", *OPTIONS]
    log.touch()
    edgessm.run_live(bundle, log, folder / "rows.csv", state=state)  # a first snapshot
    for start in range(0, len(lines), LINES_PER_KILL):
        live_and_die(command, log, b"".join(lines[start : start + LINES_PER_KILL]), rng)
        if rng.random() < 0.4:
            rotate(log, rng)
    rows, states, last = finish(bundle, log, folder)

    (folder / "alone").mkdir()
    (folder / "alone" / log.name).write_bytes(b"".join(lines))
    expected_rows, expected_states, _ = finish(
        bundle, folder / "alone" / log.name, folder / "alone"
    )
    return {
        "kills": kills,
        "rotations": len(list(folder.glob(f"{log.name}.*"))),
        "good_lines": sum(line.endswith(b"}\n") for line in lines),
        "rows": len(rows) - 1,
        "rows_after_the_last_kill": last.events,
        "same_rows": rows == expected_rows,
        "same_states": states == expected_states,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--kills", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(found := trial(arguments.bundle, Path(scratch), arguments.kills)))
    sys.exit(not (found["same_rows"] and found["same_states"]))
