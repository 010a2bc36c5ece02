"""The last event's output, had one of the events before it not happened."""

import numpy as np

from edgessm.live.evidence.history import replay
from edgessm.runtime import Engine
from edgessm.runtime.engine import Outputs
from edgessm.runtime.rows import length_of, part_of


def without_each(
    engine: Engine, state: np.ndarray, inputs: Outputs, count: int, output: str
) -> np.ndarray:
    """A flat row for each of the `count` events before the last, and NaN where replay fails.

    The replays share the events before the one that they leave out.
    """
    first, rows = length_of(inputs) - 1 - count, []
    state = replay(engine, state, part_of(inputs, slice(first))).state
    for at in range(first, first + count):
        later = part_of(inputs, slice(at + 1, None))
        if "gap" in later:  # the later events keep their times
            later["gap"] = np.append(later["gap"][0] + inputs["gap"][at], later["gap"][1:])
        rows.append(replay(engine, state, later).outputs[output][-1].flatten())
        state = replay(engine, state, part_of(inputs, slice(at, at + 1))).state
    return np.array(rows, np.float64).reshape(count, np.prod(engine.outputs[output], dtype=int))
