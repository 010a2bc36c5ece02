"""Whether a file's times are in the unit of a model's."""

import re

import numpy as np

from edgessm.data.events import Events
from edgessm.errors import DataError
from edgessm.signature import Timing

# How far the median gap may lie from the model's before the unit is in doubt. Between two files
# of plain numbers, the usual slip is a factor of 1,000; against dates, it starts at 60.
MAX_GAP_RATIO = 300
MAX_GAP_RATIO_AGAINST_DATES = 20
FEWEST_GAPS = 5  # with fewer, one burst can look like another unit

DATE_AS_DIGITS = re.compile(
    r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2}|\d{9})?"
)
DIGITS_LAYOUT = "%Y%m%d%H%M%S%3f"


def check_unit(events: Events, timing: Timing) -> None:
    """Refuse a file whose unit is in doubt, unless the user has given its scale."""
    if events.time_scale is not None or events.table is None or timing.unit_confirmed:
        return
    if not (events.time_unit or events.table.options.remembered.time_scale):
        _refuse_dates_as_digits(events)
    if doubt := _doubt_about_unit(events, timing):
        raise DataError(
            f"{events.source} {doubt}. "
            "Pass --time-scale FACTOR to multiply the times, or --time-scale 1 if they are right."
        )


def _refuse_dates_as_digits(events: Events) -> None:
    """Taken as numbers, 20240503125959 and 20240503130000 would lie 4,041 seconds apart."""
    times = events.columns.get("time")
    if times is None or not all(DATE_AS_DIGITS.fullmatch(f"{time:.17g}") for time in times):
        return
    digits = f"{times[0]:.17g}"
    raise DataError(
        f"{events.place(0)}: the time {digits} and all the others could be dates or numbers. "
        f"Pass --time-format '{DIGITS_LAYOUT[: len(digits) - 2]}' for dates, "
        "or --time-scale 1 for numbers."
    )


def _doubt_about_unit(events: Events, timing: Timing) -> str | None:
    if events.time_unit and timing.unit:
        return None
    plain_numbers = events.time_unit == timing.unit
    if timing.unit is None and timing.typical_gap == Timing().typical_gap:  # none was recorded
        unrecorded = "has dates, which count in seconds, but the model does not record its unit"
        return None if plain_numbers else unrecorded
    gaps = events.gaps()
    gaps = gaps[gaps > 0]
    if len(gaps) < (FEWEST_GAPS if plain_numbers else 1):
        return None
    typical = float(np.median(gaps))
    limit = MAX_GAP_RATIO if plain_numbers else MAX_GAP_RATIO_AGAINST_DATES
    if 1 / limit < typical / timing.typical_gap < limit:
        return None
    return (
        f"seems to use another unit of time: its typical gap is {typical:.3g}, "
        f"and the model's is {timing.typical_gap:.3g}"
    )
