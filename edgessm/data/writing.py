"""Writing tables, a part at a time, and whole or not at all."""

import gzip
import io
import sys
import tempfile
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import BinaryIO

import polars as pl

from edgessm.data.events import Events
from edgessm.data.formats.source import STANDARD_STREAM
from edgessm.errors import DataError
from edgessm.files import replacing, write_all

Writer = Callable[[Iterable[pl.DataFrame], BinaryIO], None]

FORMULA = r"^\s*[=+\-@＝＋－＠]|^[\t\r]"  # a spreadsheet would evaluate a cell that starts so
SIGNED_NUMBER = r"^\s*[+-][\d.,]*\d[\d.,]*([eE][+-]?\d+)?\s*$"


def write_events(events: Events, path: str | PathLike[str]) -> None:
    """Write events under the default names of their columns."""
    labels = {"type": events.type_labels, "token": events.type_labels, "label": events.class_labels}
    columns = [pl.Series("sequence", events.sequence_ids())]
    for role, values in events.columns.items():
        if values.ndim > 1:
            columns += [pl.Series(f"{role}{at}", column) for at, column in enumerate(values.T)]
        else:
            names = labels.get(role)
            columns.append(pl.Series(role, names)[values] if names else pl.Series(role, values))
    write_table([pl.DataFrame(columns)], Path(path))


def write_table(parts: Iterable[pl.DataFrame], path: Path) -> None:
    """Write in the format of the path's suffix. `-` is CSV on standard output."""
    write = writer_for(path)
    if path == STANDARD_STREAM:
        for at, part in enumerate(parts):
            write_csv([part], rows := io.BytesIO(), header=at == 0)
            write_all(sys.stdout.buffer, rows.getbuffer())
        return
    with replacing(path) as draft, draft.open("wb") as stream:
        write(parts, stream)


def writer_for(path: Path) -> Writer:
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name a file, such as {path / 'outputs.csv'}.")
    for suffix, write in WRITERS.items():
        if path.name.lower().endswith(suffix):
            return write
    if path.suffix:
        raise DataError(f"{path}: end the name with one of {', '.join(WRITERS)}.")
    return write_csv


def is_csv(path: Path) -> bool:
    return writer_for(path) in (write_csv, write_gzipped_csv)


def write_csv(
    parts: Iterable[pl.DataFrame], stream: BinaryIO | gzip.GzipFile, header: bool = True
) -> None:
    for at, part in enumerate(parts):
        part = pl.DataFrame([_as_text(column) for column in part])
        if header and at == 0:
            names = _as_text(pl.Series(part.columns)).to_frame().transpose()
            stream.write(names.write_csv(include_header=False).encode())
        rows = io.BytesIO()  # the stream's own errors, such as a closed pipe, keep their type
        part.write_csv(rows, include_header=False)
        stream.write(rows.getbuffer())


def _as_text(column: pl.Series) -> pl.Series:
    """A leading apostrophe is how spreadsheets mark a cell as text."""
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    cells = column.cast(pl.String)
    risky = cells.str.contains(FORMULA)
    if not risky.any():
        return cells
    return cells.zip_with(~risky | cells.str.contains(SIGNED_NUMBER), "'" + cells)


def write_gzipped_csv(parts: Iterable[pl.DataFrame], stream: BinaryIO) -> None:
    # The lowest level is several times faster than the default, and digits barely pack tighter.
    with gzip.GzipFile(filename="", mode="wb", fileobj=stream, compresslevel=1, mtime=0) as packed:
        write_csv(parts, packed)


def write_json_lines(parts: Iterable[pl.DataFrame], stream: BinaryIO) -> None:
    for part in parts:
        stream.write(part.write_ndjson().encode())


def write_parquet(parts: Iterable[pl.DataFrame], stream: BinaryIO) -> None:
    """Polars cannot append to a Parquet file, so the parts wait on disk."""
    with tempfile.TemporaryDirectory() as folder:
        files, group_rows = [], 1
        for at, part in enumerate(parts):
            files.append(Path(folder, f"{at}.arrow"))
            part.write_ipc(files[-1])
            group_rows = max(group_rows, part.height)
        pl.scan_ipc(files).sink_parquet(stream, row_group_size=group_rows)


WRITERS: dict[str, Writer] = {
    ".csv": write_csv,
    ".csv.gz": write_gzipped_csv,
    ".jsonl": write_json_lines,
    ".parquet": write_parquet,
}
