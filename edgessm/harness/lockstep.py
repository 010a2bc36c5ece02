"""Two sessions through the same stream, each in its own thread, with their states along the way."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from edgessm.harness.stream import Chunk, Stream
from edgessm.harness.tracking import CHUNK_VALUES, CHUNKS_AHEAD, run_chunk
from edgessm.runtime import Session
from edgessm.runtime.engine import Outputs, width

MOST_CHUNK_EVENTS = 4096
FEWEST_CHUNK_EVENTS = 16


class Side(NamedTuple):
    outputs: Outputs
    state: np.ndarray  # after the chunk


class Stride(NamedTuple):
    """One chunk, and what each session made of it."""

    chunk: Chunk
    following: Chunk | None  # None at the end of the stream, and before a reset
    engine: Side
    twin: Side


def strides(
    engine: Session, twin: Session, stream: Stream, cuts: Sequence[int]
) -> Iterator[Stride]:
    """Only a few chunks are in memory at once, however long the stream is."""
    size = CHUNK_VALUES // width(engine.engine.outputs)
    size = min(max(size, FEWEST_CHUNK_EVENTS), MOST_CHUNK_EVENTS)
    pending: deque[tuple[Chunk, Future[Side], Future[Side]]] = deque()

    def oldest() -> Stride:
        chunk, ours, theirs = pending.popleft()
        following = pending[0][0] if pending and not pending[0][0].afresh else None
        return Stride(chunk, following, ours.result(), theirs.result())

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for chunk in stream.chunks(size, cuts):
            jobs = first.submit(_take, engine, chunk), second.submit(_take, twin, chunk)
            pending.append((chunk, *jobs))
            if len(pending) > CHUNKS_AHEAD:
                yield oldest()
        while pending:
            yield oldest()


def _take(session: Session, chunk: Chunk) -> Side:
    return Side(run_chunk(session, chunk), session.state.copy())
