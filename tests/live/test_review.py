"""A live stream with a wrong key, another unit of time, or values that overflow."""

import numpy as np
import pytest

import edgessm
from edgessm.data import Columns
from edgessm.errors import DataError
from edgessm.live import run_live
from edgessm.live.review import Review
from edgessm.signature import FileOptions, Timing

UNIX = 1.7e9


@pytest.fixture
def trained(live, monkeypatch):
    """Change what the bundle remembers of its training."""

    def change(**facts):
        engine = edgessm.load(live.bundle)
        engine.signature = engine.signature.model_copy(update=facts)
        monkeypatch.setattr(run_live, "open_engine", lambda *_: engine)

    return change


def lines(times, **columns):
    return [{"time": time, "type": "open"} | columns for time in times]


def surprises(rows):
    return [row["surprise"] for row in rows]


@pytest.mark.parametrize("history", [256, 0])
def test_a_run_carries_on_with_the_advised_scale(live, trained, history):
    trained(timing=Timing(typical_gap=0.9))
    live.append(lines(range(0, 4000, 1000)))  # too few to judge
    live.run(state=live.state, history=history)
    live.append(lines(range(4000, 200_000, 1000)))
    with pytest.raises(DataError, match="--time-scale"):
        live.run(state=live.state)
    rows = live.run(state=live.state, columns=Columns(time_scale=0.001))
    assert len(rows) == 200 and not live.told("refused")
    assert any("disregard them" in notice.message for notice in live.notices)
    if history:
        assert surprises(rows[4:]) == pytest.approx(
            surprises(live.as_a_file(lines(range(200))))[4:]
        )


def test_milliseconds_from_the_middle_are_refused_until_the_scale_is_given(live):
    seconds = UNIX + np.arange(30)
    live.append(lines([*seconds[:10], 1000 * seconds[10], *seconds[11:20], 1000 * seconds[20]]))
    live.run(state=live.state)
    assert [(x.line, "Unix milliseconds" in x.message) for x in live.notices] == [
        (11, True),
        (21, True),
    ]
    live.append(lines(1000 * seconds[21:]))
    rows = live.run(state=live.state, columns=Columns(time_scale=0.001))
    expected = live.as_a_file(lines(np.delete(seconds, [10, 20])))
    assert surprises(rows) == pytest.approx(surprises(expected)) and len(live.notices) == 2


def test_milliseconds_from_the_start_end_the_run_before_a_line_is_lost(live):
    live.append(lines(1000 * (UNIX + np.arange(3))))
    with pytest.raises(DataError, match=r"milliseconds.*--time-scale 0.001"):
        live.run(state=live.state)
    assert len(live.run(state=live.state, columns=Columns(time_scale=0.001))) == 3


def test_a_key_under_another_name_ends_the_run_at_its_first_line(live, trained):
    trained(file_options=FileOptions(key="machine"))
    live.append(lines([1], host="a") + lines([0], host="b"))
    with pytest.raises(DataError, match=r"key 'machine'.*'host'"):
        live.run(40, state=live.state)
    assert live.rows() == []
    assert len(live.run(state=live.state, columns=Columns(key="host"))) == 2
    assert len(live.run(columns=Columns(key="none"))) == 1


def test_a_row_counter_is_no_key(live):
    live.append(line | {"Sequence": at} for at, line in enumerate(lines(range(150))))
    with pytest.raises(DataError, match="'Sequence' seems to count the rows"):
        live.run(2000, follow=True)
    rows = live.run(columns=Columns(key="none"))
    assert surprises(rows) == surprises(live.as_a_file(lines(range(150))))


def test_minutes_for_seconds_are_remarked_on(live, trained):
    trained(timing=Timing(typical_gap=60))
    live.append(lines(range(150)))
    assert len(live.run()) == 150
    assert ["minutes for seconds" in notice.message for notice in live.notices] == [True]


def test_alarms_far_above_their_rate_are_remarked_on_once(int8_bundle):
    notices, random = [], np.random.default_rng(0)
    review = Review(edgessm.load(int8_bundle), notices.append, has_checked_unit=True)
    for power, told in [(1, 0), (10, 1)]:  # from 1% of alarms to 63%
        for _ in range(100):
            review.watch({"anomaly": random.random(50) ** power})
        assert len(notices) == told
    assert "another unit of time" in notices[0].message


def test_a_time_of_day_beside_a_date_ends_the_run(live):
    live.log.write_text("Date,time,type\n2024-05-03,235940,open\n2024-05-04,000000,open\n")
    with pytest.raises(DataError, match=r"'time' seems to be a time of day.*Date"):
        live.run()
    columns = Columns(time=["Date", "time"], time_format="%Y-%m-%d %H%M%S")
    dates = lines(["2024-05-03 23:59:40", "2024-05-04 00:00:00"])
    assert surprises(live.run(columns=columns)) == surprises(live.as_a_file(dates))
