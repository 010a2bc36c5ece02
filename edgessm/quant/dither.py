"""Offsets that make rounding keep, on average, updates far smaller than a step.

An offset is a fraction of 2³² in wrapping integers, a function of the value's position and the
event count alone. So it is the same on every back end, and survives saving and resuming.
"""

import math

import numpy as np

from edgessm.graph import Node, Slot
from edgessm.graph import node as ops
from edgessm.graph.semantics import Shape

COUNTER = Slot("(events)", "counter", np.zeros((), np.int32), "int32")

_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread the most evenly
_POSITION_STRIDE = math.sqrt(2) - 1
_SCRAMBLE = math.sqrt(3) - 1


def _fixed(fraction: float) -> np.ndarray:
    """An odd 32-bit number near `fraction` · 2³²."""
    return np.array(int(fraction * 2**32) | 1, np.uint32).view(np.int32)


def dither(shape: Shape) -> Node:
    """Offsets within ±½ for the values of a slot, at this event."""
    count = COUNTER.read()
    # The golden sequence alone resonates with inputs of period 34, 55, 89 and so on. A jump every
    # 64 events breaks that up.
    block = ops.apply("shift_right", count, 6)
    phase = count * _fixed(_GOLDEN) + block * block * _fixed(_SCRAMBLE)
    positions = np.arange(math.prod(shape), dtype=np.int32).reshape(-1, shape[-1] if shape else 1)
    starts = positions * _fixed(_POSITION_STRIDE)
    rows = phase + starts[:, 0].reshape(*shape[:-1], 1)
    return ops.as_float(rows + starts[0]) * 2.0**-32
