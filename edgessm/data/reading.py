"""Finding and reading the files that a DATA argument stands for."""

import re
from dataclasses import replace
from os import PathLike
from pathlib import Path

from edgessm.data.assemble import assemble
from edgessm.data.columns import Columns
from edgessm.data.events import Events
from edgessm.data.formats import BY_SUFFIX, read_table
from edgessm.data.keys import with_checked_key
from edgessm.data.run_config import configured_files, is_run_config
from edgessm.data.splitting import Splits, complete, with_shared_names
from edgessm.data.table import listed
from edgessm.errors import DataError

SPLIT_FILE = re.compile(
    r"(?:[^.].*[_.-])?(train|dev|val|valid|validation|test)(?:-\d+-of-\d+)?"
    rf"(?:{'|'.join(map(re.escape, BY_SUFFIX))})(?:\.gz)?",
    re.IGNORECASE,
)


def read_events(
    path: str | PathLike[str], columns: Columns | None = None, *, split: str = "test"
) -> Events:
    """Read an event file, `-` for standard input, or one split of a data set."""
    columns = columns or Columns()
    events = assemble(read_table(_event_file(Path(path), split), columns, split), columns)
    return replace(events, table=events.table and with_checked_key(events.table))


def read_splits(path: str | PathLike[str], columns: Columns | None = None) -> Splits:
    """Read a data set or a single file. Splits that it lacks are cut from the training events."""
    parts = {"train": read_events(path, columns, split="train")}
    table = parts["train"].table
    present = _split_files(Path(path)) or (
        table.splits if table and "train" in table.splits else ()
    )
    for split in ("dev", "test"):
        if split in present:
            parts[split] = read_events(path, columns, split=split)
    return complete(**dict(zip(parts, with_shared_names(list(parts.values())), strict=True)))


def data_files(path: Path) -> list[Path]:
    """Every event file that a path stands for."""
    return [file for files in (_split_files(path) or {}).values() for file in files] or [path]


def _event_file(path: Path, split: str) -> Path:
    files = _split_files(path)
    if files is None:
        return path
    if split not in files:
        raise DataError(f"{path} has no {split} file, such as {split}.csv. Name one file instead.")
    if len(files[split]) > 1:
        found = listed([file.name for file in files[split]])
        raise DataError(f"{path} has several {split} files: {found}. Keep one, or name one.")
    return files[split][0]


def _split_files(path: Path) -> dict[str, list[Path]] | None:
    """The files of a data set by split, or None if the path is a single event file."""
    if is_run_config(path):
        return {split: [file] for split, file in configured_files(path).items()}
    if not path.is_dir():
        return None
    files: dict[str, list[Path]] = {}
    for file in sorted(path.iterdir()):
        if match := SPLIT_FILE.fullmatch(file.name):
            split = match[1].lower()
            files.setdefault(split if split in ("train", "test") else "dev", []).append(file)
    return files
