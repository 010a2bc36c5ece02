"""Offsets that make rounding keep, on average, updates far smaller than a step.

An offset is a fraction of 2³² in wrapping integers, a function of the value's row and the
event count alone. So it is the same on every back end, and survives saving and resuming.
"""

import math

import numpy as np

from edgessm.graph import Node, Slot
from edgessm.graph import node as ops

COUNTER = Slot("(events)", "counter", np.zeros((), np.int32), "int32")

_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread the most evenly
_ROW_STRIDE = math.sqrt(2) - 1
_SCRAMBLE = math.sqrt(3) - 1


def _fixed(fraction: float) -> np.ndarray:
    """An odd 32-bit number near `fraction` · 2³²."""
    return np.array(int(fraction * 2**32) | 1, np.uint32).view(np.int32)


def dither(rows: int) -> Node:
    """Offsets within ±½ at this event, [rows, 1]. Channels share them, which costs no accuracy."""
    count = COUNTER.read()
    # The golden sequence alone resonates with inputs of period 34, 55, 89 and so on. A jump every
    # 64 events breaks that up.
    block = ops.apply("shift_right", count, 6)
    phase = count * _fixed(_GOLDEN) + block * block * _fixed(_SCRAMBLE)
    starts = np.arange(rows, dtype=np.int32)[:, None] * _fixed(_ROW_STRIDE)
    return ops.as_float(phase + starts) * 2.0**-32
