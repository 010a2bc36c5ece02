"""A table's times: plain numbers in the user's unit, or dates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl

from edgessm.data import values
from edgessm.data.date_spellings import as_iso, with_am_pm
from edgessm.data.table import Table
from edgessm.errors import DataError

# Only with the year first is it plain which number is the day and which the month.
YEAR_FIRST = r"^\d{4}[-/.]\d"
FORMAT_HINT = "Give the layout, such as --time-format '%d/%m/%Y %H:%M:%S'."


def read_times(table: Table, columns: Sequence[str]) -> pl.Series:
    """One column of numbers or dates, or a date and a time of day, at full precision."""
    name, column = columns[0], table.frame[columns[0]]
    if len(columns) == 1 and column.dtype in (pl.Datetime, pl.Date):
        table.refuse(column.is_null(), name, "is missing.")
        return column.cast(pl.Datetime("ms")) if column.dtype == pl.Date else column
    layout = table.options.time_format or _remembered_layout(table, columns)
    if len(columns) == 1 and not layout and _are_numbers(column):
        return values.numbers(table, name)
    return _dates(table, columns, layout)


def as_float(times: pl.Series) -> np.ndarray:
    """Dates become Unix seconds. The fraction is converted apart, so that it rounds only once."""
    if times.dtype != pl.Datetime:
        return times.cast(pl.Float64).to_numpy()
    return times.dt.epoch("s").to_numpy() + times.dt.nanosecond().to_numpy() / 1e9


def _are_numbers(column: pl.Series) -> bool:
    """Judged by most of the first rows, so that a stray value is the one that gets the blame."""
    if column.dtype != pl.String:
        return True
    numeric = column.head(100).fill_null("").str.strip_chars().str.contains(values.NUMBER)
    return 2 * numeric.sum() > len(numeric)


def _remembered_layout(table: Table, columns: Sequence[str]) -> str | None:
    """The layout of the model's own dates, if the first row is written in it."""
    if layout := table.options.remembered.time_format:
        try:
            _dates(table.take(np.arange(1)), columns, layout)
        except DataError:
            return None
    return layout


def _dates(table: Table, columns: Sequence[str], layout: str | None) -> pl.Series:
    parts = [values.text(table, name) for name in columns]
    words = pl.select(pl.concat_str(parts, separator=" ")).to_series()
    joined = replace(table, frame=words.alias(name := " ".join(columns)).to_frame())
    if layout:
        words, layout = _for_polars(words, layout)
    else:
        words = as_iso(words)
        problem = f"is neither a number nor a date with the year first. {FORMAT_HINT}"
        joined.refuse(~words.str.contains(YEAR_FIRST), name, problem)

    def parse(unit: Literal["us", "ns"]) -> pl.Series:
        try:
            return words.str.to_datetime(layout, time_unit=unit, time_zone="UTC", strict=False)
        except pl.exceptions.ComputeError as error:
            raise DataError(f"{table.source}: {str(error).splitlines()[0]} {FORMAT_HINT}") from None

    dates = parse("us")
    joined.refuse(dates.is_null(), name, f"is not a valid date in the file's layout. {FORMAT_HINT}")
    if not words.str.contains(r"\.\d{7}").any():
        return dates
    outside = ~dates.dt.year().is_between(1678, 2261)  # where 64 bits of nanoseconds wrap around
    joined.refuse(outside, name, "is outside the years 1678 to 2261, which nanoseconds can span.")
    return parse("ns")


def _for_polars(words: pl.Series, layout: str) -> tuple[pl.Series, str]:
    """Polars spells a fraction of a second in its own way, and wants minutes after an hour."""
    if "%p" in layout:
        words = with_am_pm(words)
    if "%d" in layout and "%H" in layout and "%M" not in layout:
        words, layout = words + " 00", f"{layout} %M"
    return words, layout.replace(".%f", "%.f")
