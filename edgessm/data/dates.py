"""Preparing dates for Polars to parse.

Without a layout, spellings that have only one meaning are rewritten as ISO 8601: the year comes
first, or the month has a name. A layout is written as for Python's `strptime`. Polars reads some
directives differently, so those are translated, in the layout or in the text.
"""

import re
from datetime import datetime, timezone

import numpy as np
import polars as pl

from edgessm.errors import DataError

ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?$"
HALF_DAYS = {"오전": "AM", "오후": "PM", "午前": "AM", "午後": "PM", "上午": "AM", "下午": "PM"}
MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
MONTH = rf"({'|'.join(MONTHS)})[A-Z]*\.?"
MONTH_NUMBERS = {f"-{name}-": f"-{number}-" for number, name in enumerate(MONTHS, 1)}
REWRITES = {  # in this order, on capitals
    r"^(\d{4})(\d\d)(\d\d)(?:T|[ -](\d\d?:))": "$1-$2-$3 $4",  # 20240503T130001
    r"^(\d{4}-\d\d-\d\d)-(\d\d)[.:](\d\d)[.:](\d\d)": "$1 $2:$3:$4",  # as Db2 writes them
    r"^(\d{4}) ?[년年] ?(\d+) ?[월月] ?(\d+) ?[일日]": "$1-$2-$3 ",
    r"^(\d{4})\. ?(\d+)\. ?(\d+)\.?([\s(]|$)": "$1-$2-$3$4",  # 2024. 5. 3.
    r" ?\([월화수목금토일]\)| [월화수목금토일]요일|\[[A-Z/_]+\]$": " ",  # a weekday, a zone's name
    r"(\d+) ?[시時时] ?(\d+) ?분|(\d+) ?[時时] ?(\d+) ?分": "$1$3:$2$4:",
    r": ?([\d.]+) ?[초秒]": ":$1",
    r"\s+|_": " ",
    r":?\s*$": "",
    r"(:\d\d),|(:\d\d:\d\d):(\d{3}\b)": "$1$2.$3",  # before the fraction of a second
    r" ([AP]M) ?(\d[\d:.]+)": " $2 $1",
    r" ?(?:UTC|GMT)?([+-]\d\d:?\d\d)(?: [A-Z]+)?$": "$1",
    r" ?(UTC|GMT)$": "Z",
    r" ?(KST|JST)$": "+09:00",  # the names of most other zones have several meanings
}
DAY = r"(\d\d?)(?:ST|ND|RD|TH|\.)?"
NAMED_MONTHS = {
    r"^\[(.*)\]$": "$1",
    r"^(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*[.,]? +| \([A-Z ]+\)$": "",  # a weekday, a zone's name
    rf"^{DAY}[ /-]?{MONTH}[ /-]?(\d{{4}})(?:[:,]| AT)?": "$3-$2-$1 ",
    rf"^{MONTH}[ /-]+{DAY},?[ /-](\d{{4}})(?:,| AT)?": "$3-$1-$2 ",
    rf"^{MONTH} +{DAY} (\d\d?:\d\d.*?) (\d{{4}})\b": "$4-$1-$2 $3",  # C's ctime, and `date`
    rf"^(\d{{4}})[ /-]{MONTH}[ /-]+{DAY}": "$1-$2-$3",
}
TWELVE_HOURS = r"^(?<day>\S+ )(?<hour>1[0-2]|0?[1-9])(?<rest>:[\d:.]+) ?(?<half>[AP])M(?<zone>.*)$"

SHORTHANDS = {"%T": "%H:%M:%S", "%R": "%H:%M", "%F": "%Y-%m-%d", "%D": "%m/%d/%y"}
LENIENT = {"%z": "%#z", "%b": "%B", "%a": "%A"}  # these also take Z, and names in full
DIGITS = {"%Y": 4, "%y": 2, "%m": 2, "%d": 2, "%j": 3, "%H": 2, "%M": 2, "%S": 2}
ZONE = r"\b(UTC|[A-Z]{1,3}[SD]T|[A-Z]{1,2}[EMK]T)\b"
YEARLESS = {  # as syslog and Android's logcat write them
    r"[A-Za-z]{3} +\d\d? \d\d:\d\d:\d\d(\.\d+)?": "%b %d %H:%M:%S%.f",
    r"\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}": "%m-%d %H:%M:%S%.f",
}
CLOCK_SHAPES = {  # in this order, from a time of day to its layout
    r"\d\d?:\d\d?:\d\d?": "%H:%M:%S",
    r"\d\d?:\d\d": "%H:%M",
    r"^ \d{1,6}\b": " %H%M%S",
    r"[+-]%H:%M$|[+-]\d{4}$|Z$": "%z",
    r"%S:\d{1,3}\b": "%S:%3f",
    r"(%S[.,:])\d+": r"\1%f",
    r"%H(.*?)(?i:[AP]M)": r"%I\1%p",
}
LEAP_YEAR = 2000


def as_iso(words: pl.Series) -> pl.Series:
    """What is spelled in no known way stays unreadable."""
    if words.str.contains(ISO).all():
        return words
    words = _with_am_pm(words.str.to_uppercase())
    words = _rewritten(words, NAMED_MONTHS).str.replace_many(MONTH_NUMBERS)
    return _in_24_hours(_rewritten(words, REWRITES))


def has_day(layout: str) -> bool:
    return _has(layout, "YyGgmbBhdejDFxvc+s")


def lacks_year(layout: str) -> bool:
    return has_day(layout) and not _has(layout, "YyGgDFxvc+s")


def yearless_layout(first: str) -> str | None:
    return next((layout for form, layout in YEARLESS.items() if re.fullmatch(form, first)), None)


def likely_layouts(first: str) -> list[str]:
    """The layouts that a date of this shape could have, for a message to offer."""
    shape = re.fullmatch(r"(\d{1,4}([/.-])\d+(\2\d+)?|\d{5,8})(.*)", first)
    if not shape:
        return []
    mark, clock = shape[2] or "", shape[4]
    for form, layout in CLOCK_SHAPES.items():
        clock = re.sub(form, layout, clock)
    orders = ["dm", "md"] if mark and not shape[3] else ["Ymd", "dmY", "mdY", "ymd", "dmy", "mdy"]
    clocks = [clock, " %H%M"] if re.fullmatch(r" \d{1,4}", shape[4]) else [clock]
    return [mark.join(f"%{part}" for part in order) + x for order in orders for x in clocks]


def with_leading_zeros(words: pl.Series, layout: str) -> pl.Series:
    """A spreadsheet drops them from a column of digits, and 01:30:00 would become 13:00:0."""
    directives = re.findall("..?", layout)
    if len(directives) < 2 or not set(directives) <= DIGITS.keys() or "%Y" in directives[:1]:
        return words
    return words.str.zfill(sum(map(DIGITS.__getitem__, directives)))


def for_polars(words: pl.Series, layout: str) -> tuple[pl.Series, str]:
    layout = re.sub("%.", lambda found: (SHORTHANDS | LENIENT).get(found[0], found[0]), layout)
    words, layout = _with_fraction(words, layout)
    if _has(layout, "pP"):
        words = _with_am_pm(words)
    if _has(layout, "Z") and not _has(layout, "z"):
        _refuse_several_zones(words)
    if has_day(layout) and _has(layout, "HI") and not _has(layout, "M"):
        words, layout = words + " 00", f"{layout} %M"
    if not has_day(layout) and _has(layout, "M"):
        words, layout = "0001-01-01 " + words, f"%Y-%m-%d {layout}"
    return words, layout


def with_year(words: pl.Series, layout: str, year: int | str) -> tuple[pl.Series, str]:
    """Each row gets the year that puts it nearest to the one above, so New Year may pass."""
    layout = f"%Y {layout}"
    dates = (f"{LEAP_YEAR} " + words).str.to_datetime(layout, strict=False)
    months = dates.dt.month().fill_null(strategy="forward").fill_null(strategy="backward")
    months = months.fill_null(1).cast(pl.Int64)
    passed = (np.unwrap(months.to_numpy(), period=12) - 1) // 12
    if year == "now":  # the last row is of the past eleven months, or of the next by a fast clock
        now = datetime.now(timezone.utc)
        year = now.year - passed[-1] + (now.month + 1 - months[-1]) // 12
    return pl.Series(int(year) + passed).cast(pl.String) + " " + words, layout


def _with_am_pm(words: pl.Series) -> pl.Series:
    return words.str.replace_many(HALF_DAYS)


def _rewritten(words: pl.Series, rewrites: dict[str, str]) -> pl.Series:
    for pattern, replacement in rewrites.items():
        if words.str.contains(pattern).any():  # far faster than replacing
            words = words.str.replace_all(pattern, replacement)
    return words


def _in_24_hours(words: pl.Series) -> pl.Series:
    parts = words.str.extract_groups(TWELVE_HOURS).struct.unnest()
    hour = pl.col("hour").cast(pl.Int32) % 12 + 12 * (pl.col("half") == "P")
    return parts.select(pl.concat_str("day", hour, "rest", "zone").fill_null(words)).to_series()


def _has(layout: str, letters: str) -> bool:
    """Whether a layout has a directive with one of these letters."""
    return any(found in letters for found in re.findall(r"%[-_0#:.\d]*(.)", layout))


def _with_fraction(words: pl.Series, layout: str) -> tuple[pl.Series, str]:
    """To Polars, %f counts nanoseconds, and only %.f is a fraction of any length."""
    found = re.search(r"(?<!%)([^%\w]|_)?%([369]?)f", layout)
    if not found or (found[2] and found[1] != ":"):
        return words, layout
    before, mark, after = layout[: found.start()], found[1], layout[found.end() :]
    if mark is None:
        widths = (f"{before}%{digits}f{after}" for digits in "369")
        fitting = (x for x in widths if words.head(1).str.to_datetime(x, strict=False).count())
        return words, next(fitting, f"{before}%6f{after}")
    if mark != ".":
        other, sign = f"[^{re.escape(mark)}]*", re.escape(mark)
        pattern = rf"^({other}(?:{sign}{other}){{{before.count(mark)}}}){sign}(\d+)(.*)"
        head, digits, tail = words.str.extract_groups(pattern).struct.unnest()
        if found[2]:
            digits = digits.str.zfill(int(found[2]))
        elif mark == ":":
            _refuse_unpadded(digits)
        words = head + "." + digits + tail
    return words, f"{before}%.f{after}"


def _refuse_unpadded(digits: pl.Series) -> None:
    """Some loggers write 6 ms as :6, which as a fraction is 600 ms."""
    lengths = digits.str.len_bytes()
    if lengths.n_unique() > 1 and lengths.max() == 3 and not digits.str.contains(r"^0\d").any():
        raise DataError("the milliseconds have no leading zeros. In --time-format, write %3f.")


def _refuse_several_zones(words: pl.Series) -> None:
    zones = words.str.extract(ZONE).drop_nulls().unique().sort().to_list()
    if len(zones) > 1:
        raise DataError(
            f"the dates are in the zones {' and '.join(zones)}, and %Z ignores a zone's name. "
            "Replace the names by offsets, such as -0500, and write %z."
        )
