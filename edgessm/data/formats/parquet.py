"""Parquet, which can describe a billion values in a few bytes, and so is measured first."""

import io

import polars as pl

from edgessm.data.columns import Columns
from edgessm.data.formats.parquet_size import pages
from edgessm.data.formats.source import Source
from edgessm.data.table import Table, roles_by_name
from edgessm.units import plain

SHORT_NAME_BYTES = 32  # these count as one cell


def read_parquet(source: Source, options: Columns) -> Table:
    scan = pl.scan_parquet(io.BytesIO(source.content))
    rows = scan.select(pl.len()).collect().item()
    source.check_unpacked(rows * sum(map(_cells, scan.collect_schema().dtypes())))
    found = list(pages(source.content))
    source.check_unpacked(sum(page.values for page in found))
    source.check_unpacked(sum(page.size_bytes for page in found))
    frame = scan.collect()
    roles = roles_by_name(options)
    source.check_unpacked(sum(_spelled_bytes(one) for one in frame if plain(one.name) in roles))
    return Table.numbered(frame, source.name)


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
