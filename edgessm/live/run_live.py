"""Starting a live run: its input, its output, and what it resumes from."""

import re
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass
from io import BufferedReader
from os import PathLike
from pathlib import Path
from threading import Event
from typing import Any, cast

from edgessm.data import Columns
from edgessm.data.formats.audio import has_audio_name, is_audio
from edgessm.data.formats.source import STANDARD_STREAM, source_name
from edgessm.errors import DataError
from edgessm.live.evidence.recording import recording
from edgessm.live.following import FollowedFile
from edgessm.live.lines import LineSource, Pipe
from edgessm.live.output import RowWriter, can_grow
from edgessm.live.run import check_database, check_output
from edgessm.live.runner import LiveLoop
from edgessm.live.settings import LiveSettings, Notice, Notify, print_notice
from edgessm.live.state import Snapshot, open_state
from edgessm.runtime import open_engine

LINES_ONLY = "The options for live streams need one event to a line."

_NOT_LINES = re.compile(
    rb"""
    PAR1 | \x93NUMPY | PK\x03\x04  # Parquet, NumPy
    | \xff\xfe | \xfe\xff | [^\x00]\x00 | \x00{1,3}[^\x00]\x00  # UTF-16 and UTF-32
    | [^\n]*\r[^\r\n]  # carriage returns alone
    | (\xef\xbb\xbf)? \s* (\[\s*[\[{] | \{\s*\n)  # one JSON document
    | \{.*"(time_since_\w+|train|dev|test)":\s*\[  # EasyTPP's sequences
    """,
    re.VERBOSE,
)
_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class LiveResult:
    events: int
    refused_lines: int
    overdue: int
    unknown_events: int
    columns: list[str]
    last_recorded: int | None = None  # the number of the last event in the evidence store


def run_live(
    bundle: str | PathLike[str],
    events: str | PathLike[str] = "-",
    output: str | PathLike[str] = "-",
    *,
    backend: str = "native",
    threads: int = 1,
    columns: Columns | None = None,
    notify: Notify = print_notice,
    stop: Event | None = None,
    **settings: Any,
) -> LiveResult:
    """Answer each line of `events` in its key's session, until they end or `stop` is set.

    `settings` are the fields of `LiveSettings`.
    """
    live, events, output = LiveSettings(**settings), Path(events), Path(output)
    state = Path(live.state) if live.state else None
    if (events != STANDARD_STREAM and is_audio(events)) or (columns and columns.frame):
        raise DataError(f"{LINES_ONLY} For audio or --frame, drop them.")
    _check_paths(Path(bundle), events, output, live)
    engine = open_engine(bundle, backend, threads)
    if stale := engine.manifest.staleness:
        notify(Notice("note", stale))
    with ExitStack() as stack:
        recorder = stack.enter_context(recording(engine, live, columns, notify))
        store = stack.enter_context(open_state(state))
        loop = LiveLoop(engine, store, source_name(events), columns or Columns(), live, notify)
        source: LineSource
        if events == STANDARD_STREAM:
            source = Pipe(_standard_input())
        else:
            progress = loop.resumed.progress if loop.resumed else None
            if not progress:
                _check_has_lines(events)
            own = [Path(path) for path in (output, state, live.evidence) if path]
            source = FollowedFile(events, progress, live, notify, own)
            stack.callback(source.close)
        rows = stack.enter_context(closing(RowWriter(output, engine)))
        if news := _prepare_output(rows, loop.resumed, isinstance(source, Pipe), live):
            notify(Notice("note", news))
        loop.run(source, rows, recorder, stop or Event())
        if isinstance(source, Pipe) and source.splitter.unfinished:
            line = source.splitter.count + 1
            notify(Notice("note", f"The run stopped within line {line}, which has no row.", line))
    taken, refused, overdue = (loop.counts[name] for name in ("events", "refused", "overdue"))
    last = recorder.store.last if recorder else None
    return LiveResult(taken, refused, overdue, rows.unknown_events, rows.columns, last)


def is_piped_by_line(events: Path, output: Path) -> bool:
    """Whether standard input, by its first bytes, and the output can both go a line at a time."""
    if events != STANDARD_STREAM or has_audio_name(output) or not can_grow(output):
        return False
    head = _standard_input().peek()
    return bool(head) and not (_NOT_LINES.match(head) or head.startswith(_GZIP))


def _check_has_lines(log: Path) -> None:
    if not log.is_file():
        return
    with log.open("rb") as file:
        head = file.peek()
    if _NOT_LINES.match(head) and not head.startswith(_GZIP):  # a log may have been compressed
        raise DataError(
            f"{LINES_ONLY} Drop them, or save {log} as CSV or JSON lines, in UTF-8 with newlines."
        )


def _prepare_output(
    rows: RowWriter, resumed: Snapshot | None, is_piped: bool, live: LiveSettings
) -> str | None:
    """Take back only rows that are about to come again. Gives what the user should know."""
    if resumed is None:
        if not (is_piped or live.follow or live.state):
            rows.empty()
        earlier = rows.set_aside()
        return f"This run starts afresh. The earlier rows are in {earlier}." if earlier else None
    is_exact = resumed.is_running is False or (not is_piped and rows.cut_back(resumed.written))
    rows.drop_unfinished_row()
    if is_exact or resumed.is_running is None:
        return None
    effect = "sessions lack any events" if is_piped else "rows may repeat any that came"
    return f"The last run was cut short, so the {effect} after its first {resumed.events:,}."


def _standard_input() -> BufferedReader:
    return cast(BufferedReader, sys.stdin.buffer)


def _check_paths(bundle: Path, events: Path, output: Path, live: LiveSettings) -> None:
    check_output(output, events, bundle)
    if not can_grow(output):
        raise DataError(f"{output} cannot grow by the row. End its name with .csv or .jsonl.")
    check_database("--state", live.state, bundle, [events, output])
    check_database("--evidence", live.evidence, bundle, [events, output])
    if live.state and live.evidence and Path(live.state).resolve() == Path(live.evidence).resolve():
        raise DataError(f"--evidence {live.evidence} is the state file. Give it a name of its own.")
