"""Cutting bytes into numbered lines as they arrive, in bounded memory."""

import codecs
import select
from abc import ABC, abstractmethod
from io import BufferedReader
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

MAX_LINE_BYTES = 2**20
READ_BYTES = 2**18  # what is taken in bulk, if so much is waiting
POLL_S = 0.02


class Lines(NamedTuple):
    first: int  # the number of the first
    texts: list[bytes]
    file: int = 0  # which of a rotating log's files they are in


class Splitter(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    file: int = 0  # as in `Lines`
    count: int = 0
    unfinished: bytes = b""
    skips: bool = False  # the rest of a line that is too long

    def split(self, chunk: bytes) -> Lines:
        """A line that is too long comes as soon as that is known, so that it can be refused."""
        if self.skips:
            _, newline, chunk = chunk.partition(b"\n")
            self.skips = not newline
        *texts, rest = (self.unfinished + chunk).split(b"\n")
        if len(rest) > MAX_LINE_BYTES + len(codecs.BOM_UTF8):
            texts, rest, self.skips = [*texts, rest], b"", True
        if texts and not self.count:
            texts[0] = texts[0].removeprefix(codecs.BOM_UTF8)
        lines = Lines(self.count + 1, texts, self.file)
        self.count, self.unfinished = self.count + len(texts), rest
        return lines

    def finish(self) -> Lines:
        """The last line, if no newline ended it."""
        return self.split(b"\n" if self.unfinished else b"")


class LineSource(ABC):
    @abstractmethod
    def read(self) -> list[Lines] | None:
        """The whole lines that wait in each file, or none after a short wait. None at the end."""

    def confirm(self, lines: Lines) -> None:  # noqa: B027
        """Learn that these lines held an event."""


class Pipe(LineSource):
    def __init__(self, stream: BufferedReader) -> None:
        self._stream, self.splitter = stream, Splitter()
        self._has_read = self._has_ended = False

    def read(self) -> list[Lines] | None:
        if self._has_ended:
            return None
        # The first bytes may be in the stream's buffer, where select cannot see them.
        if self._has_read and not select.select([self._stream], [], [], POLL_S)[0]:
            return []
        chunk = self._stream.read1(READ_BYTES)
        self._has_read, self._has_ended = True, not chunk
        return [self.splitter.split(chunk) if chunk else self.splitter.finish()]
