"""The `.ts` files of the UEA and UCR archives: a series to a line, channels between colons."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from edgessm.data.formats.source import SourceFile
from edgessm.data.table import Columns, Table
from edgessm.errors import DataError

POINT = re.compile(r"\(([^(),]*),([^(),]*)\)")  # (time,value)
AFTER_POINTS = re.compile(r"(?<=\))\s*:")  # a time of day has colons too
MISSING = {"?", "nan"}


class _TsSeries(NamedTuple):
    line: int
    times: list[str]
    channels: list[list[str]]
    target: str | None


def read_ts(source: SourceFile, options: Columns) -> Table:
    header: dict[str, list[str]] = {}
    found: list[_TsSeries] = []
    for number, line in enumerate(source.text(options).splitlines(), 1):
        line = line.strip()
        if line.startswith("@"):
            tag, *words = line.split()
            header[tag.lower()] = words
        elif line and "@data" in header and not line.startswith(("#", "%")):
            found.append(_series(line, number, header))
            _check_shape(found[-1], found[0], source.name)
            if _is_set(header, "@missing"):
                found[-1] = _observed(found[-1], source.name)
    if not found:
        raise DataError(f"{source.name} has no series after a line with @data.")
    lines = np.repeat([one.line for one in found], [len(one.times) for one in found])
    table = Table(_frame(found, header), source.name, lines, row_noun="line")
    return _with_classes(table, header["@classlabel"][1:]) if "label" in table.frame else table


def _is_set(header: dict[str, list[str]], tag: str) -> bool:
    return [word.lower() for word in header.get(tag, [])[:1]] == ["true"]


def _series(line: str, number: int, header: dict[str, list[str]]) -> _TsSeries:
    target = None
    if _is_set(header, "@classlabel") or _is_set(header, "@targetlabel"):
        line, _, target = line.rpartition(":")
    if _is_set(header, "@timestamps"):
        points = [POINT.findall(channel) for channel in AFTER_POINTS.split(line)]
        times = [time.strip() for time, _ in points[0]]
        channels = [[value for _, value in channel] for channel in points]
        aligned = all([time.strip() for time, _ in channel] == times for channel in points)
        whole = sum(map(len, points)) == max(line.count("("), line.count(")"))
        return _TsSeries(number, times if aligned and whole else [], channels, target)
    channels = [channel.split(",") for channel in line.split(":")]
    while all(channel and channel[-1].strip().lower() in MISSING for channel in channels):
        for channel in channels:
            channel.pop()
    return _TsSeries(number, [str(step) for step in range(len(channels[0]))], channels, target)


def _check_shape(series: _TsSeries, first: _TsSeries, name: str) -> None:
    place = f"{name}, line {series.line}"
    if len(series.channels) != len(first.channels):
        raise DataError(
            f"{place}: {len(series.channels)} channels, but line {first.line} has "
            f"{len(first.channels)}. Give every series the same channels."
        )
    if not series.times or any(len(channel) != len(series.times) for channel in series.channels):
        raise DataError(f"{place}: each channel needs one value at each of the series' times.")


def _observed(series: _TsSeries, name: str) -> _TsSeries:
    """Without the steps at which no channel has a value. The others keep their times."""
    missing = np.array([[x.strip().lower() in MISSING for x in row] for row in series.channels])
    kept = np.flatnonzero(~missing.all(axis=0))
    if not kept.size or missing[:, kept].any():
        raise DataError(
            f"{name}, line {series.line}: a channel is missing where the series needs a value. "
            "Only a step that all channels miss can be left out. Fill in the other gaps."
        )
    times, *channels = ([row[at] for at in kept] for row in (series.times, *series.channels))
    return series._replace(times=times, channels=channels)


def _frame(found: list[_TsSeries], header: dict[str, list[str]]) -> pl.DataFrame:
    sequence = np.repeat(np.arange(len(found)), [len(one.times) for one in found])
    columns = [
        pl.Series("sequence", sequence),
        pl.Series("time", [time for one in found for time in one.times]),
    ]
    for at in range(len(found[0].channels)):
        columns.append(pl.Series(f"x{at}", [value for one in found for value in one.channels[at]]))
    if found[0].target is not None:
        name = "label" if _is_set(header, "@classlabel") else "y"
        columns.append(pl.Series(name, [one.target for one in found])[sequence].str.strip_chars())
    return pl.DataFrame(columns)


def _with_classes(table: Table, classes: list[str]) -> Table:
    """Declared classes are names, even where they look like numbers."""
    label = table.frame["label"].cast(pl.Enum(sorted(set(classes))), strict=False)
    table.refuse(label.is_null(), "label", "is not listed after @classLabel.")
    return replace(table, frame=table.frame.with_columns(label))
