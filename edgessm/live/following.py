"""Reading a file that grows, is rotated or is truncated, from a position that can be saved."""

import os
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

from edgessm.errors import DataError
from edgessm.live.lines import POLL_S, READ_BYTES, Lines, LineSource, Splitter
from edgessm.live.rotation import Generation, generations, renamed
from edgessm.live.settings import Live, Notice, Notify

MARK_BYTES = 1024


class Position(Splitter):
    inode: int = 0
    offset_bytes: int = 0
    mark: bytes = b""  # the last bytes read: they know a file that was copied or rewritten
    modified_ns: int = 0  # files rotated out by then are done with

    def is_in(self, file: FileIO) -> bool:
        start = self.offset_bytes - len(self.mark)
        return 0 <= start < 2**62 and os.pread(file.fileno(), len(self.mark), start) == self.mark


class FollowedFile(LineSource):
    def __init__(self, path: Path, position: Position | None, live: Live, notify: Notify) -> None:
        self._path, self._live, self._notify = path, live, notify
        self._file: FileIO | None = None
        self.position = position or _top_of(path)

    def read(self) -> Lines | None:
        if lines := self._read_on() or self._move_on():
            return lines
        if self._live.follow:
            time.sleep(POLL_S)
            return self.position.split(b"")
        if self._live.state is None:
            return self._last_line()
        if self.position.unfinished:
            self._notify(Notice("note", f"The last line of {self._path} waits for its newline."))
        return None

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _read_on(self) -> Lines | None:
        if not self._file or not self.position.mark:
            self.close()
            self._file = self._find()
        return self._read_chunk(self._file) if self._file else None

    def _read_chunk(self, file: FileIO) -> Lines | None:
        position = self.position
        chunk = os.pread(file.fileno(), READ_BYTES, position.offset_bytes)
        if not position.is_in(file):  # checked after the read, so that it covers the read
            self.close()
            return self._read_on()
        if not chunk:
            return None
        position.offset_bytes += len(chunk)
        position.mark = (position.mark + chunk)[-MARK_BYTES:]
        position.modified_ns = os.fstat(file.fileno()).st_mtime_ns
        return position.split(chunk)

    def _find(self) -> FileIO | None:
        """The file that holds the position: the same one under any name, or else a copy."""
        position, found = self.position, generations(self._path)
        paths = renamed(self._path, position.inode)
        if position.mark:
            paths += [one.path for one in reversed(found)]
        else:  # nothing was read to know a copy by, so whatever was rotated since comes first
            paths[:0] = [one.path for one in self._rotated_since(found)]
        for path in paths:
            with suppress(FileNotFoundError, IsADirectoryError):
                if position.is_in(file := FileIO(path)):
                    position.inode = os.fstat(file.fileno()).st_ino
                    return file
                file.close()
        return None

    def _move_on(self) -> Lines | None:
        """Start on the next file once it has content: until then, its writer may use the old."""
        if not (following := self._next_file()):
            return None
        if lines := self._read_on() or self._last_line():  # what came since the last look
            following.close()
            return lines
        if not self._file and self.position.offset_bytes:
            gone = f"{self._path} was truncated or replaced after line {self.position.count}."
            self._notify(Notice("note", f"{gone} No copy is beside it; reading on from the top."))
        self.close()
        inode, since_ns = os.fstat(following.fileno()).st_ino, self.position.modified_ns
        self._file, self.position = following, Position(inode=inode, modified_ns=since_ns)
        return self._read_chunk(following)

    def _last_line(self) -> Lines | None:
        return self.position.finish() if self.position.unfinished else None

    def _next_file(self) -> FileIO | None:
        with suppress(FileNotFoundError):
            if self._file and self._path.stat().st_ino == self.position.inode:
                return None
            for generation in self._newer():
                status = os.fstat((file := FileIO(generation.path)).fileno())
                if status.st_ino == generation.inode and status.st_size:
                    return file
                file.close()
                if status.st_ino != generation.inode:  # rotated just now, so look again later
                    break
        return None

    def _newer(self) -> list[Generation]:
        found = generations(self._path)
        inodes = [one.inode for one in found]
        if self._file and self.position.inode in inodes:
            return found[inodes.index(self.position.inode) + 1 :]
        return self._rotated_since(found) + [one for one in found if one.path == self._path]

    def _rotated_since(self, found: list[Generation]) -> list[Generation]:
        since_ns = self.position.modified_ns
        return [one for one in found if one.path != self._path and one.modified_ns > since_ns]


def _top_of(path: Path) -> Position:
    if not path.is_file():
        raise DataError(f"{path} is not a file. Create it, or pipe the events to `-`.")
    rotated_ns = [one.modified_ns for one in generations(path) if one.path != path]
    return Position(inode=path.stat().st_ino, modified_ns=max(rotated_ns, default=0))
