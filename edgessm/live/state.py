"""The state file: an SQLite database, in which one transaction runs from snapshot to snapshot."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

from pydantic import Field, ValidationError

from edgessm.errors import BundleError
from edgessm.live.evidence.recording import EvidenceMark
from edgessm.live.following import LogProgress
from edgessm.live.lines import Header
from edgessm.live.output import OutputMark
from edgessm.signature import Record

APPLICATION_ID = int.from_bytes(b"ESSM", "big")
FORMAT_VERSION = 2
MAX_UNTRIMMED_KEYS = 20_000
_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE checkpoint (json TEXT);
CREATE TABLE sessions (key TEXT PRIMARY KEY, due REAL, saved BLOB);
CREATE INDEX by_due ON sessions (due) WHERE due IS NOT NULL;
CREATE TABLE history (key TEXT, serial INTEGER, json TEXT, PRIMARY KEY (key, serial)) WITHOUT ROWID
"""
_FALLBACKS = """
CREATE TABLE IF NOT EXISTS fallbacks
(key TEXT, time REAL, events_left INTEGER, saved BLOB, PRIMARY KEY (key, time))
"""


class Snapshot(Record):
    """Where a run stood when its sessions were saved."""

    fingerprint: str
    events: int = Field(default=0, ge=0, lt=2**62)  # in all runs so far
    is_running: bool | None = False  # false in the last snapshot of a run; None if not known
    header: Header | None = None
    headers: dict[int, Header] = {}  # of each file that is watched
    time_factor: float | None = None  # that the sessions' times were multiplied by
    dated: bool | None = None
    judged: bool = False  # whether the key and the unit of time have been checked
    latest: float | None = None  # the last line's time
    progress: LogProgress | None = None
    held: list[tuple[int, str]] = []  # the lines in the reorder window
    written: OutputMark | None = None
    recorded: EvidenceMark | None = None  # in the evidence store


class StateFile:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._untrimmed: dict[str, int] = {}  # how many events each of these keys should keep

    def snapshot(self) -> Snapshot | None:
        row = self._database.execute("SELECT json FROM checkpoint").fetchone()
        return row and Snapshot.model_validate_json(row[0])

    def commit(self, snapshot: Snapshot) -> None:
        """Atomically make durable all that was written since the last commit."""
        self._trim_history()
        self._database.execute("DELETE FROM checkpoint")
        self._database.execute("INSERT INTO checkpoint VALUES (?)", [snapshot.model_dump_json()])
        self._database.commit()

    def session(self, key: str) -> tuple[float | None, bytes] | None:
        query = "SELECT CAST(due AS REAL), saved FROM sessions WHERE key = ?"
        return self._database.execute(query, [key]).fetchone()

    def save(self, sessions: Iterable[tuple[str, float | None, bytes]]) -> None:
        self._database.executemany("INSERT OR REPLACE INTO sessions VALUES (?, ?, ?)", sessions)

    def drop_sessions(self) -> None:
        self._database.execute("DELETE FROM sessions")
        self._database.execute("DELETE FROM fallbacks")

    def drop_history(self) -> None:
        self._database.execute("DELETE FROM history")

    def keep_fallback(self, key: str, time: float, events: int, saved: bytes) -> None:
        """Keep a session as it was at `time`, for the key's next `events` (at least one)."""
        query = "INSERT OR REPLACE INTO fallbacks VALUES (?, ?, ?, ?)"
        self._database.execute(query, [key, time, events, saved])

    def has_fallback(self, key: str) -> bool:
        query = "SELECT 1 FROM fallbacks WHERE key = ?"
        return self._database.execute(query, [key]).fetchone() is not None

    def age_fallbacks(self, key: str) -> None:
        execute = self._database.execute
        execute("DELETE FROM fallbacks WHERE key = ? AND events_left <= 1", [key])
        execute("UPDATE fallbacks SET events_left = events_left - 1 WHERE key = ?", [key])

    def fall_back(self, key: str, time: float, events_left: Collection[int]) -> bytes | None:
        """Take out the latest session that is not past `time`, and drop those after it."""
        query = "SELECT time, saved, events_left FROM fallbacks WHERE key = ? AND time <= ?"
        found = self._database.execute(f"{query} ORDER BY time DESC", [key, time]).fetchall()
        since, saved = next((row[:2] for row in found if row[2] in events_left), (None, None))
        if saved:
            query = "DELETE FROM fallbacks WHERE key = ? AND time >= ?"
            self._database.execute(query, [key, since])
        return saved

    def pop_overdue(self, now: float) -> list[tuple[str, float]]:
        found = self._database.execute("SELECT key, due FROM sessions WHERE due < ?", [now])
        if overdue := found.fetchall():
            self._database.execute("UPDATE sessions SET due = NULL WHERE due < ?", [now])
        return overdue

    def remember(self, keys: list[str], records: list[str], first: int, kept: int) -> None:
        """Add events, numbered from `first`, to histories of `kept` events each."""
        events = zip(keys, count(first), records)
        self._database.executemany("INSERT INTO history VALUES (?, ?, ?)", events)
        self._untrimmed |= dict.fromkeys(keys, kept)
        if len(self._untrimmed) > MAX_UNTRIMMED_KEYS:
            self._trim_history()

    def _trim_history(self) -> None:
        self._database.executemany(
            "DELETE FROM history WHERE key = :key AND serial <= (SELECT serial FROM history "
            "WHERE key = :key ORDER BY serial DESC LIMIT 1 OFFSET :kept)",
            ({"key": key, "kept": kept} for key, kept in self._untrimmed.items()),
        )
        self._untrimmed = {}

    def history(self, at_once: int) -> Iterator[list[tuple[int, str]]]:
        """Each key's recent events in their order, a bounded number at a time."""
        query = "SELECT * FROM history WHERE (key, serial) > (?, ?) ORDER BY key, serial LIMIT ?"
        rows = [("", -1, "")]
        while rows := self._database.execute(query, [*rows[-1][:2], at_once]).fetchall():
            yield [(serial, record) for _, serial, record in rows]


@contextmanager
def open_state(path: Path | None) -> Iterator[StateFile]:
    """Without a path, SQLite keeps a temporary file that goes with the process."""
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    name = path or "The temporary file of idle sessions"
    try:
        with closing(sqlite3.connect(path.absolute() if path else "", timeout=0)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("BEGIN EXCLUSIVE")
            _prepare(database, str(name))
            yield StateFile(database)
    except (sqlite3.DatabaseError, ValidationError) as error:
        if "locked" in str(error):
            raise BundleError(f"{name} is in use. Stop the other run, or name another.") from None
        cause = str(error).partition("\n")[0]
        remedy = "Check its disk, or pass another --state file to start afresh."
        raise BundleError(f"{name} cannot hold the state: {cause}. {remedy}") from None


def _prepare(database: sqlite3.Connection, name: str) -> None:
    (owner,) = database.execute("PRAGMA application_id").fetchone()
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
        for statement in _SCHEMA.split(";"):
            database.execute(statement)
    elif owner != APPLICATION_ID:
        raise BundleError(f"{name} is another program's database. Pass another --state file.")
    elif version == 1:
        _upgrade_format_1(database)
    elif version != FORMAT_VERSION:
        raise BundleError(f"{name} has the newer format {version}. Upgrade edgessm.")
    database.execute(_FALLBACKS)  # a file of format 1 may lack it


def _upgrade_format_1(database: sqlite3.Connection) -> None:
    """Format 1 held a position in one file, and did not say whether its run had ended."""
    for (text,) in database.execute("SELECT json FROM checkpoint").fetchall():
        try:
            saved = json.loads(text)
            if position := saved.pop("position", None):
                since_ns = position.pop("modified_ns") + 1
                position["is_blank"] = not position["count"] or not saved["events"]
                saved["progress"] = {"positions": [position], "since_ns": since_ns}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise sqlite3.DatabaseError("its snapshot is damaged") from None
        saved["is_running"] = None
        database.execute("UPDATE checkpoint SET json = ?", [json.dumps(saved)])
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
