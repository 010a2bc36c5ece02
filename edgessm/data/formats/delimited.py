"""CSV and its relatives.

The standard library does the parsing: unlike Polars, it takes the bare quotes of log messages
and the spaces that people type after a separator, and it says where it stopped.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, zip_longest

import numpy as np
import polars as pl

from edgessm.data.columns import Columns
from edgessm.data.formats.source import Source
from edgessm.data.limits import MAX_LINE_BYTES, check_columns
from edgessm.data.table import REPEATED, Table, roles_by_name
from edgessm.errors import DataError
from edgessm.units import plain

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100
MAX_HEADER_CHARACTERS = 2**18
CELL_BYTES = 16  # in a column of text, even for a cell that a short row leaves out
BATCH_ROWS = 500  # few enough to be freed before the garbage collector takes an interest


def read_delimited(source: Source, options: Columns) -> Table:
    text = source.text(options).encode()  # in memory, a quarter of a StringIO's size
    _check_line_lengths(text, source.name)
    lines = io.TextIOWrapper(io.BytesIO(text), encoding="utf-8")
    head = list(islice(lines, MAX_TITLE_LINES))
    skipped, separator = find_header(head, options)
    if len(head[skipped]) > MAX_HEADER_CHARACTERS:
        raise DataError(f"{source.name}: the header is over {MAX_HEADER_CHARACTERS:,} characters.")
    rows = csv.reader(
        chain(head[skipped:], lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        names = distinct_names(next(rows))
        check_columns(len(names), source.name)
        frame = pl.concat(_batches(rows, names, source, skipped + 2), rechunk=True)
    except csv.Error as error:
        raise DataError(
            f"{source.name}, line {skipped + rows.line_num}: {error}. "
            "Look for a quote that is not closed, on this line or above it."
        ) from None
    filled = frame.select(pl.any_horizontal(pl.all().str.contains(r"\S")).fill_null(False))
    return Table.numbered(frame, source.name, skipped + 2).take(np.flatnonzero(filled.to_series()))


def _check_line_lengths(text: bytes, name: str) -> None:
    start = 0
    while (stop := start + MAX_LINE_BYTES + 1) <= len(text):
        last_break = max(text.rfind(b"\n", start, stop), text.rfind(b"\r", start, stop))
        if last_break < 0:
            line = text.count(b"\n", 0, start) + 1
            raise DataError(
                f"{name}, line {line} is over {MAX_LINE_BYTES >> 20} MiB. "
                "Give each event a line of its own."
            )
        start = last_break + 1


def find_header(lines: list[str], options: Columns) -> tuple[int, str]:
    """The first line, and its separator, that names the most of the columns we look for."""
    wanted = roles_by_name(options).keys() | {"x0", "x1"}

    def score(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = lines[candidate[0]][:MAX_HEADER_CHARACTERS].replace('"', "").split(candidate[1])
        return len(wanted.intersection(map(plain, set(cells)))), len(cells)

    return max(((line, mark) for line in range(len(lines)) for mark in SEPARATORS), key=score)


def distinct_names(header: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    names = []
    for number, cell in enumerate(header, 1):
        name = cell.strip() or f"column {number}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else REPEATED.format(name, seen[name]))
    return names


def _batches(
    rows: Iterator[list[str]], names: list[str], source: Source, first: int
) -> Iterator[pl.DataFrame]:
    yield pl.DataFrame(schema=dict.fromkeys(names, pl.String))
    missing_cells = 0
    while batch := list(islice(rows, BATCH_ROWS)):
        if max(map(len, batch)) > len(names):
            at = next(at for at, row in enumerate(batch) if len(row) > len(names))
            raise DataError(
                f"{source.name}, row {first + at}: {len(batch[at])} fields, but the header has "
                f"{len(names)}. Put double quotes around values that contain the separator."
            )
        first += len(batch)
        missing_cells += len(batch) * len(names) - sum(map(len, batch))
        source.check_unpacked(missing_cells * CELL_BYTES)
        filled = zip_longest(names, zip_longest(*batch), fillvalue=[None] * len(batch))
        yield pl.DataFrame([pl.Series(name, cells, pl.String) for name, cells in filled])
