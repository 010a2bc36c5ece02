"""The files that a log has been rotated into."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Generation(NamedTuple):
    modified_ns: int
    inode: int
    path: Path


def generations(log: Path) -> list[Generation]:
    """`log.2`, `log.1` or `log-20240503`, from the oldest, and then the log itself."""
    listing = _listing(log)
    while listing != (again := _listing(log)):  # a rotation was under way
        listing = again
    return [Generation(_modified_ns(path), inode, path) for inode, path in listing]


def renamed(log: Path, inode: int) -> list[Path]:
    """What the file is called now, if it is still in the log's folder."""
    return [path for path in log.parent.iterdir() if _inode(path) == inode]


def _listing(log: Path) -> list[tuple[int, Path]]:
    pattern = re.compile(re.escape(log.name) + r"(?:\.(\d{1,4})|[._-]\d[\d._-]*)")
    # Within one tick of the file system's clock, a higher number is older and a later date newer.
    rotated = sorted(
        (_modified_ns(path), -int(match[1] or 0), path)
        for path in log.parent.iterdir()
        if (match := pattern.fullmatch(path.name))
    )
    paths = [path for *_, path in rotated] + [log]
    return [(inode, path) for path in paths if (inode := _inode(path))]


def _inode(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_ino
    return None


def _modified_ns(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return 0
