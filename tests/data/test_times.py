from datetime import datetime, timezone

import pytest

from edgessm.errors import DataError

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
    ],
)
def test_dates_become_unix_seconds(read, written):
    events = read(f"time;type\n{written};a\n")
    assert (events.columns["time"].tolist(), events.time_unit) == ([MOMENT], "s")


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
