"""Writing files whole or not at all."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def sibling(path: Path) -> Path:
    """An unused hidden name beside `path`, so that renaming it to `path` is atomic."""
    return path.with_name(f".{uuid.uuid4().hex[:12]}.{path.name}")


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Whether an existing file is one of these, under whatever name."""
    return any(file.exists() and path.samefile(file) for file in files)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which becomes `path` only if the block succeeds."""
    if path.exists() and not path.is_file():  # a device or a pipe is written to, not replaced
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = sibling(path)
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
