"""How closely sessions follow a reference, each carrying its own state."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from edgessm.bundle import Manifest
from edgessm.harness.error import Errors
from edgessm.harness.stream import Chunk, Stream
from edgessm.runtime.engine import width
from edgessm.runtime.rows import run_through

CHUNK_VALUES = 1 << 18  # of output
FEWEST_CHUNK_EVENTS = 16
CHUNKS_AHEAD = 8

Result = TypeVar("Result")


class Runner(Protocol):
    def run(self, **columns: Any) -> dict[str, np.ndarray]: ...

    def reset(self) -> None: ...


def track(
    reference: Runner, runners: Sequence[Runner], stream: Stream, manifest: Manifest
) -> list[Errors]:
    """Run all through the stream. They give the outputs of `manifest`."""
    results = [Errors(manifest, stream.length) for _ in runners]
    takers = [partial(run_chunk, runner) for runner in (reference, *runners)]
    chunks = stream.chunks(chunk_events(width(manifest.outputs["step"]), most=8192))
    for _, (expected, *actual) in side_by_side(takers, chunks):
        for errors, outputs in zip(results, actual, strict=True):
            errors.add(outputs, expected)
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
