import time

import pytest

from edgessm import EdgessmError
from edgessm.targets.meters import find_meter, log
from edgessm.targets.meters.log import read_log

START_S = 1_700_000_000  # 2023-11-14 22:13:20 UTC


def write(path, header, row, count=12):
    path.write_text("\n".join([header, *map(row, range(count))]) + "\n", encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("time,power_w", lambda s: f"{START_S + s},{2 + s / 2}"),
        ("Timestamp (ms),Power [mW]", lambda s: f"{(START_S + s) * 1000},{2000 + s * 500}"),
        ("time,voltage_v,Current (µA)", lambda s: f"{START_S + s},5,{400_000 + s * 100_000}"),
        ("time,energy_j", lambda s: f"{START_S + s},{900 + 2 * s + s * s / 4}"),
        (
            "Bench supply\n\nTime (s);Power (W)",
            lambda s: f"2023-11-14T23:13:{20 + s}+01:00;{2 + s / 2}".replace(".", ","),
        ),
    ],
)
def test_every_form_of_a_ramp_has_the_same_mean(header, row, tmp_path):
    trace = read_log(write(tmp_path / "meter.csv", header, row))
    assert trace.watts(START_S + 2, START_S + 10) == pytest.approx(2 + 6 / 2)


def test_a_row_that_is_half_written_is_not_read(tmp_path):
    path = write(tmp_path / "meter.csv", "time,power_w", lambda s: f"{START_S + s},12.5")
    path.write_text(path.read_text() + f"{START_S + 12},1")
    assert read_log(path).joules[-1] == 12.5 * 11


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("time,power", lambda s: f"{s},1", "needs time, and power_w"),
        ("time,power_w,watts", lambda s: f"{s},1,1", "two power columns"),
        ("time,power_w,power_w", lambda s: f"{s},1,1", "two power columns"),
        ("time,power_w", lambda s: f"{s // 2},1", "row 3: .* is not after"),
        ("time,power_w", lambda s: f"{s},{3 - s}", "row 6: .* is negative"),
        ("time,power_w", lambda s: f"{s},OL", "row 2: 'OL'"),
        ("time,energy_j", lambda s: f"{s},{s % 5}", "went back"),
        ("time,power_w", lambda s: f"{s},1", "before this machine's time. Start the logger"),
    ],
)
def test_a_doubtful_log_is_refused_before_the_measurement(header, row, message, tmp_path):
    with pytest.raises(EdgessmError, match=message):
        find_meter("cpu", log=write(tmp_path / "meter.csv", header, row))


def test_the_log_is_awaited_until_it_passes_the_work(tmp_path, monkeypatch):
    now_s = time.time()

    def flush(count):
        return write(tmp_path / "log.csv", "time,watts", lambda s: f"{now_s - 9 + s},3", count)

    meter = find_meter("gpu", log=flush(8))
    monkeypatch.setattr(log.time, "sleep", lambda seconds: flush(600))
    assert meter.record(lambda: None).watts(now_s - 4, now_s) == pytest.approx(3)

    flush(8)
    monkeypatch.setattr(log, "MAX_LAG_S", -1)
    with pytest.raises(EdgessmError, match="stopped growing"):
        meter.record(lambda: None)
