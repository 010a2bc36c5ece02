"""Limits for readings that a calibration run is too short to see crossed."""

import math

import numpy as np

BLOCK_EVENTS = 512  # readings this far apart count as independent
FEWEST_BLOCKS = 8
TAIL_SHARE = 0.25


def rare_level(readings: np.ndarray, rate: float) -> float:
    """The level that readings, one per event, start to exceed at this `rate` per event.

    High readings come in bursts, so each block counts by its highest. Those of the top quarter are
    taken to have an exponential tail. The level is never below one that was seen.
    """
    whole = len(readings) // BLOCK_EVENTS * BLOCK_EVENTS
    peaks = np.sort(readings[:whole].reshape(-1, BLOCK_EVENTS).max(axis=1)).astype(np.float64)
    tail = max(int(len(peaks) * TAIL_SHARE), 2)
    threshold = peaks[-tail - 1]
    rarity = tail / len(peaks) / (rate * BLOCK_EVENTS)
    level = threshold + (peaks[-tail:] - threshold).mean() * math.log(max(rarity, 1))
    return float(max(level, peaks[-1]))
