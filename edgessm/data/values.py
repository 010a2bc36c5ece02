"""From a table's columns to numbers, times and ids. A doubtful value is refused, never guessed."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from edgessm.data.table import Table

MAX_ID = 2**24  # a larger integer is a name, such as a serial number, and not an index
WHOLE_NUMBER = r"^(0|[1-9][0-9]*)(?:[.,]0)?$"  # data frames write 3 as 3.0 beside a missing value
GROUPED = r"^[+-]?[1-9]\d{0,2}(?:<>\d{3})+(?:[^\d<>]\d*)?$"  # <> stands for the thousands mark
NUMERIC = r"^[+-]?(?:\d*[.,]?\d*|[\d.,]*,[\d.,]*)(?:[eE][+-]?\d+)?$"


def text(table: Table, name: str) -> pl.Series:
    """A column as trimmed text, in which one name has one spelling."""
    column = table.frame[name]
    if column.dtype.is_nested():
        table.refuse(column.is_not_null(), name, "is not a single value.")
    words = column.cast(pl.String).str.strip_chars().str.normalize("NFC")
    table.refuse(words.fill_null("") == "", name, "is empty.")
    return words


def names(table: Table, name: str) -> pl.Series:
    return text(table, name).str.replace(WHOLE_NUMBER, "$1")


def ids(table: Table, name: str) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Integers keep their values. Anything else is a name: ids then index the sorted names."""
    words = names(table, name)
    labels = words.unique().sort()
    if all(index_of(label) is not None for label in labels):
        return words.cast(pl.Int32).to_numpy(writable=True), None
    codes = words.cast(pl.Enum(labels)).to_physical()
    return codes.to_numpy().astype(np.int32), tuple(labels)


def index_of(name: str) -> int | None:
    """The id that a name spells, if it does."""
    spelled = name.isascii() and name.isdigit() and len(name) < 10 and str(int(name)) == name
    return int(name) if spelled and int(name) < MAX_ID else None


def numbers(table: Table, name: str) -> pl.Series:
    """A column of finite numbers. Integers stay integers: float64 cannot hold Unix nanoseconds."""
    column = table.frame[name]
    if column.dtype == pl.Duration:
        column = column.dt.total_nanoseconds() / 1e9
    elif not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
        column = _with_decimal_point(table, name)
        whole = column.cast(pl.Int64, strict=False)
        column = column if whole.has_nulls() else whole
    values = column if column.dtype.is_integer() else column.cast(pl.Float64, strict=False)
    table.refuse(~values.is_finite().fill_null(False), name, "is not a finite number.")
    return values


def _with_decimal_point(table: Table, name: str) -> pl.Series:
    words = text(table, name)
    if decimal := table.options.decimal:
        mark = "," if decimal == "." else "."
        grouped = words.str.contains(GROUPED.replace("<>", "\\" + mark))
        marked = words.str.contains(mark, literal=True)
        table.refuse(marked & ~grouped, name, f"does not fit --decimal '{decimal}'.")
        return words.str.replace_all(mark, "", literal=True).str.replace(",", ".", literal=True)
    commas = words.str.contains(",", literal=True)
    if not commas.any():
        return words
    could_be_thousands = words.filter(commas).str.contains(GROUPED.replace("<>", ",")).all()
    if could_be_thousands or words.str.contains(".", literal=True).any():
        table.refuse(commas, name, "can be read in two ways. Pass --decimal ',' or --decimal '.'.")
    return words.str.replace(",", ".", literal=True)


def vectors(table: Table, columns: Sequence[str]) -> np.ndarray:
    """Columns of numbers, or of lists of numbers, side by side as float32."""
    return np.concatenate([_block(table, name) for name in columns], axis=1)


def _block(table: Table, name: str) -> np.ndarray:
    column = table.frame[name]
    if column.dtype in (pl.List, pl.Array):
        lists = column.cast(pl.List(pl.Float32), strict=False)
        lengths = lists.list.len().fill_null(0)
        table.refuse(lengths != (lengths[0] or -1), name, "differs in length from the first row.")
        block = lists.list.to_array(lengths[0]).to_numpy()
    else:
        block = numbers(table, name).cast(pl.Float32).to_numpy()[:, None]
    table.refuse(~np.isfinite(block).all(axis=1), name, "is not finite in float32.")
    return block


def times(table: Table, columns: Sequence[str]) -> pl.Series:
    """One column of numbers or dates, or a date and a time of day. Dates come back as datetimes."""
    column = table.frame[columns[0]]
    if len(columns) == 1 and column.dtype in (pl.Datetime, pl.Date):
        table.refuse(column.is_null(), columns[0], "is empty.")
        return column.cast(pl.Datetime("ms")) if column.dtype == pl.Date else column
    if len(columns) == 1 and not table.options.time_format:
        first = text(table.take(np.arange(1)), columns[0])
        if column.dtype != pl.String or first.str.contains(NUMERIC).item():
            return numbers(table, columns[0])
    return _dates(table, columns)


def _dates(table: Table, columns: Sequence[str]) -> pl.Series:
    joined = pl.select(pl.concat_str([text(table, name) for name in columns], separator=" "))
    words, layout = joined.to_series(), table.options.time_format
    dates = words.str.to_datetime(layout, time_unit="ns", time_zone="UTC", strict=False)
    table.refuse(dates.is_null(), columns[0], "is not a date. Pass --time-format.")
    return dates


def seconds(dates: pl.Series) -> np.ndarray:
    """Unix seconds. Whole seconds and their fraction are converted apart, to round only once."""
    return dates.dt.epoch("s").to_numpy() + dates.dt.nanosecond().to_numpy() / 1e9
