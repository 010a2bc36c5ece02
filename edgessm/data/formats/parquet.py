"""Parquet, which can describe a billion values in a few bytes, and so is measured first.

Polars allocates what the page headers claim, and has no call that shows them. They are read here,
as Thrift structs in the compact protocol.
"""

import io
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from edgessm.data.formats.source import MAX_EVENT_FILE_BYTES, SourceFile, max_unpacked_bytes
from edgessm.data.table import Columns, Table, roles_by_name
from edgessm.units import plain

# The numbers of fields in parquet.thrift, and the compact protocol's types.
ROW_GROUPS, COLUMNS, COLUMN_METADATA = 4, 1, 3
CHUNK_BYTES, FIRST_DATA_PAGE, DICTIONARY_PAGE = 7, 9, 11
UNPACKED_BYTES, PACKED_BYTES, PAGE_KINDS, VALUES = 2, 3, (5, 7, 8), 1
ENCODING, DELTA_BYTE_ARRAY = {5: 2, 8: 4}, 7  # its field, in each version of a data page
TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, _, STRUCT = range(1, 13)

Struct = dict[int, Any]

SHORT_NAME_BYTES = 32  # these count as one cell
CAP_HEADROOM = 4  # buffers grow by doubling, and Polars needs memory of its own
CAPPED_READ = """
import io, resource, sys
import polars as pl
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
_, hard = resource.getrlimit(resource.RLIMIT_DATA)
cap = int(sys.argv[1]) + 2**27
resource.setrlimit(resource.RLIMIT_DATA, (cap if hard < 0 else min(cap, hard), hard))
print(pl.read_parquet(io.BytesIO(sys.stdin.buffer.read())).estimated_size())
"""


class Page(NamedTuple):
    size_bytes: int
    values: int
    shares_prefixes: bool  # then each value may be as long as the whole page


def read_parquet(source: SourceFile, options: Columns) -> Table:
    scan = pl.scan_parquet(io.BytesIO(source.content))
    rows = scan.select(pl.len()).collect().item()
    source.check_unpacked(rows * sum(map(_cells, scan.collect_schema().dtypes())))
    found = list(_pages(source.content))
    source.check_unpacked(sum(page.values for page in found))
    source.check_unpacked(sum(page.size_bytes for page in found))
    possible_bytes = sum(page.values * page.size_bytes for page in found if page.shares_prefixes)
    if possible_bytes > max_unpacked_bytes(len(source.content)):
        source.check_unpacked(_decoded_bytes(source.content, possible_bytes))
    frame = scan.collect()
    roles = roles_by_name(options)
    source.check_unpacked(sum(_spelled_bytes(one) for one in frame if plain(one.name) in roles))
    return Table.numbered(frame, source.name)


def _decoded_bytes(content: bytes, possible_bytes: int) -> int:
    """Only decoding shows the length of text that shares prefixes.

    Polars aborts when it runs out of memory, so it tries in a process of its own, under a cap.
    """
    allowed_bytes = min(max_unpacked_bytes(len(content)), MAX_EVENT_FILE_BYTES)
    child = subprocess.run(
        [sys.executable, "-c", CAPPED_READ, str(CAP_HEADROOM * allowed_bytes)],
        input=content,
        capture_output=True,
        cwd=Path(pl.__file__).parents[1],  # which `-c` imports from, in place of the user's folder
        env=os.environ | {"POLARS_MAX_THREADS": "1"},
    )
    if child.returncode == 1:  # an exception, which the real reading will report
        return 0
    return possible_bytes if child.returncode else int(child.stdout)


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


def _pages(content: bytes) -> Iterator[Page]:
    thrift = _Thrift(content)
    thrift.seek(len(content) - 8 - int.from_bytes(content[-8:-4], "little"))
    groups = thrift.struct().get(ROW_GROUPS, ())
    chunks = [column[COLUMN_METADATA] for group in groups for column in group[COLUMNS]]
    if sum(abs(chunk[CHUNK_BYTES]) for chunk in chunks) > len(content):
        raise ValueError("its columns overlap")
    for chunk in chunks:
        end = thrift.seek(chunk.get(DICTIONARY_PAGE) or chunk[FIRST_DATA_PAGE]) + chunk[CHUNK_BYTES]
        while thrift.tell() < end:
            header = thrift.struct()
            thrift.seek(abs(header[PACKED_BYTES]), io.SEEK_CUR)
            values = sum(abs(header[kind][VALUES]) for kind in PAGE_KINDS if kind in header)
            encodings = [header[kind].get(at) for kind, at in ENCODING.items() if kind in header]
            yield Page(abs(header[UNPACKED_BYTES]), values, DELTA_BYTE_ARRAY in encodings)


class _Thrift(io.BytesIO):
    def struct(self) -> Struct:
        fields, number = {}, 0
        while header := self._byte():
            step, kind = divmod(header, 16)
            number = number + step if step else self._value(I16)
            fields[number] = kind == TRUE if kind in (TRUE, FALSE) else self._value(kind)
        return fields

    def _value(self, kind: int) -> Any:
        if kind in (I16, I32, I64):
            zigzag = self._varint()
            return zigzag >> 1 ^ -(zigzag & 1)
        if kind in (TRUE, FALSE, BYTE):
            return self._byte()
        if kind in (DOUBLE, BINARY):
            return self.read(8 if kind == DOUBLE else self._varint())
        if kind in (LIST, SET):
            count, inner = divmod(self._byte(), 16)
            return [self._value(inner) for _ in range(count if count < 15 else self._varint())]
        if kind == STRUCT:
            return self.struct()
        raise ValueError("its metadata is damaged")

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                break
        return value

    def _byte(self) -> int:
        if not (byte := self.read(1)):
            raise ValueError("its metadata is cut short")
        return byte[0]
