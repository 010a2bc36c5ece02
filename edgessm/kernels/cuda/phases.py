"""Arranges the kernels of an entry point for a GPU, where a lane is a thread.

A phase is work that threads divide among themselves without synchronizing. Phases that touch no
common memory form a stage. Threads synchronize between stages, at a barrier or between launches.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from textwrap import indent
from typing import NamedTuple

from edgessm.kernels.loops import (
    TILE,
    Access,
    Buffer,
    Kernel,
    Loop,
    Repeat,
    Routine,
    Statement,
    buffers_of,
    is_product,
    leaves,
    padded,
    size_bytes,
    written_by,
)

FOLDS = ("fold_add", "fold_fma", "fold_max")  # the routines that reduce across lanes
THREADS_PER_OUTPUT = 4  # of a matrix product
MAX_BLOCKS = 1024  # for one stream


class ByteRange(NamedTuple):
    """A range of bytes."""

    space: str
    start: int
    stop: int

    def overlaps(self, other: "ByteRange") -> bool:
        return self.space == other.space and self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class ThreadPhase:
    call: str
    reads: Sequence[ByteRange]
    writes: Sequence[ByteRange]
    threads: int = 1  # how many it can keep busy
    operations: int = 1
    has_barriers: bool = False  # so it must run in a single block

    def must_follow(self, other: "ThreadPhase") -> bool:
        pairs = [
            (self.writes, other.writes),
            (self.writes, other.reads),
            (self.reads, other.writes),
        ]
        return any(a.overlaps(b) for ours, theirs in pairs for a in ours for b in theirs)


Stage = list[ThreadPhase]


class Grid(NamedTuple):
    """One launch. A barrier works within one block, so a launch of many blocks has one stage."""

    blocks: int
    stages: list[Stage]


def without_folds(kernels: Iterable[Kernel], free_at: int) -> Iterator[Kernel]:
    """Replace each reduction across lanes by a store of its terms and a routine that adds them.

    The terms lie in scratch memory from `free_at` on. The routines add in the order of the C, so
    the bits are the same whatever the number of threads.
    """
    for kernel in kernels:
        if isinstance(kernel, Routine):
            yield kernel
        elif isinstance(kernel, Repeat):
            yield replace(kernel, body=list(without_folds(kernel.body, free_at)))
        else:
            staging = _Staging(kernel.extent, free_at)
            yield staging.rewritten(kernel)
            yield from staging.folds


class _Staging:
    def __init__(self, lanes: int, free_at: int) -> None:
        self.lanes, self.free_at = lanes, free_at
        self.folds: list[Routine] = []

    def rewritten(self, loop: Loop) -> Loop:
        body: list[Loop | Statement] = []
        for item in loop.body:
            if isinstance(item, Loop):
                body.append(self.rewritten(item))
            else:
                body += self._stores(item) if item.fold else [item]
        return replace(loop, body=body)

    def _stores(self, fold: Statement) -> list[Statement]:
        result = fold.target
        terms = {x: self._buffer(result.buffer.size) for x in dict.fromkeys(fold.operands)}
        operands, sizes = (
            [Access(terms[x]) for x in fold.operands],
            (result.buffer.size, self.lanes),
        )
        self.folds.append(
            Routine(f"fold_{fold.op}", Access(result.buffer), operands, sizes, fold.origin)
        )
        strides = (1, *(stride * self.lanes for stride in result.strides[1:]))
        return [
            Statement(
                "copy",
                Access(buffer, result.offset * self.lanes, strides),
                [term],
                fold.loops,
                fold.origin,
            )
            for term, buffer in terms.items()
        ]

    def _buffer(self, rows: int) -> Buffer:
        buffer = Buffer("scratch", "float32", rows * self.lanes, offset_bytes=self.free_at)
        self.free_at += size_bytes(buffer)
        return buffer


def phase_of(
    kernel: Loop | Routine, call: str, span_of: Callable[[Buffer], ByteRange]
) -> ThreadPhase:
    def spans(buffers: Iterable[Buffer]) -> list[ByteRange]:
        return [span_of(x) for x in buffers if x.space not in ("local", "weights", "counter")]

    sizes = (step.sizes if isinstance(step, Routine) else step.loops for step in leaves([kernel]))
    reads = spans(x for x in buffers_of(kernel) if x is not kernel.guard)  # both arms run here
    return ThreadPhase(
        call, reads, spans(written_by(kernel)), _threads(kernel), sum(map(math.prod, sizes))
    )


def repeated(header: str, body: Sequence[ThreadPhase]) -> ThreadPhase:
    """A loop over stages. A barrier follows each stage, so the loop must run in one block."""
    calls = [x for stage in stages_of(body) for x in (*(p.call for p in stage), "__syncthreads();")]
    text = "\n".join([header, indent("\n".join(calls), "  "), "}"])
    reads, writes = [x for p in body for x in p.reads], [x for p in body for x in p.writes]
    return ThreadPhase(text, reads, writes, has_barriers=True)


def _threads(kernel: Loop | Routine) -> int:
    if isinstance(kernel, Loop):
        return kernel.extent
    if is_product(kernel):
        rows, outputs, _ = kernel.sizes
        return rows * padded(outputs) * THREADS_PER_OUTPUT
    return kernel.target.buffer.size * (TILE if kernel.op in FOLDS else 1)


def stages_of(phases: Iterable[ThreadPhase]) -> list[Stage]:
    """Put each phase in the earliest stage that comes after all that it must follow."""
    stages: list[Stage] = []
    for phase in phases:
        at = len(stages)
        while at and not any(map(phase.must_follow, stages[at - 1])):
            at -= 1
        if at == len(stages):
            stages.append([])
        stages[at].append(phase)
    return stages


def grids_of(stages: Iterable[Stage], block_threads: int, max_block_operations: int) -> list[Grid]:
    """Spread each heavy stage over many blocks, and leave the runs between them to one block."""
    grids: list[Grid] = []
    for stage in stages:
        blocks = -(-max(phase.threads for phase in stage) // block_threads)
        heavy = sum(phase.operations for phase in stage) > max_block_operations
        if blocks > 1 and heavy and not any(phase.has_barriers for phase in stage):
            grids.append(Grid(min(blocks, MAX_BLOCKS), [stage]))
        elif grids and grids[-1].blocks == 1:
            grids[-1].stages.append(stage)
        else:
            grids.append(Grid(1, [stage]))
    return grids
