"""Writing rows as they come, to a place that a resumed run can go back to."""

import io
import json
import os
import re
import sys
from pathlib import Path
from typing import BinaryIO

import numpy as np
import polars as pl

from edgessm.data import Events
from edgessm.data.formats.source import STANDARD_STREAM
from edgessm.data.results import ECHOED_ROLES, ResultLayout
from edgessm.data.writing import write_csv, write_json_lines, writer_for
from edgessm.errors import DataError
from edgessm.live.batch import Batch
from edgessm.runtime import Engine
from edgessm.runtime.engine import Outputs
from edgessm.signature import Record

_INTEGER = r"-?(?:0|[1-9][0-9]*)"
_NUMBER = _INTEGER + r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"


class Written(Record):
    inode: int
    size_bytes: int


def can_grow(path: Path) -> bool:
    return writer_for(path) in (write_csv, write_json_lines)


class Output:
    def __init__(self, path: Path, engine: Engine, written: Written | None, resumes: bool) -> None:
        self._path, self._engine = path, engine
        self._is_file = path != STANDARD_STREAM and (path.is_file() or not path.exists())
        self._stream = (
            sys.stdout.buffer if path == STANDARD_STREAM else self._open(written, resumes)
        )
        self._has_written = False
        self.columns: list[str] = []
        self.unknown_events = 0

    def write(self, batch: Batch, outputs: Outputs, came_as_json: bool) -> None:
        """Standard output answers in the format of the input."""
        as_json = writer_for(self._path) is write_json_lines if self._path.suffix else came_as_json
        rows = self._rows(batch, outputs, as_json)
        if as_json:
            self._stream.write(_json_lines(rows, batch.table.roles))
        else:
            write_csv([rows], self._stream, header=self._needs_header(rows))
        self._stream.flush()
        self._has_written = True

    def sync(self) -> Written | None:
        """Put the rows on disk, and say where they end."""
        if not self._is_file:
            return None
        os.fsync(self._stream.fileno())
        status = os.fstat(self._stream.fileno())
        return Written(inode=status.st_ino, size_bytes=status.st_size)

    def close(self) -> None:
        if self._path != STANDARD_STREAM:
            self._stream.close()

    def _open(self, written: Written | None, resumes: bool) -> BinaryIO:
        """Rows past the snapshot are dropped, since their events are about to come again."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        stream = self._path.open("ab")
        status = os.fstat(stream.fileno())
        if self._is_file and not resumes:
            stream.truncate(0)
        elif written and written.inode == status.st_ino and written.size_bytes < status.st_size:
            stream.truncate(written.size_bytes)
        return stream

    def _rows(self, batch: Batch, outputs: Outputs, typed: bool) -> pl.DataFrame:
        table, engine = batch.table, self._engine
        events = Events(batch.inputs, np.array([0, len(batch)]), table.source, table=table)
        layout = ResultLayout(events, engine.signature, engine.outputs, typed)
        # A column's type would depend on which lines came together, so values stay as written.
        own = [table.frame[name] for role in ECHOED_ROLES for name in table.roles.get(role, ())]
        rows = layout.rows(0, len(batch), outputs).with_columns(own)
        rows.insert_column(0, pl.Series(layout.claim("line"), table.rows))
        self.columns = rows.columns
        self.unknown_events += layout.unknown_count
        return rows

    def _needs_header(self, rows: pl.DataFrame) -> bool:
        if not self._is_file:
            return not self._has_written
        if not os.fstat(self._stream.fileno()).st_size:
            return True
        if not self._has_written:
            write_csv([rows.clear()], header := io.BytesIO())
            with self._path.open("rb") as file:
                if file.read(header.tell()) != header.getvalue():
                    raise DataError(f"{self._path} has other columns. Pass -o another file.")
        return False


def _json_lines(rows: pl.DataFrame, roles: dict[str, list[str]]) -> bytes:
    """Each of the user's values that JSON can spell as a number loses its quotes."""
    lines = rows.select(pl.struct(pl.all()).struct.json_encode()).to_series()
    for role in ECHOED_ROLES:
        for name in roles.get(role, ()):
            label = re.escape(json.dumps(name, ensure_ascii=False))
            number = _NUMBER if role in ("time", "gap") else _INTEGER
            lines = lines.str.replace(f'(,{label}:)"({number})"', "${1}${2}")
    return f"{lines.str.join(chr(10)).item()}\n".encode()
