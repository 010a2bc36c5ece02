"""Writing files whole or not at all, and one run at a time."""

import fcntl
import os
import select
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from edgessm.errors import DataError


def sibling(path: Path) -> Path:
    """An unused hidden name beside `path`, so that renaming it to `path` is atomic."""
    return path.with_name(f".{uuid.uuid4().hex[:12]}.{path.name}")


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Whether an existing file is one of these, under whatever name."""
    return any(file.exists() and path.samefile(file) for file in files)


def write_all(stream: BinaryIO, content: bytes | memoryview) -> None:
    """Write and flush. An unbuffered pipe may take only a part, as when a signal comes."""
    stream.flush()
    raw, left = getattr(stream, "raw", stream), memoryview(content)
    while left:
        if (taken := raw.write(left)) is None:  # it is full, and was opened not to block
            select.select([], [raw], [])
        left = left[taken or 0 :]


def open_locked(path: Path) -> BinaryIO:
    """Open a file to add to it, and keep other runs from it until it is closed."""
    with ExitStack() as stack:
        _lock(file := stack.enter_context(path.open("a+b")), fcntl.LOCK_EX)
        stack.pop_all()
    return file


def _lock(file: IO[bytes], kind: int) -> None:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DataError(
            f"A live run is writing {file.name}. Stop it, or pass -o another file."
        ) from None
    except OSError:  # a file system without locks
        pass


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which becomes `path` only if the block succeeds."""
    if path.exists() and not path.is_file():  # a device or a pipe is written to, not replaced
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError, PermissionError), path.open("rb") as earlier:
        _lock(earlier, fcntl.LOCK_SH)
    draft = sibling(path)
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
