"""The loop form of an entry point: statements over buffers, nested in loops.

Every statement's first loop runs along the last axis of its tensors. Its iterations are
independent, so a printer spreads them over vector lanes or threads. The other axes are rows,
walked in order inside it. One kernel ends, and all lanes meet, before the next begins.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

# Packed weights and sums across lanes are laid out for this many lanes on every machine, so that
# all of them add in the same order.
TILE = 16

Space = Literal["input", "output", "state", "weights", "scratch", "local"]


def padded(count: int, multiple: int = TILE) -> int:
    return -(-count // multiple) * multiple


@dataclass(eq=False)
class Buffer:
    """Flat memory. A local buffer belongs to one lane and one iteration of its loop."""

    space: Space
    storage: str
    size: int
    name: str = ""  # of an input, output or slot
    data: np.ndarray | None = None  # of weights
    offset_bytes: int = 0  # within the weights or the scratch area


@dataclass(frozen=True)
class Access:
    """The element `offset + Σ index·stride` of a buffer, with one stride for each loop."""

    buffer: Buffer
    offset: int = 0
    strides: tuple[int, ...] = ()
    tile_stride: int = 0  # if set, lanes come in runs of TILE that are this far apart

    def owns_iteration(self, depth: int, loops: tuple[int, ...]) -> bool:
        """Whether an element's position alone tells which iteration of a loop touches it."""
        stride = self.strides[depth]
        period = stride * loops[depth]
        if not period:
            return loops[depth] == 1
        others = (
            pair for at, pair in enumerate(zip(self.strides, loops, strict=True)) if at != depth
        )
        reach = sum(step * (extent - 1) for step, extent in others if step % period)
        return self.offset % period + reach < stride

    def without_loop(self, depth: int, extent: int) -> Access:
        """The same access into a buffer that holds only one iteration of that loop."""
        period = self.strides[depth] * extent
        if not period:
            return self

        def shrink(distance: int) -> int:
            return distance // period * self.strides[depth] + distance % period

        strides = tuple(0 if at == depth else shrink(s) for at, s in enumerate(self.strides))
        return replace(self, offset=shrink(self.offset), strides=strides)


Operand = Access | np.generic


@dataclass(eq=False)
class Statement:
    """`target = op(*operands)` at each point of `loops`.

    With `fold`, the target is a running sum or maximum across the lanes instead: it starts
    afresh with the kernel, and is stored when the kernel ends.
    """

    op: str
    target: Access
    operands: list[Operand]
    loops: tuple[int, ...]
    origin: str
    fold: Literal["sum", "amax"] | None = None
    guard: Buffer | None = None  # a flag; while it is zero, nothing uses the result

    def accesses(self) -> list[Access]:
        return [self.target, *(x for x in self.operands if isinstance(x, Access))]


@dataclass(eq=False)
class Routine:
    """A kernel that each target writes by hand: a matrix product, or a table lookup."""

    op: str
    target: Access
    operands: list[Access]
    sizes: tuple[int, ...]
    origin: str
    guard: Buffer | None = None

    def accesses(self) -> list[Access]:
        return [self.target, *self.operands]


@dataclass(eq=False)
class Loop:
    extent: int
    body: list[Loop | Statement]
    locals: list[Buffer] = field(default_factory=list)

    @property
    def guard(self) -> Buffer | None:
        return self.body[0].guard

    def statements(self) -> Iterator[Statement]:
        for item in self.body:
            yield from item.statements() if isinstance(item, Loop) else [item]

    def accesses(self) -> list[Access]:
        return [access for statement in self.statements() for access in statement.accesses()]


Kernel = Loop | Routine


def buffers_of(step: Statement | Kernel) -> list[Buffer]:
    """All that must be in place for it to run, each once."""
    guards = [step.guard] if step.guard else []
    return list(dict.fromkeys([*(access.buffer for access in step.accesses()), *guards]))
