"""Parquet, which can describe a billion values in a few bytes, and so is measured first."""

import io
import os
import subprocess
import sys
from pathlib import Path

import polars as pl

from edgessm.data.columns import Columns
from edgessm.data.formats.parquet_size import pages
from edgessm.data.formats.source import Source
from edgessm.data.limits import MAX_EVENT_FILE_BYTES, most_unpacked_bytes
from edgessm.data.table import Table, roles_by_name
from edgessm.units import plain

SHORT_NAME_BYTES = 32  # these count as one cell
TRIAL_HEADROOM = 4  # buffers grow by doubling, and Polars needs memory of its own
TRIAL = """
import io, resource, sys
import polars as pl
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
_, hard = resource.getrlimit(resource.RLIMIT_DATA)
cap = int(sys.argv[1]) + 2**27
resource.setrlimit(resource.RLIMIT_DATA, (cap if hard < 0 else min(cap, hard), hard))
print(pl.read_parquet(io.BytesIO(sys.stdin.buffer.read())).estimated_size())
"""


def read_parquet(source: Source, options: Columns) -> Table:
    scan = pl.scan_parquet(io.BytesIO(source.content))
    rows = scan.select(pl.len()).collect().item()
    source.check_unpacked(rows * sum(map(_cells, scan.collect_schema().dtypes())))
    found = list(pages(source.content))
    source.check_unpacked(sum(page.values for page in found))
    source.check_unpacked(sum(page.size_bytes for page in found))
    possible_bytes = sum(page.values * page.size_bytes for page in found if page.shares_prefixes)
    if possible_bytes > most_unpacked_bytes(len(source.content)):
        source.check_unpacked(_bytes_on_trial(source.content, possible_bytes))
    frame = scan.collect()
    roles = roles_by_name(options)
    source.check_unpacked(sum(_spelled_bytes(one) for one in frame if plain(one.name) in roles))
    return Table.numbered(frame, source.name)


def _bytes_on_trial(content: bytes, possible_bytes: int) -> int:
    """Only decoding shows the length of text that shares prefixes.

    Polars aborts when it runs out of memory, so it tries in a process of its own, under a cap.
    """
    allowed_bytes = min(most_unpacked_bytes(len(content)), MAX_EVENT_FILE_BYTES)
    trial = subprocess.run(
        [sys.executable, "-c", TRIAL, str(TRIAL_HEADROOM * allowed_bytes)],
        input=content,
        capture_output=True,
        cwd=Path(pl.__file__).parents[1],  # which `-c` imports from, in place of the user's folder
        env=os.environ | {"POLARS_MAX_THREADS": "1"},
    )
    if trial.returncode == 1:  # an exception, which the real reading will report
        return 0
    return possible_bytes if trial.returncode else int(trial.stdout)


def _spelled_bytes(column: pl.Series) -> int:
    """The rows share one copy of a repeated name, but only until it is trimmed or written."""
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return 0
    lengths = (column.str if column.dtype == pl.String else column.cat).len_bytes()
    return int(lengths.filter(lengths > SHORT_NAME_BYTES).cast(pl.Int64).sum())


def _cells(dtype: pl.DataType | pl.datatypes.DataTypeClass) -> int:
    """In one row. An array takes its full width even where it is missing."""
    if isinstance(dtype, pl.Struct):
        return sum(_cells(field.dtype) for field in dtype.fields)
    return dtype.size * _cells(dtype.inner) if isinstance(dtype, pl.Array) else 1
