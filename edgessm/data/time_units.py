"""Whether a file's times are in the unit of a model's."""

import re

import numpy as np
import polars as pl

from edgessm import time_checks
from edgessm.data.events import Events
from edgessm.data.table import Table
from edgessm.errors import DataError
from edgessm.signature import Signature

# How far the median gap may lie from the model's before the unit is in doubt. Between two files
# of plain numbers, the usual slip is a factor of 1,000; against dates, it starts at 60.
MAX_GAP_RATIO = 300
MAX_GAP_RATIO_AGAINST_DATES = 20
MIN_GAPS = 5  # with fewer, one burst can look like another unit
FLOAT32_SAMPLE = 1000
SCALE_HINT = "Pass --time-scale FACTOR to multiply the times, or --time-scale 1 if they are right."

DATE_AS_DIGITS = re.compile(
    r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2}|\d{9})?"
)
DIGITS_LAYOUT = "%Y%m%d%H%M%S%3f"


def check_unit(events: Events, signature: Signature) -> str | None:
    """Refuse a file in another unit, and describe a doubt too slight for that.

    The user's `--time-scale` settles all that the size of the times does not contradict.
    """
    timing, table = signature.timing, events.table
    if table is None or timing is None:
        return None
    is_confirmed = events.time_scale is not None or timing.unit_confirmed
    if not (is_confirmed or events.time_unit or table.options.remembered.time_scale):
        _refuse_dates_as_digits(events, may_be_large=timing.unit != "s")
    if "time" in events.columns:
        _refuse_finer_unit(events, signature, table.options.time_factor)
        if events.time_scale != 1 and not events.dated:
            _refuse_float32(events, table)
    if is_confirmed:
        return None
    if reason := _coarser_unit(events, signature) or _distant_gaps(events, signature):
        raise DataError(f"{events.source} {reason}. {SCALE_HINT}")
    if events.time_unit and timing.unit:
        return None
    doubt = time_checks.doubt_about_gaps(signature, events.gaps())
    return doubt and f"{events.source}: {doubt} {SCALE_HINT}"


def _refuse_finer_unit(events: Events, signature: Signature, factor: float) -> None:
    times = events.columns["time"]
    found = time_checks.in_finer_unit(signature, times)
    if not found:
        return
    at, reason = next(iter(found.items()))
    ours, theirs = time_checks.model_ticks(signature), time_checks.unix_ticks(times[at])
    if ours and theirs and len(found) == len(times):
        reason += f": pass --time-scale {factor * ours / theirs:g}"
    raise DataError(f"{events.place(at)}: the time {times[at]:.15g} {reason}.")


def _refuse_float32(events: Events, table: Table) -> None:
    """The column's type shows it. In text, so do ties among values that float32 can hold."""
    name = table.roles["time"][0]
    times = events.columns["time"] / table.options.time_factor
    largest = float(np.abs(times).max())
    if not time_checks.MIN_COARSE_FLOAT32 <= largest <= np.finfo(np.float32).max.item():
        return
    if table.frame[name].dtype != pl.Float32:
        sample = times[:FLOAT32_SAMPLE]
        narrow, gaps = sample.astype(np.float32), events.gaps() / table.options.time_factor
        exact, printed = narrow == sample, narrow.astype(str).astype(float) == sample
        near = (gaps > 0) & (gaps < 2 * np.spacing(np.float32(largest)))
        if not (exact.all() or printed.all()) or min(near.sum(), (gaps == 0).sum()) < MIN_GAPS:
            return
    raise DataError(
        f"{events.source}: '{name}' {time_checks.float32_reason(largest)}. "
        "If the times are exact, pass --time-scale 1."
    )


def _coarser_unit(events: Events, signature: Signature) -> str | None:
    """Less certain than a finer one: a clock that counts from zero passes through these sizes."""
    ours, times = time_checks.model_ticks(signature), events.columns.get("time")
    if times is None or ours is None or events.table is None:
        return None
    factor, names = events.table.options.time_factor, time_checks.UNIX_UNITS
    theirs = time_checks.unix_ticks(float(times.min()) / factor)
    if not theirs or theirs * factor > ours / 2:
        return None
    if factor != 1:
        return (
            f"seems to have Unix {names[theirs]}, but the model remembers --time-scale {factor:g}"
        )
    return f"seems to have Unix {names[theirs]}, but the model reads {names[ours]}"


def _refuse_dates_as_digits(events: Events, may_be_large: bool) -> None:
    """Taken as numbers, 20240503125959 and 20240503130000 would lie 4,041 seconds apart."""
    times = events.columns.get("time")
    if times is None or not all(DATE_AS_DIGITS.fullmatch(f"{time:.17g}") for time in times):
        return
    digits = f"{times[0]:.17g}"
    factor = 1 if may_be_large or times[0] < time_checks.MAX_DATE_SECONDS else "FACTOR"
    raise DataError(
        f"{events.place(0)}: the time {digits} and all the others could be dates or numbers. "
        f"Pass --time-format '{DIGITS_LAYOUT[: len(digits) - 2]}' for dates, "
        f"or --time-scale {factor} for numbers."
    )


def _distant_gaps(events: Events, signature: Signature) -> str | None:
    timing = signature.timing
    if timing is None or (events.time_unit and timing.unit):
        return None
    plain_numbers = events.time_unit == timing.unit
    if not time_checks.knows_gaps(signature):
        unrecorded = "has dates, which count in seconds, but the model does not record its unit"
        return None if plain_numbers else unrecorded
    gaps = events.gaps()
    gaps = gaps[gaps > 0]
    if len(gaps) < (MIN_GAPS if plain_numbers else 1):
        return None
    typical, usual = float(np.median(gaps)), time_checks.typical_gap(signature)
    limit = MAX_GAP_RATIO if plain_numbers else MAX_GAP_RATIO_AGAINST_DATES
    cause, ticks = "", time_checks.unix_ticks(events.columns.get("time", [0])[0])
    if ticks and ticks > 1 and typical > usual and not time_checks.model_ticks(signature):
        limit, cause = MAX_GAP_RATIO_AGAINST_DATES, f", Unix {time_checks.UNIX_UNITS[ticks]}"
    if 1 / limit < typical / usual < limit:
        return None
    return (
        f"seems to use another unit of time{cause}: its typical gap is {typical:.3g}, "
        f"and the model's is {usual:.3g}"
    )
