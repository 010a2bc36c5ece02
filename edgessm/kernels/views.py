"""Tensors as strides over flat buffers, so that slices, transposes and windows copy nothing."""

import math
from dataclasses import dataclass, replace

import numpy as np

from edgessm.graph.node import trimmed
from edgessm.graph.semantics import Shape, Unfolding
from edgessm.kernels.loops import Access, Buffer, RowChoice


@dataclass(frozen=True)
class View:
    """A tensor in a buffer. Like a node's, its axes count from the end."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(buffer: Buffer, shape: Shape) -> "View":
        return View(buffer, shape, tuple(math.prod(shape[at + 1 :]) for at in range(len(shape))))

    @property
    def is_dense(self) -> bool:
        flat = self.reshaped((math.prod(self.shape),))
        return flat is not None and (flat.shape == (1,) or flat.strides == (1,))

    def stride(self, axis: int) -> int:
        return self.strides[axis] if -axis <= len(self.shape) and self.shape[axis] > 1 else 0

    def broadcast(self, shape: Shape) -> "View":
        return replace(self, shape=shape, strides=tuple(map(self.stride, range(-len(shape), 0))))

    def sliced(self, axis: int, start: int, shape: Shape, step: int = 1) -> "View":
        strides = [self.stride(at) * (step if at == axis else 1) for at in range(-len(shape), 0)]
        return View(self.buffer, shape, tuple(strides), self.offset + start * self.stride(axis))

    def row(self, index: "View", shift: int = 0) -> "View":
        """The row that `index` will pick when the step runs."""
        first, at = Access(self.buffer, self.offset), Access(index.buffer, index.offset)
        row = RowChoice(first, self.strides[0], self.shape[0], at, shift)
        buffer = Buffer("row", self.buffer.storage, math.prod(self.shape[1:]), row=row)
        return View(buffer, self.shape[1:], self.strides[1:]).broadcast(trimmed(self.shape[1:]))

    def unfolded(self, how: Unfolding, shape: Shape) -> "View":
        axis, stride = how.axis, self.stride(how.axis)
        before, after = range(1 - len(shape), axis), range(axis + 1, 0)
        split = (stride * how.step, stride * how.dilation)
        strides = (*map(self.stride, before), *split, *map(self.stride, after))
        return replace(self, shape=shape, strides=strides)

    def offsets(self, inputs: int) -> np.ndarray | None:
        """Read as rows of `inputs`: where each row starts, then each input's place within a row."""
        axes = [np.arange(n) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        for at in range(len(axes) + 1):
            if math.prod(self.shape[at:]) == inputs:
                tables = [np.ravel(sum(np.ix_(*part))) for part in (axes[:at], axes[at:])]
                return np.concatenate(tables).astype(np.int32)
        return None

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in another shape, if strides can say so."""
        runs = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] > 1]
        strides: list[int] = []
        left, stride = 1, 0  # what remains of the innermost evenly spaced run
        for extent in reversed(shape):
            while left % extent:
                run_extent, run_stride = runs.pop()
                if left == 1:
                    stride = run_stride
                elif run_stride != stride * left:
                    return None
                left *= run_extent
            strides.insert(0, stride)
            left, stride = left // extent, stride * extent
        return replace(self, shape=shape, strides=tuple(strides))
