"""How much a Parquet file unpacks to, by the headers of its pages.

Polars allocates what they claim, and has no call that shows them. They are Thrift structs in the
compact protocol; the numbers of their fields are those of parquet.thrift.
"""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

ROW_GROUPS, COLUMNS, COLUMN_METADATA = 4, 1, 3
CHUNK_BYTES, FIRST_DATA_PAGE, DICTIONARY_PAGE = 7, 9, 11
UNPACKED_BYTES, PACKED_BYTES, PAGE_KINDS, VALUES = 2, 3, (5, 7, 8), 1
ENCODING, DELTA_BYTE_ARRAY = {5: 2, 8: 4}, 7  # its field, in each version of a data page
TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, _, STRUCT = range(1, 13)

Struct = dict[int, Any]


class Page(NamedTuple):
    size_bytes: int
    values: int
    shares_prefixes: bool  # then each value may be as long as the whole page


def pages(content: bytes) -> Iterator[Page]:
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
