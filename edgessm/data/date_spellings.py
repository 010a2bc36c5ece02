"""Dates as people, spreadsheets and logs spell them, rewritten as ISO 8601.

Only spellings with one meaning are here: the year comes first, or the month has a name.
"""

import polars as pl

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


def as_iso(words: pl.Series) -> pl.Series:
    """What is spelled in no known way stays unreadable."""
    if words.str.contains(ISO).all():
        return words
    words = with_am_pm(words.str.to_uppercase())
    words = _rewritten(words, NAMED_MONTHS).str.replace_many(MONTH_NUMBERS)
    return _in_24_hours(_rewritten(words, REWRITES))


def with_am_pm(words: pl.Series) -> pl.Series:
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
