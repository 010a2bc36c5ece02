"""Offsets that make rounding keep, on average, updates far smaller than a step.

An offset is a fraction of 2³² in wrapping integers, a function of the value's position and the
event count alone. So it is the same on every back end, and survives saving and resuming.
"""

import math

import numpy as np

from edgessm.bundle.formats import Rounding
from edgessm.graph import Node, Slot
from edgessm.graph import node as ops

COUNTER = Slot("(events)", "counter", np.zeros((), np.int32), "int32")

_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread the most evenly
_ROW_STRIDE = math.sqrt(2) - 1
_SCRAMBLE = math.sqrt(3) - 1


def offsets(rounding: Rounding, rows: int, count: Node) -> Node:
    """Within ±½, [rows, 1], for the `count`th rounding. All channels share them."""
    if rounding == "nearest":
        return ops.const(0)
    phase = count * _fixed(_GOLDEN)
    starts = np.arange(rows, dtype=np.int32)[:, None] * _fixed(_ROW_STRIDE)
    if rounding == "stochastic":
        return ops.as_float(_scrambled(phase + starts)) * 2.0**-32
    # The golden sequence alone resonates with inputs of period 34, 55, 89 and so on. A jump every
    # 64 events breaks that up.
    jump = _scrambled(ops.apply("shift_right", count, 6) * _fixed(_GOLDEN))
    return ops.as_float(phase + jump + starts) * 2.0**-32


def _scrambled(x: Node) -> Node:
    """A hash by squaring and folding, since TensorRT has no exclusive or."""
    for _ in range(2):
        x = (x + ops.apply("shift_right", x, 15)) * (x + _fixed(_SCRAMBLE))
    return x


def _fixed(fraction: float) -> np.ndarray:
    """An odd 32-bit number near `fraction` · 2³²."""
    return np.array(int(fraction * 2**32) | 1, np.uint32).view(np.int32)
