"""The time that an event takes."""

from collections.abc import Callable, Iterator
from time import perf_counter_ns
from typing import Any

import numpy as np

from edgessm.errors import StateError
from edgessm.harness.stream import Stream
from edgessm.runtime import Engine

BLOCK_EVENTS = 64


def step_latencies_us(engine: Engine, stream: Stream, seconds: float) -> np.ndarray:
    """The time of each `session.step`, back to back, until the stream or the time is up."""
    step, latencies_ns = engine.session().step, []
    for columns in _blocks(stream, seconds):
        rows = zip(*(list(x) if x.ndim > 1 else x.tolist() for x in columns.values()), strict=True)
        for event in [dict(zip(columns, row, strict=True)) for row in rows]:
            latencies_ns.append(_time_ns(step, event))
    return _after_warm_up(np.array(latencies_ns) / 1e3)


def run_latency_us(engine: Engine, stream: Stream, seconds: float, block_events: int) -> float:
    """The median time per event of `session.run` on blocks of events."""
    run = engine.session().run
    per_event_ns = [
        _time_ns(run, columns) / len(next(iter(columns.values())))
        for columns in _blocks(stream, seconds, block_events)
    ]
    return float(np.median(per_event_ns)) / 1e3


def _blocks(stream: Stream, seconds: float, size: int = BLOCK_EVENTS) -> Iterator[dict[str, Any]]:
    deadline_ns = perf_counter_ns() + seconds * 1e9
    for chunk in stream.chunks(size):
        yield chunk.columns
        if perf_counter_ns() > deadline_ns:
            return


def _time_ns(function: Callable[..., object], arguments: dict[str, Any]) -> int:
    started_ns = perf_counter_ns()
    try:  # noqa: SIM105, since `suppress` would be timed too
        function(**arguments)
    except StateError:  # the check of the outputs reports it
        pass
    return perf_counter_ns() - started_ns


def _after_warm_up(latencies: np.ndarray) -> np.ndarray:
    return latencies[len(latencies) // 10 :]
