import re
from datetime import datetime, timezone

import pytest

from edgessm.data import fit_to
from edgessm.errors import DataError
from edgessm.signature import Signature, Timing

MOMENT = datetime(2024, 2, 1, 3, 4, 5, 250_000, timezone.utc).timestamp()


@pytest.mark.parametrize(
    "written",
    [
        "2024-02-01T03:04:05.25Z",
        "2024-02-01 03:04:05.250",
        "2024-02-01T12:04:05.250000000+09:00",
        "2024-01-31 22:04:05.25 -0500",
        "2024/02/01 03:04:05.25",
        "2024.02.01 03:04:05.25",
        "2024-02-01 03:04:05,250",
        "2024-02-01 03:04:05.25 UTC",
        "2024-02-01t03:04:05.25z",
        "20240201T030405.25Z",
        "2024-02-01_03:04:05:250",
        "2024-02-01 3:04:05.25 am",
        "2024-02-01 12:04:05.25 KST",
        "2024-02-01 12:04:05.25 +0900 KST",
        "2024-02-01T12:04:05.25+09:00[Asia/Seoul]",
        "2024-02-01 오전 3:04:05.25",
        "2024. 2. 1. (목) 오후 12:04:05.25 GMT+0900",
        "2024년 2월 1일 목요일 오전 3시 4분 5.25초",
        "2024年2月1日 午前3時4分5.25秒",
        "1 February 2024 03:04:05.25",
        "Feb 1, 2024, 3:04:05.25 AM",
        "Thu, 01 Feb 2024 03:04:05.25 GMT",
        "31/Jan/2024:22:04:05.25 -0500",
    ],
)
def test_dates_become_unix_seconds(read, written):
    events = read(f"time;type\n{written};a\n")
    assert (events.columns["time"].tolist(), events.time_unit) == ([MOMENT], "s")


@pytest.mark.parametrize(
    ("layout", "day"), [(None, "1970-01-01"), ("%y/%m/%d %p %I:%M", "70/01/01")]
)
def test_the_twelve_hours_of_korean_excel_are_told_apart(read, layout, day):
    clocks = ["오전 12:00", "오전 1:00", "오전 11:00", "오후 12:00", "오후 1:00", "오후 11:00"]
    content = "날짜,시각\r\n" + "".join(f"{day},{clock}\r\n" for clock in clocks)
    options = {"time": ["날짜", "시각"], "encoding": "cp949", "time_format": layout}
    hours = read(content.encode("cp949"), **options).columns["time"] / 3600
    assert hours.tolist() == [0, 1, 11, 12, 13, 23]


@pytest.mark.parametrize(
    "written",
    ["2024-02-01 오후 13:00", "2024-02-01 03:04 CST", "2024.2.1.1", "1 Feb 24", "2/1/2024"],
)
def test_a_spelling_with_no_one_meaning_is_refused(read, written):
    with pytest.raises(DataError, match=r"row 2.*--time-format"):
        read(f"time\n{written}\n")


@pytest.mark.parametrize(
    ("before", "after", "gap"),
    [
        ("20240229", "20240301", 86_400),
        ("2024022923", "2024030100", 3600),
        ("202402292359", "202403010000", 60),
        ("20240229235959", "20240301000000", 1),
        ("20240229235959500", "20240301000000000", 0.5),
    ],
)
def test_dates_as_bare_digits_are_never_taken_for_numbers(read, before, after, gap):
    content, signature = f"time\n{before}\n{after}\n", Signature(timing=Timing(unit="s"))
    with pytest.raises(DataError, match=r"row 2.*dates or numbers") as refusal:
        fit_to(read(content), signature)
    advised = re.search(r"--time-format '(.*?)'", str(refusal.value))[1]
    assert fit_to(read(content, time_format=advised), signature).gaps().tolist() == [gap]
    of_numbers = Signature(timing=Timing())
    assert fit_to(read(content, time_scale=1), of_numbers).columns["time"][0] == float(before)


def test_date_and_time_may_be_two_columns(read):
    events = read("Day,Clock\n2024-02-01,03:04:05.25\n", time=["day", "clock"])
    assert events.columns["time"].tolist() == [MOMENT]


@pytest.mark.parametrize(
    ("written", "layout"),
    [("01/02/2024 03:04:05.25", "%d/%m/%Y %H:%M:%S.%f"), ("240201 030405.250", "%y%m%d %H%M%S%.f")],
)
def test_other_layouts_need_the_format(read, written, layout):
    with pytest.raises(DataError, match=r"row 2.*--time-format"):
        read(f"time\n{written}\n")
    assert read(f"time\n{written}\n", time_format=layout).columns["time"].tolist() == [MOMENT]


def test_offsets_order_events_across_the_end_of_daylight_saving(read):
    events = read("time,type\n2023-11-05T01:10:00-05:00,1\n2023-11-05T01:50:00-04:00,0\n")
    assert events.columns["type"].tolist() == [0, 1]
    assert events.gaps().tolist() == [20 * 60]


@pytest.mark.parametrize("stem", ["2024-02-01T03:04:05.00000000", "170675664500000000"])
def test_nanoseconds_order_events_that_float64_cannot_tell_apart(read, stem):
    assert read(f"time,type\n{stem}2,1\n{stem}1,0\n").columns["type"].tolist() == [0, 1]


def test_historical_dates_do_not_wrap_around(read):
    basel = datetime(1356, 10, 18, 22, 0, 0, 500_000, timezone.utc).timestamp()
    assert read("time\n1356-10-18 22:00:00.5\n").columns["time"].tolist() == [basel]
    with pytest.raises(DataError, match="outside the years"):
        read("time\n1356-10-18 22:00:00.500000000\n")


@pytest.mark.parametrize("second", ["2024-02-30T00:00:00Z", "2024-02-02T00:00:00", "1706756645"])
def test_an_impossible_date_or_a_change_of_layout_is_refused(read, second):
    with pytest.raises(DataError, match="row 3"):
        read(f"time\n2024-02-01T00:00:00Z\n{second}\n")


def test_the_scale_multiplies_times_and_gaps(read):
    assert read("time\n1500\n", time_scale=1e-3).columns["time"].tolist() == [1.5]
    assert read("gap\n2\n", time_scale=60).columns["gap"].tolist() == [120]


def test_an_unusable_format_is_refused(read):
    with pytest.raises(DataError, match="--time-format"):
        read("time\n12\n", time_format="%H")
