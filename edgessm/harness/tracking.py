"""How closely sessions follow a reference, each carrying its own state."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from edgessm.bundle import Manifest
from edgessm.harness.stream import Chunk, Stream
from edgessm.meaning import Meaning
from edgessm.runtime.engine import width
from edgessm.runtime.finite import run_through

CHUNK_VALUES = 1 << 18  # of output
FEWEST_CHUNK_EVENTS = 16
CHUNKS_AHEAD = 8
# An output that hardly varies is judged against this share of its size instead.
SMALLEST_SPREAD = 1e-3

Result = TypeVar("Result")


class Runner(Protocol):
    def run(self, **columns: Any) -> dict[str, np.ndarray]: ...

    def reset(self) -> None: ...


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

    meaning: Meaning
    whole: dict[str, ErrorMeter] = field(default_factory=lambda: defaultdict(ErrorMeter))
    last_tenth: dict[str, ErrorMeter] = field(default_factory=lambda: defaultdict(ErrorMeter))

    def worst(self) -> dict[str, float]:
        return {name: max(m.error, self.last_tenth[name].error) for name, m in self.whole.items()}

    def add(
        self, actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], late_from: int
    ) -> None:
        for name in self.meaning.predictions(expected):
            self.whole[name].add(actual[name], expected[name])
            self.last_tenth[name].add(actual[name][late_from:], expected[name][late_from:])


def track(
    reference: Runner, runners: Sequence[Runner], stream: Stream, manifest: Manifest
) -> list[Errors]:
    """Run all through the stream. They give the outputs of `manifest`."""
    results = [Errors(manifest.meaning) for _ in runners]
    last_tenth = stream.length - math.ceil(stream.length / 10)
    takers = [partial(run_chunk, runner) for runner in (reference, *runners)]
    chunks = stream.chunks(chunk_events(width(manifest.outputs["step"]), most=8192))
    for chunk, (expected, *actual) in side_by_side(takers, chunks):
        for errors, outputs in zip(results, actual, strict=True):
            errors.add(outputs, expected, max(last_tenth - chunk.start, 0))
    return results


def chunk_events(width: int, most: int) -> int:
    return min(max(CHUNK_VALUES // width, FEWEST_CHUNK_EVENTS), most)


def side_by_side(
    takers: Sequence[Callable[[Chunk], Result]], chunks: Iterable[Chunk]
) -> Iterator[tuple[Chunk, list[Result]]]:
    """Each taker has its own thread. Only a few chunks are in memory at once."""
    pending: deque[tuple[Chunk, list[Future[Result]]]] = deque()

    def until(left: int) -> Iterator[tuple[Chunk, list[Result]]]:
        while len(pending) > left:
            chunk, jobs = pending.popleft()
            yield chunk, [job.result() for job in jobs]

    with ExitStack() as stack:
        threads = [(stack.enter_context(ThreadPoolExecutor(1)), take) for take in takers]
        for chunk in chunks:
            pending.append((chunk, [thread.submit(take, chunk) for thread, take in threads]))
            yield from until(CHUNKS_AHEAD)
        yield from until(0)


def run_chunk(runner: Runner, chunk: Chunk) -> dict[str, np.ndarray]:
    if chunk.afresh:
        runner.reset()
    return run_through(runner, chunk.columns)
