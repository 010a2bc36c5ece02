"""How closely sessions follow a reference, each carrying its own state."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from edgessm.harness.stream import Chunk, Stream
from edgessm.runtime.finite import run_through

CHUNK_VALUES = 1 << 18  # of output
CHUNKS_AHEAD = 8
FLAGS = {"restarted", "ready"}  # outputs that are not predictions
# Nor are these together. A gate may tip either way at a near-tie; the predictions show what it did.
GATE_READINGS = {"attended", "span", "risk"}
# An output that hardly varies is judged against this share of its size instead.
SMALLEST_SPREAD = 1e-3


class Runner(Protocol):
    def run(self, **columns: Any) -> dict[str, np.ndarray]: ...

    def reset(self) -> None: ...


def predictions(outputs: Collection[str]) -> list[str]:
    """The outputs that an error budget applies to."""
    others = FLAGS | GATE_READINGS if GATE_READINGS.issubset(outputs) else FLAGS
    return [name for name in outputs if name not in others]


class ErrorMeter:
    """RMS(actual − expected) over the RMS of `expected` about its mean over events."""

    def __init__(self) -> None:
        self.events = 0
        self.sums: np.ndarray | float = 0.0
        self.squares = self.squared_errors = 0.0

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        expected = expected.astype(np.float64)
        self.events += len(expected)
        with np.errstate(all="ignore"):
            self.sums += expected.sum(axis=0)
            self.squares += float(np.square(expected).sum())
            self.squared_errors += float(np.square(actual - expected).sum())

    @property
    def error(self) -> float:
        if self.squared_errors == 0:
            return 0.0
        spread = self.squares - float(np.square(self.sums).sum()) / self.events
        spread = max(spread, self.squares * SMALLEST_SPREAD**2)
        ratio = self.squared_errors / spread if spread else math.inf
        return math.sqrt(ratio) if math.isfinite(ratio) else math.inf


@dataclass
class Errors:
    """By output."""

    whole: dict[str, ErrorMeter] = field(default_factory=lambda: defaultdict(ErrorMeter))
    last_tenth: dict[str, ErrorMeter] = field(default_factory=lambda: defaultdict(ErrorMeter))

    def worst(self) -> dict[str, float]:
        return {name: max(m.error, self.last_tenth[name].error) for name, m in self.whole.items()}

    def add(
        self, actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], late_from: int
    ) -> None:
        for name in predictions(expected):
            self.whole[name].add(actual[name], expected[name])
            self.last_tenth[name].add(actual[name][late_from:], expected[name][late_from:])


def track(reference: Runner, runners: Sequence[Runner], stream: Stream, width: int) -> list[Errors]:
    """Run all through the stream, each in its own thread. Outputs have `width` values in all."""
    everyone, results = [reference, *runners], [Errors() for _ in runners]
    last_tenth = stream.length - math.ceil(stream.length / 10)
    pending: deque[tuple[int, list[Future]]] = deque()

    def collect() -> None:
        start, (expected, *actual) = pending.popleft()
        for errors, outputs in zip(results, actual, strict=True):
            errors.add(outputs.result(), expected.result(), max(last_tenth - start, 0))

    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in everyone]
        for chunk in stream.chunks(min(max(CHUNK_VALUES // width, 16), 8192)):
            jobs = [t.submit(run_chunk, r, chunk) for t, r in zip(threads, everyone, strict=True)]
            pending.append((chunk.start, jobs))
            if len(pending) > CHUNKS_AHEAD:
                collect()
        while pending:
            collect()
    return results


def run_chunk(runner: Runner, chunk: Chunk) -> dict[str, np.ndarray]:
    if chunk.afresh:
        runner.reset()
    return run_through(runner, chunk.columns)
