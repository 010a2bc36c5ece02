"""The time from an event's arrival to its answer, when events come at their own pace.

Steps are really timed, on a clock that skips long silences: a day's log takes seconds.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from edgessm.errors import EdgessmError
from edgessm.measure.latency import BLOCK_EVENTS, Latency, Stopwatch
from edgessm.measure.stream import Chunk, Stream
from edgessm.signature import Timing
from edgessm.targets.board import largest_cache_bytes

COLD_AFTER_S = 0.001
CACHE_LINE_BYTES = 64
MAX_SWEPT_BYTES = 64 << 20


class PacedLatency(Latency):
    """Latencies include the wait behind earlier events."""

    step_p50_us: float  # without that wait
    cold_share: float  # of the events, those that found the caches cold
    queued_share: float  # those that had to wait
    load: float  # the time spent stepping, over that between arrivals; from 1 up, the queue grows


@dataclass(frozen=True)
class Pace:
    rate_hz: float  # on average
    seconds_per_unit: float | None = None  # of the stream's own gaps; None: evenly spaced

    @staticmethod
    def choose(
        stream: Stream, timing: Timing | None, own_gaps: bool, rate_hz: float | None
    ) -> "Pace | None":
        """With `own_gaps` and a rate, the stream's gaps are stretched to that mean rate."""
        if rate_hz is not None and not 0 < rate_hz < math.inf:
            raise EdgessmError(f"--rate {rate_hz}: pass the events per second, such as 1000.")
        if not own_gaps:
            return None if rate_hz is None else Pace(rate_hz)
        if not timing or not (mean_gap := float(stream.columns["gap"].mean())):
            raise EdgessmError("--paced needs events with gaps between them. Use --rate alone.")
        if rate_hz is not None:
            return Pace(rate_hz, 1 / (rate_hz * mean_gap))
        if timing.unit != "s":
            raise EdgessmError(
                "This model's unit of time is not known to be the second. Add --rate, the mean "
                "number of events per second."
            )
        return Pace(1 / mean_gap, 1.0)

    def gaps_s(self, chunk: Chunk) -> list[float]:
        if self.seconds_per_unit is None:
            return [1 / self.rate_hz] * (chunk.stop - chunk.start)
        return list((chunk.columns["gap"] * self.seconds_per_unit).tolist())


class IdleEmulator:
    """Does to the processor what a pause between events would."""

    def __init__(self) -> None:
        size_bytes = min(2 * (largest_cache_bytes() or MAX_SWEPT_BYTES), MAX_SWEPT_BYTES)
        self._lines = np.ones(size_bytes, np.uint8)[::CACHE_LINE_BYTES]

    def __call__(self, idle_s: float) -> None:
        if idle_s >= COLD_AFTER_S:
            self._lines += 1  # as other programs would, push the engine out of the caches
            time.sleep(COLD_AFTER_S)
            return
        until_s = time.perf_counter() + idle_s
        while time.perf_counter() < until_s:
            pass


def paced_latency(
    stopwatch: Stopwatch,
    stream: Stream,
    pace: Pace,
    seconds: float,
    pause: Callable[[float], None],
) -> PacedLatency:
    """Serve events in order, until the stream or the time is up."""
    deadline_s, served = time.perf_counter() + seconds, []
    for event in _serve(stopwatch, stream, pace, pause):
        served.append(event)
        if time.perf_counter() > deadline_s:
            break
    gaps_s, waits_s, steps_s, idles_s = np.array(served).T
    return PacedLatency(
        **Latency.of((waits_s + steps_s) * 1e6).model_dump(),
        step_p50_us=np.median(steps_s) * 1e6,
        cold_share=np.mean(idles_s >= COLD_AFTER_S),
        queued_share=np.mean(waits_s > 0),
        load=steps_s.sum() / (gaps_s.sum() or len(gaps_s) / pace.rate_hz),
    )


def _serve(
    stopwatch: Stopwatch, stream: Stream, pace: Pace, pause: Callable[[float], None]
) -> Iterator[tuple[float, float, float, float]]:
    """Each event's gap, wait, step and the idle time before it, by Lindley's recursion."""
    backlog_s = 0.0  # the work left when the last event had arrived
    for chunk in stream.chunks(BLOCK_EVENTS):
        stopwatch.load(chunk)
        for at, gap_s in enumerate(pace.gaps_s(chunk)):
            wait_s, idle_s = max(backlog_s - gap_s, 0), max(gap_s - backlog_s, 0)
            pause(idle_s)
            step_s = stopwatch.time_ns(slice(at, at + 1)).item() / 1e9
            backlog_s = wait_s + step_s
            yield gap_s, wait_s, step_s, idle_s
