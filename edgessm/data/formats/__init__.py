"""One reader per file format. Each gives a `Table`."""

import re
from collections.abc import Callable
from pathlib import Path

import polars as pl

from edgessm.data.columns import Columns
from edgessm.data.formats.arrays import read_numpy, read_safetensors
from edgessm.data.formats.delimited import read_delimited
from edgessm.data.formats.parquet import read_parquet
from edgessm.data.formats.records import read_json, read_pickle
from edgessm.data.formats.source import Source, read_source, source_name
from edgessm.data.formats.uea import read_ts
from edgessm.data.table import Table
from edgessm.errors import DataError

Reader = Callable[[Source, Columns], Table]

BY_SUFFIX: dict[str, Reader] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": read_parquet,
    ".npy": read_numpy,
    ".npz": read_numpy,
    ".safetensors": read_safetensors,
    ".pkl": read_pickle,
    ".pickle": read_pickle,
    ".ts": read_ts,
}
BY_FIRST_BYTES: dict[bytes, Reader] = {  # for standard input, and for other suffixes
    rb"PAR1": read_parquet,
    rb"\x93NUMPY|PK\x03\x04": read_numpy,
    rb"(\[\s*)?\{\s*\"": read_json,
}


def read_table(path: Path, options: Columns, split: str) -> Table:
    try:
        source = read_source(path, split)
        return _reader(source)(source, options)
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"{path} does not exist.") from None
    # A damaged file can make the library behind a format raise nearly anything.
    except (Exception, pl.exceptions.PanicException) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__
        raise DataError(
            f"{source_name(path)} cannot be read: {cause}. Repair it, or save the events again."
        ) from error


def _reader(source: Source) -> Reader:
    marked = (read for start, read in BY_FIRST_BYTES.items() if re.match(start, source.content))
    return BY_SUFFIX.get(source.suffix) or next(marked, read_delimited)
