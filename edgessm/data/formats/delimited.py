"""CSV and its relatives."""

import csv
import io
from itertools import islice

import numpy as np
import polars as pl

from edgessm.data.columns import ROLES, Columns
from edgessm.data.formats.source import Source, check_size
from edgessm.data.table import Table, plain
from edgessm.errors import DataError

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100
MAX_HEADER_CHARACTERS = 2**18


def read_delimited(source: Source, options: Columns) -> Table:
    lines = io.StringIO(source.text(options.encoding), newline=None)
    head = list(islice(iter(lambda: lines.readline(MAX_HEADER_CHARACTERS), ""), MAX_TITLE_LINES))
    skipped, separator = _find_header(head, options)
    header = head[skipped]
    if len(header) == MAX_HEADER_CHARACTERS:
        raise DataError(f"{source.name}: a header may have {MAX_HEADER_CHARACTERS:,} characters.")
    body = "".join([*head[skipped:], lines.read()])
    check_size(body.count("\n") * header.count(separator), source.name, len(body))
    try:
        frame = pl.read_csv(body.encode(), separator=separator, infer_schema=False)
    except pl.exceptions.ComputeError:
        _refuse_malformed_row(body, separator, source.name, skipped)
        raise
    filled = frame.select(pl.any_horizontal(pl.all().str.strip_chars() != "").fill_null(False))
    return Table.numbered(frame, source.name, skipped + 2).take(np.flatnonzero(filled.to_series()))


def _find_header(lines: list[str], options: Columns) -> tuple[int, str]:
    """The first line, and its separator, that names the most of the columns we look for."""
    wanted = {plain(name) for role in ROLES for name in (role, *options.given(role))} | {"x0", "x1"}

    def score(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = lines[candidate[0]].replace('"', "").split(candidate[1])
        return len(wanted.intersection(map(plain, cells))), len(cells)

    return max(((line, mark) for line in range(len(lines)) for mark in SEPARATORS), key=score)


def _refuse_malformed_row(body: str, separator: str, name: str, skipped: int) -> None:
    """Polars does not say which row it stopped at."""
    rows = csv.reader(io.StringIO(body), delimiter=separator, strict=True)
    width = len(next(rows))
    for number, row in enumerate(rows, skipped + 2):
        if len(row) > width:
            raise DataError(
                f"{name}, row {number}: {len(row)} fields, but the header has {width}. "
                f"Put values that contain {separator!r} in double quotes."
            )
