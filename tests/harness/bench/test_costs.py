"""The arithmetic of latency and energy, on clocks and sensors whose readings are given."""

from types import SimpleNamespace

import numpy as np
import pytest

from edgessm import EdgessmError
from edgessm.harness.bench.energy import PowerWindow, summarize
from edgessm.harness.bench.pacing import Pace, paced_latency
from edgessm.measure.latency import Latency
from edgessm.measure.stream import Stream
from edgessm.signature import Timing
from edgessm.targets.meters import Trace

METER = SimpleNamespace(name="bench supply", rails=("all",))


class Scripted:
    """A stopwatch whose steps take as long as their events say."""

    def load(self, chunk):
        self.steps_ns = chunk.columns["step_ns"]

    def time_ns(self, which):
        return self.steps_ns[which]


def stream_of(gaps_s, steps_ns):
    columns = {"gap": np.asarray(gaps_s, float), "step_ns": np.asarray(steps_ns)}
    return Stream(columns, len(gaps_s), np.empty(0, int))


def test_paced_latency_is_that_of_a_queue_in_absolute_time():
    random = np.random.default_rng(0)
    gaps_s, steps_ns = random.exponential(1e-3, 2000), random.integers(200_000, 1_200_000, 2000)
    free_s, expected_us, idles_s = 0.0, [], []
    for arrival_s, step_ns in zip(np.cumsum(gaps_s), steps_ns, strict=True):
        idles_s.append(max(arrival_s - free_s, 0))
        free_s = max(free_s, arrival_s) + step_ns / 1e9
        expected_us.append((free_s - arrival_s) * 1e6)

    stream, pauses_s = stream_of(gaps_s, steps_ns), []
    pace = Pace.choose(stream, Timing(unit="s"), own_gaps=True, rate_hz=None)
    result = paced_latency(Scripted(), stream, pace, 3600, pauses_s.append)
    assert (result.p50_us, result.p99_9_us, result.max_us) == pytest.approx(
        np.percentile(expected_us, [50, 99.9, 100])
    )
    assert pauses_s == pytest.approx(idles_s, abs=1e-12)
    assert result.cold_share == np.mean(np.array(idles_s) >= 1e-3)
    assert result.load == pytest.approx(0.7, abs=0.03)


def test_an_engine_that_is_too_slow_falls_ever_further_behind():
    stream = stream_of([9] * 100, [3_000_000] * 100)
    result = paced_latency(Scripted(), stream, Pace(rate_hz=500), 3600, lambda idle_s: None)
    assert (result.load, result.max_us, result.step_p50_us) == pytest.approx((1.5, 102_000, 3000))


def test_own_gaps_are_stretched_to_a_rate_or_must_be_seconds():
    stream = stream_of([1, 7], [0, 0])
    pace = Pace.choose(stream, Timing(), own_gaps=True, rate_hz=100)
    assert pace.gaps_s(next(stream.chunks(2))) == pytest.approx([0.0025, 0.0175])
    with pytest.raises(EdgessmError, match="Add --rate"):
        Pace.choose(stream, Timing(), own_gaps=True, rate_hz=None)
    with pytest.raises(EdgessmError, match="Use --rate alone"):
        Pace.choose(stream, None, own_gaps=True, rate_hz=None)


def test_a_percentile_needs_enough_events():
    assert Latency.of(np.arange(999.0)).p99_9_us is None
    assert Latency.of(np.arange(1001.0)).p99_9_us == pytest.approx(999)


def energy_of(watts_by_second, correct_per_event):
    """Rest in even seconds, and 1,000 events in 0.8 s of each odd one."""
    times_s = np.arange(len(watts_by_second) * 100) / 100
    trace = Trace.of_power(times_s, np.repeat(watts_by_second, 100))
    windows = [
        PowerWindow(at + 0.1, at + 0.9, 1000 * (at % 2)) for at in range(len(watts_by_second))
    ]
    pairs = list(zip(windows[::2], windows[1::2], strict=True))
    return summarize(METER, trace, pairs, correct_per_event)


def test_energy_with_and_without_a_rising_idle_power():
    energy = energy_of([4, 9, 5, 10, 6, 16], correct_per_event=0.25)
    assert dict(energy.per_event_j) == pytest.approx(
        {"median": 8e-3, "lowest": 7.2e-3, "highest": 12.8e-3}
    )
    assert energy.per_event_above_idle_j.median == pytest.approx(4e-3)
    assert energy.per_correct_j.median == pytest.approx(32e-3)
    assert energy.per_correct_above_idle_j.highest == pytest.approx(32e-3)


def test_a_load_that_vanishes_in_the_noise_is_not_a_figure():
    energy = energy_of([4, 4.1, 4.1, 4, 4, 4.2], correct_per_event=0)
    assert energy.per_event_j.median == pytest.approx(4.1 * 0.8e-3)
    assert energy.per_event_above_idle_j is energy.per_correct_j is None
