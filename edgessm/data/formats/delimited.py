"""CSV and its relatives."""

import csv

import numpy as np
import polars as pl

from edgessm.data.columns import ROLES, Columns
from edgessm.data.formats.source import Source
from edgessm.data.table import Table, plain

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100


def read_delimited(source: Source, options: Columns) -> Table:
    *head, rest = source.text(options.encoding).split("\n", MAX_TITLE_LINES)
    lines = [*head, rest.partition("\n")[0]]
    line, separator = _find_header(lines, options)
    body = "\n".join([*head, rest][line:]).encode()
    frame = pl.read_csv(body, separator=separator, infer_schema=False, raise_if_empty=False)
    table = Table.numbered(frame, source.name, first=line + 2)
    filled = frame.select(pl.any_horizontal(pl.all().str.strip_chars() != "").fill_null(False))
    return table.take(np.flatnonzero(filled.to_series()))


def _find_header(lines: list[str], options: Columns) -> tuple[int, str]:
    """The first line, and its separator, that names the most of the columns we look for."""
    wanted = {plain(name) for role in ROLES for name in (role, *options.given(role))} | {"x0", "x1"}

    def score(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1]), [])
        return len(wanted.intersection(map(plain, cells))), len(cells)

    return max(((line, mark) for line in range(len(lines)) for mark in SEPARATORS), key=score)
