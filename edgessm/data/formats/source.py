"""The bytes and the text of a file, within the limits."""

import codecs
import gzip
import io
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from edgessm.data.columns import Columns
from edgessm.data.limits import check_size
from edgessm.errors import DataError

STANDARD_STREAM = Path("-")
SUGGESTED_ENCODINGS = ("utf-8", "cp1252", "cp949", "cp932", "gbk", "latin-1")


class Source(NamedTuple):
    """A file's content, with any gzip layer removed."""

    name: str
    suffix: str  # in lower case, without ".gz"
    content: bytes
    split: str  # the one to take, should the file hold several

    def check_unpacked(self, size_bytes: int) -> None:
        check_size(size_bytes, self.name, len(self.content))

    def text(self, options: Columns) -> str:
        """Unicode in any of its encodings, with or without a byte-order mark, unless told."""
        try:
            return self._decoded(options.encoding)
        except DataError:
            if options.encoding or not options.remembered.encoding:
                raise
        return self._decoded(options.remembered.encoding)

    def _decoded(self, encoding: str | None) -> str:
        try:
            text = self.content.decode(encoding or json.detect_encoding(self.content))
        except LookupError:
            raise DataError(f"--encoding {encoding}: there is no such text encoding.") from None
        except UnicodeDecodeError as error:
            line = self.content.count(b"\n", 0, error.start) + 1
            raise DataError(
                f"{self.name}, line {line}: this is not {encoding or error.encoding} text. "
                + self._encoding_hint()
            ) from None
        return text.removeprefix("\ufeff")

    def _encoding_hint(self) -> str:
        """Offers only encodings in which every byte of the file has a meaning."""
        possible = []
        for encoding in SUGGESTED_ENCODINGS:
            with suppress(UnicodeDecodeError):
                self.content.decode(encoding)
                possible.append(f"--encoding {encoding}")
        return f"Name the file's encoding, such as {' or '.join(possible[:2])}."


def read_source(path: Path, split: str) -> Source:
    name = source_name(path)
    if path == STANDARD_STREAM:
        content = _read(sys.stdin.buffer, name)
    else:
        check_size(path.stat().st_size, name)
        with path.open("rb") as stream:
            content = _read(stream, name)
    if content.startswith(b"\x1f\x8b"):
        with io.BytesIO(content) as packed, gzip.open(packed) as unpacking:
            content = _read(unpacking, name, packed)
    if not content.removeprefix(codecs.BOM_UTF8).strip():
        raise DataError(f"{name} is empty.")
    return Source(name, Path(path.name.lower().removesuffix(".gz")).suffix, content, split)


def source_name(path: Path) -> str:
    return "standard input" if path == STANDARD_STREAM else str(path)


def _read(stream: IO[bytes] | gzip.GzipFile, name: str, packed: IO[bytes] | None = None) -> bytes:
    """Expansion is judged by the bytes unpacked so far, so that a large bomb is refused early."""
    content = io.BytesIO()
    while piece := stream.read(2**24):
        content.write(piece)
        check_size(content.tell(), name, packed.tell() if packed else None)
    return content.getvalue()
