"""The parts of a benchmark, each given its share of the time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np

from edgessm.bundle import open_bundle
from edgessm.data import simulate
from edgessm.errors import BundleError, DataError, EdgessmError
from edgessm.harness.bench.energy import Energy, measure_energy
from edgessm.harness.bench.pacing import IdleEmulator, Pace, PacedLatency, paced_latency
from edgessm.measure.latency import (
    Latency,
    NativeStopwatch,
    PythonStopwatch,
    Stopwatch,
    back_to_back_us,
    timed_chunks,
)
from edgessm.measure.stream import Stream
from edgessm.runtime import Backend, Engine, open_engine
from edgessm.signature import Record
from edgessm.targets.board import memory_bytes
from edgessm.targets.messages import Progress, in_own_process
from edgessm.targets.meters import Meter, MeterError

STREAM_COUNTS = (1, 16, 256)
PILOT_EVENTS, MAX_BLOCK_EVENTS = 4, 4096
FOOTPRINT_EVENTS = 16


class StepLatency(Latency):
    """Steps back to back, as seen from one side of the Python call."""

    floor_us: float  # the median of an empty step, which every figure includes
    paced: PacedLatency | None


class Throughput(Record):
    streams: int
    events_per_s: float  # of all streams together
    round_us: float  # the median of `Streams.step`


class Footprint(Record):
    """Resident memory of the host. A GPU's own is not counted."""

    peak_bytes: int  # of a Python process that loads the bundle and steps one stream
    engine_bytes: int  # of those, what came after importing the back end's libraries


@dataclass
class BenchmarkRunner:
    """An engine with its events, and a note of each part that could not be measured."""

    engine: Engine
    stream: Stream
    seconds: float
    pace: Pace | None
    on_progress: Progress
    not_measured: dict[str, str] = field(default_factory=dict)

    @cached_property
    def pilot_us(self) -> float:
        """A rough latency from a few events, to size the measurements by."""
        stopwatch = PythonStopwatch(self.engine)
        return float(back_to_back_us(stopwatch, self.stream, 0, PILOT_EVENTS).min())

    @property
    def block_events(self) -> int:
        """Enough for a tenth of `seconds`. Blocks are long, since each starts with cold caches."""
        return int(np.clip(self.seconds * 1e5 / self.pilot_us, PILOT_EVENTS, MAX_BLOCK_EVENTS))

    def timed(self, kind: type[Stopwatch], where: str, seconds: float) -> StepLatency:
        stopwatch, paced = kind(self.engine), None
        self.on_progress(f"timing steps {where}")
        steps_us = back_to_back_us(stopwatch, self.stream, seconds, self.block_events)
        empty_us = back_to_back_us(kind(self.engine, empty=True), self.stream, 0, 1024)
        if self.pace:
            self.on_progress(f"timing paced events {where}")
            paced = paced_latency(
                kind(self.engine), self.stream, self.pace, seconds, IdleEmulator()
            )
        return StepLatency(**dict(Latency.of(steps_us)), floor_us=np.median(empty_us), paced=paced)

    def timed_in_c(self) -> StepLatency | None:
        try:
            return self.timed(NativeStopwatch, "in C", self.seconds / 2)
        except BundleError as error:
            self.not_measured["native"] = str(error)
            return None

    def run_us(self) -> float:
        """The median time per event of `session.run` on blocks of events."""
        session, per_event_us = self.engine.session(), []
        for chunk in timed_chunks(self.stream, self.seconds / 4, self.block_events):
            if chunk.afresh:
                session.reset()
            per_event_us.append(_time_us(session.run, chunk.columns) / (chunk.stop - chunk.start))
        return float(np.median(per_event_us))

    def throughput(self, count: int) -> Throughput:
        """`count` streams each take the next event in one call."""
        streams, rounds_us = self.engine.streams(count), []
        for chunk in timed_chunks(self.stream, self.seconds / 10, 1):
            if chunk.afresh:
                streams.reset()
            columns = {name: x.repeat(count, axis=0) for name, x in chunk.columns.items()}
            rounds_us.append(_time_us(streams.step, columns))
        round_us = float(np.median(rounds_us))
        return Throughput(streams=count, events_per_s=count / round_us * 1e6, round_us=round_us)

    def stream_counts(self, asked: Sequence[int] | None) -> Sequence[int]:
        """By default, only the counts for which one step of all streams fits in `seconds`."""
        if asked is None:
            affordable = max(self.seconds * 1e6 / self.pilot_us, 1)
            return [count for count in STREAM_COUNTS if count <= affordable]
        for count in asked:
            if not 1 <= count * max(self.engine.state_bytes, 1024) <= 1 << 32:
                raise EdgessmError(f"--streams {count}: pass 1 or more, with states within 4 GiB.")
        return asked

    def memory(self, backend: str) -> Footprint | None:
        self.on_progress("measuring memory")
        if not (memory := footprint(self.engine.folder, backend)):
            self.not_measured["memory"] = "It is read from Linux's /proc."
        return memory

    def energy(self, meter: Meter, correct: float | None) -> Energy | None:
        """`correct` is the correct predictions per event. A failing meter loses only the energy."""
        self.on_progress(f"measuring energy with {meter.name}")
        kind = PythonStopwatch if "native" in self.not_measured else NativeStopwatch
        chunks = self.stream.chunks(self.block_events)
        try:
            return measure_energy(meter, kind(self.engine), chunks, self.seconds / 4, correct)
        except (MeterError, DataError) as error:
            self.not_measured["energy"] = f"{meter.name}: {error}"
            return None


def footprint(bundle: Path, backend: str) -> Footprint | None:
    """From a new process, since this one's peak includes its earlier work. None outside Linux."""
    if not Path("/proc/self/status").exists():
        return None
    return Footprint(**in_own_process(_measure_footprint, str(bundle), backend))


def _measure_footprint(bundle: str, backend: str) -> dict[str, int]:
    Backend.parse(backend).engine_class()  # its libraries do not count as the engine's
    signature = open_bundle(Path(bundle)).signature
    columns = simulate(signature, FOOTPRINT_EVENTS).inputs(signature)
    before_bytes = memory_bytes("VmRSS")
    session = open_engine(bundle, backend).session()
    for at in range(FOOTPRINT_EVENTS):
        session.step(**{name: x[at] for name, x in columns.items()})
    peak_bytes = memory_bytes("VmHWM")
    return {"peak_bytes": peak_bytes, "engine_bytes": peak_bytes - before_bytes}


def _time_us(function: Callable[..., object], arguments: dict[str, Any]) -> float:
    started_ns = perf_counter_ns()
    function(**arguments)
    return (perf_counter_ns() - started_ns) / 1e3
