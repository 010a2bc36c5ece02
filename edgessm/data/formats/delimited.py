"""CSV and its relatives.

The standard library does the parsing: unlike Polars, it takes the bare quotes of log messages
and the spaces that people type after a separator, and it says where it stopped.
"""

import csv
import io
from collections.abc import Iterator
from itertools import chain, islice, zip_longest

import numpy as np
import polars as pl

from edgessm.data.columns import Columns
from edgessm.data.formats.header import (
    BY_POSITION,
    MAX_HEADER_CHARACTERS,
    MAX_TITLE_LINES,
    SPACES,
    Layout,
    distinct_names,
    find_layout,
    uncommented,
)
from edgessm.data.formats.source import Source
from edgessm.data.limits import MAX_LINE_BYTES, check_columns
from edgessm.data.table import Table
from edgessm.errors import DataError

CELL_BYTES = 16  # in a column of text, even for a cell that a short row leaves out
BATCH_ROWS = 500  # few enough to be freed before the garbage collector takes an interest


def read_delimited(source: Source, options: Columns) -> Table:
    text = source.text(options).encode()  # in memory, a quarter of a StringIO's size
    _check_line_lengths(text, source.name)
    lines = io.TextIOWrapper(io.BytesIO(text), encoding="utf-8")
    head = list(islice(lines, MAX_TITLE_LINES))
    skipped, separator, has_header = layout = find_layout(head, options, source.name)
    if has_header and len(head[skipped]) > MAX_HEADER_CHARACTERS:
        raise DataError(f"{source.name}: the header is over {MAX_HEADER_CHARACTERS:,} characters.")
    table_lines = chain([uncommented(head[skipped])], head[skipped + 1 :], lines)
    if separator == SPACES:
        table_lines = chain(line.replace("\t", " ").strip(" \n") + "\n" for line in table_lines)
    rows = csv.reader(table_lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        names = distinct_names(next(rows)) if has_header else [BY_POSITION.format(1)]
        check_columns(len(names), source.name)
        frame = pl.concat(_batches(rows, names, layout, source), how="diagonal", rechunk=True)
    except csv.Error as error:
        raise DataError(
            f"{source.name}, line {skipped + rows.line_num}: {error}. "
            "Look for a quote that is not closed, on this line or above it."
        ) from None
    filled = frame.select(pl.any_horizontal(pl.all().str.contains(r"\S")).fill_null(False))
    table = Table.numbered(frame, source.name, layout.first_row)
    return table.take(np.flatnonzero(filled.to_series()))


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


def fitted(cells: list[str], width: int, separator: str) -> list[str]:
    """A row without the empty cells that a separator at its end adds, or why it does not fit."""
    if separator == SPACES and len(cells) not in (0, width):
        raise DataError(
            f"{len(cells)} fields between spaces, but the header has {width}. Put double quotes "
            'around values that contain spaces, such as dates, and write an empty one as "".'
        )
    if "".join(cells[width:]).strip():
        raise DataError(
            f"{len(cells)} fields, but the header has {width}. Name every column in the header, "
            "and put double quotes around values that contain the separator."
        )
    return cells[:width]


def _batches(
    rows: Iterator[list[str]], names: list[str], layout: Layout, source: Source
) -> Iterator[pl.DataFrame]:
    """Without a header, there are as many columns as the longest row has cells."""
    yield pl.DataFrame(schema=dict.fromkeys(names, pl.String))
    count = cells = 0
    while batch := list(islice(rows, BATCH_ROWS)):
        widths = set(map(len, batch))
        if not layout.has_header:
            check_columns(max(widths), source.name)
            names = distinct_names([""] * max(len(names), *widths))
        elif max(widths) > len(names) or layout.separator == SPACES:
            for at, row in enumerate(batch):
                try:
                    batch[at] = fitted(row, len(names), layout.separator)
                except DataError as error:
                    number = layout.first_row + count + at
                    raise DataError(f"{source.name}, row {number}: {error}") from None
        count, cells = count + len(batch), cells + sum(map(len, batch))
        source.check_unpacked((count * len(names) - cells) * CELL_BYTES)
        filled = zip_longest(names, zip_longest(*batch), fillvalue=[None] * len(batch))
        yield pl.DataFrame([pl.Series(name, column, pl.String) for name, column in filled])
