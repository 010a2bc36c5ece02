"""The latency of single steps, timed around the call in Python or around the step in C."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from time import perf_counter, perf_counter_ns
from typing import Any

import numpy as np

from edgessm.errors import BundleError, EventError, StateError
from edgessm.measure.stream import Chunk, Stream
from edgessm.runtime import Engine
from edgessm.runtime.native import NativeEngine, event_records
from edgessm.runtime.rows import width
from edgessm.signature import Record

BLOCK_EVENTS = 64
MAX_TIMED_EVENTS = 20_000_000  # since every event's time is kept


class Latency(Record):
    events: int
    p50_us: float
    p95_us: float
    p99_us: float
    p99_9_us: float | None  # None: under 1,000 events
    max_us: float

    @staticmethod
    def of(latencies_us: np.ndarray) -> "Latency":
        p50, p95, p99, p99_9, highest = np.percentile(latencies_us, [50, 95, 99, 99.9, 100])
        return Latency(
            events=len(latencies_us),
            p50_us=p50,
            p95_us=p95,
            p99_us=p99,
            p99_9_us=p99_9 if len(latencies_us) >= 1000 else None,
            max_us=highest,
        )


class Stopwatch(ABC):
    """Times a session of its own. With `empty`, it times a step that does nothing."""

    def __init__(self, engine: Engine, empty: bool = False) -> None:
        self._session, self._empty = engine.session(), empty

    def load(self, chunk: Chunk) -> None:
        """Get events ready, outside the timing."""
        if chunk.afresh:
            self._session.reset()
        self._prepare(chunk)

    @abstractmethod
    def _prepare(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def time_ns(self, which: slice = slice(None)) -> np.ndarray:
        """Step through loaded events, and give the time of each."""


class PythonStopwatch(Stopwatch):
    tolerated: tuple[type[Exception], ...] = ()

    def _prepare(self, chunk: Chunk) -> None:
        columns = chunk.columns
        rows = zip(*(list(x) if x.ndim > 1 else x.tolist() for x in columns.values()), strict=True)
        self._events = [dict(zip(columns, row, strict=True)) for row in rows]

    def time_ns(self, which: slice = slice(None)) -> np.ndarray:
        step: Any = _do_nothing if self._empty else self._session.step
        latencies_ns = []
        for event in self._events[which]:
            started_ns = perf_counter_ns()
            try:  # noqa: SIM105, since `suppress` would be timed too
                step(**event)
            except self.tolerated:
                pass
            latencies_ns.append(perf_counter_ns() - started_ns)
        return np.array(latencies_ns)


def _do_nothing(**event: Any) -> None:
    pass


class NativeStopwatch(Stopwatch):
    def __init__(self, engine: Engine, empty: bool = False) -> None:
        if not isinstance(engine, NativeEngine):
            raise BundleError(f"The {engine.backend} back end is called only from Python.")
        super().__init__(engine, empty)
        self._engine, self._row = engine, np.empty(width(engine.outputs), np.float32)
        try:
            self._time_steps = engine.function("time_steps")
        except AttributeError:
            raise BundleError("This bundle's library has no clock. Export it again.") from None

    def _prepare(self, chunk: Chunk) -> None:
        count = chunk.stop - chunk.start
        self._events = event_records(self._engine.signature, chunk.columns, count)

    def time_ns(self, which: slice = slice(None)) -> np.ndarray:
        engine, events = self._engine, self._events[which]
        latencies_ns = np.empty(len(events), np.int64)
        arrays = map(engine.pointer, (self._session.state, events, self._row, latencies_ns))
        if status := self._time_steps(engine.model, *arrays, len(events), self._empty):
            reason = engine.ffi.string(engine.function("explain")(status)).decode()
            raise EventError(f"An event was refused: {reason}.")
        return latencies_ns


def step_latencies_us(engine: Engine, stream: Stream, seconds: float) -> np.ndarray:
    """The time of each `session.step`, until the stream or the time is up."""
    stopwatch = PythonStopwatch(engine)
    stopwatch.tolerated = (StateError,)  # the check of the outputs reports it
    return back_to_back_us(stopwatch, stream, seconds, BLOCK_EVENTS)


def back_to_back_us(
    stopwatch: Stopwatch, stream: Stream, seconds: float, block_events: int
) -> np.ndarray:
    """The time of each step, but for the first tenth, which warms up."""
    blocks_ns, count = [], 0
    for chunk in timed_chunks(stream, seconds, block_events):
        stopwatch.load(chunk)
        blocks_ns.append(stopwatch.time_ns())
        if (count := count + len(blocks_ns[-1])) >= MAX_TIMED_EVENTS:
            break
    return np.concatenate(blocks_ns)[count // 10 :] / 1e3


def timed_chunks(stream: Stream, seconds: float, max_events: int) -> Iterator[Chunk]:
    """At least one chunk, and more until the time is up."""
    deadline_s = perf_counter() + seconds
    for chunk in stream.chunks(max_events):
        yield chunk
        if perf_counter() > deadline_s:
            return
