"""The two clocks of an event: around the call in Python, and around the step in C."""

from abc import ABC, abstractmethod
from time import perf_counter_ns
from typing import Any

import numpy as np

from edgessm.errors import BundleError, EventError
from edgessm.harness.stream import Chunk
from edgessm.runtime import Engine
from edgessm.runtime.engine import width
from edgessm.runtime.native import NativeEngine, event_records


class Stopwatch(ABC):
    """Times a session of its own. With `empty`, it times a step that does nothing."""

    def __init__(self, engine: Engine, empty: bool = False) -> None:
        self._session, self._empty = engine.session(), empty

    def load(self, chunk: Chunk) -> None:
        """Get events ready, off the clock."""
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
