"""What an in-place write does to the other views of the same memory."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from edgessm.graph.node import Node, as_float, concat, reshape, take


class Write(NamedTuple):
    target: Tensor  # kept, so that no other tensor is given its memory
    places: np.ndarray
    value: Node


def places(tensor: Tensor) -> np.ndarray:
    """Where each element lies in the tensor's storage, in row-major order."""
    offsets = np.array(tensor.storage_offset())
    for extent, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets[..., None] + np.arange(extent) * stride
    return offsets.ravel()


def after(write: Write, view: np.ndarray, before: Node) -> Node:
    """The value of the elements at the places `view`, which was `before` until `write`."""
    if np.array_equal(view, write.places):
        return reshape(write.value, before.shape)
    hit = np.isin(view, write.places)
    if not hit.any():
        return before
    order = np.argsort(write.places)
    sources = np.arange(before.size)
    sources[hit] = before.size + order[np.searchsorted(write.places, view[hit], sorter=order)]
    both = concat([reshape(as_float(x), [x.size]) for x in (before, write.value)], -1)
    runs = np.split(sources, np.flatnonzero(np.diff(sources) != 1) + 1)
    parts = [take(both, -1, int(run[0]), int(run[-1]) + 1) for run in runs]
    return reshape(concat(parts, -1), before.shape)
