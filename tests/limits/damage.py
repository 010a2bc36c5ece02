"""Seeded ways to damage what edgessm itself has stored."""

import copy
import json
import random
import sqlite3
from contextlib import closing

ODD_VALUES = [None, True, -1, 0, 1, 10**12, 10**30, 0.5, 1e308, float("nan"), [], [10**12], {}]
ODD_VALUES += ["", "x", "../x", "/", "\x00", "a" * 5000]


def with_bytes_changed(content, count):
    """Copies with a byte changed, a run overwritten, a piece cut out, or the end cut off."""
    chance = random.Random(0)
    for _ in range(count):
        at, length = chance.randrange(len(content)), chance.choice([1, 1, 4, 64])
        rest = content[at + length :]
        ends = [chance.randbytes(length) + rest, b"\xff" * length + rest, rest, b""]
        yield content[:at] + chance.choices(ends, [6, 2, 1, 1])[0]


def with_a_value_changed(document, count):
    """Copies in which one value, at any depth, is gone or is something else."""
    chance = random.Random(0)
    for _ in range(count):
        parent = changed = copy.deepcopy(document)
        while True:
            key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (isinstance(parent[key], dict | list) and parent[key]) or chance.random() < 0.1:
                break
            parent = parent[key]
        if chance.random() < 0.1:
            del parent[key]
        else:
            parent[key] = chance.choice(ODD_VALUES)
        yield changed


def with_cells_changed(content, path, count):
    """Copies of a live run's database, sound but for one cell or one value of its JSON."""
    chance = random.Random(0)
    path.write_bytes(content)
    with closing(sqlite3.connect(path)) as database:
        checkpoint = json.loads(database.execute("SELECT json FROM checkpoint").fetchone()[0])
    for changed in with_a_value_changed(checkpoint, count):
        change = ("checkpoint SET json = ?", json.dumps(changed))
        if chance.random() < 0.3:
            cell = chance.choice(["sessions SET saved", "sessions SET due", "history SET json"])
            change = (f"{cell} = ?", chance.choice([None, -1, "x", b"x"]))
        path.write_bytes(content)
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(f"UPDATE {change[0]}", change[1:])
        yield path.read_bytes()
