"""Two sessions through the same stream, each in its own thread, with their states along the way."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from edgessm.harness.stream import Chunk, Stream
from edgessm.harness.tracking import chunk_events, run_chunk, side_by_side
from edgessm.runtime import Session
from edgessm.runtime.engine import Outputs, width

MOST_CHUNK_EVENTS = 4096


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
    chunks = stream.chunks(chunk_events(width(engine.engine.outputs), MOST_CHUNK_EVENTS), cuts)
    taken = side_by_side([partial(_take, engine), partial(_take, twin)], chunks)
    chunk, sides = next(taken)
    for following, following_sides in taken:
        yield Stride(chunk, None if following.afresh else following, *sides)
        chunk, sides = following, following_sides
    yield Stride(chunk, None, *sides)


def _take(session: Session, chunk: Chunk) -> Side:
    return Side(run_chunk(session, chunk), session.state.copy())
