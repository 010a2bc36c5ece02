"""The parts of a benchmark, each given its share of the time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from edgessm.errors import BundleError, DataError, EdgessmError
from edgessm.harness.bench.energy import Energy, measure_energy
from edgessm.harness.bench.footprint import Footprint, footprint
from edgessm.harness.bench.pacing import Pace, Paced, Silence, paced_latency
from edgessm.measure import latency
from edgessm.measure.latency import Latency, NativeStopwatch, PythonStopwatch, Stopwatch
from edgessm.measure.stream import Stream
from edgessm.runtime import Engine
from edgessm.targets.messages import Progress
from edgessm.targets.meters import Meter, MeterError

STREAM_COUNTS = (1, 16, 256)


class Timed(Latency):
    """Steps back to back, as seen from one side of the Python call."""

    floor_us: float  # the median of an empty step, which every figure includes
    paced: Paced | None


@dataclass
class Rig:
    """An engine with its events, and a note of each part that could not be measured."""

    engine: Engine
    stream: Stream
    seconds: float
    pace: Pace | None
    on_progress: Progress
    not_measured: dict[str, str] = field(default_factory=dict)

    @cached_property
    def pilot_us(self) -> float:
        return latency.pilot_latency_us(self.engine, self.stream)

    @property
    def block_events(self) -> int:
        return latency.block_events_for(self.pilot_us, self.seconds)

    def timed(self, kind: type[Stopwatch], where: str, seconds: float) -> Timed:
        stopwatch, paced = kind(self.engine), None
        self.on_progress(f"timing steps {where}")
        steps_us = latency.back_to_back_us(stopwatch, self.stream, seconds, self.block_events)
        empty_us = latency.back_to_back_us(kind(self.engine, empty=True), self.stream, 0, 1024)
        if self.pace:
            self.on_progress(f"timing paced events {where}")
            paced = paced_latency(kind(self.engine), self.stream, self.pace, seconds, Silence())
        return Timed(**dict(Latency.of(steps_us)), floor_us=np.median(empty_us), paced=paced)

    def timed_in_c(self) -> Timed | None:
        try:
            return self.timed(NativeStopwatch, "in C", self.seconds / 2)
        except BundleError as error:
            self.not_measured["native"] = str(error)
            return None

    def stream_counts(self, asked: Sequence[int] | None) -> Sequence[int]:
        """Unless asked for, a count is left out if one round of it would outlast a whole timing."""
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
        """With `correct` predictions per event. A meter that fails costs only its own figures."""
        self.on_progress(f"measuring energy with {meter.name}")
        kind = PythonStopwatch if "native" in self.not_measured else NativeStopwatch
        chunks = self.stream.chunks(self.block_events)
        try:
            return measure_energy(meter, kind(self.engine), chunks, self.seconds / 4, correct)
        except (MeterError, DataError) as error:
            self.not_measured["energy"] = f"{meter.name}: {error}"
            return None
