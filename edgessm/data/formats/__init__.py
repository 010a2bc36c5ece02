"""One reader per file format. Each gives a `Table`."""

from pathlib import Path

from edgessm.data.columns import Columns
from edgessm.data.formats.delimited import read_delimited
from edgessm.data.formats.source import read_source
from edgessm.data.table import Table


def read_table(path: Path, options: Columns, split: str = "test") -> Table:
    return read_delimited(read_source(path), options)
