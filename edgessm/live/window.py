"""Holding events back for a while, so that late ones can take their place."""

import heapq

import numpy as np

from edgessm.live.batch import Batch

MAX_HELD = 100_000


class Window:
    """An event leaves when one that is `span` later comes in, however the lines are batched.

    No latest time is remembered, so one wrong date empties the window once and does not shut it.
    """

    def __init__(self, span: float, held: Batch | None = None) -> None:
        self._span = span
        self.held = held  # in the order of arrival

    def admit(self, batch: Batch) -> Batch | None:
        """Add events, and give those that are due to leave, in order of time."""
        if not self._span and not self.held:
            return batch
        waiting = len(self.held or ())
        batch = self.held + batch if self.held else batch
        entries = [(time, at) for at, time in enumerate(batch.times.tolist())]
        heap, leaving = sorted(entries[:waiting]), []
        for entry in entries[waiting:]:
            heapq.heappush(heap, entry)
            while heap and (heap[0][0] <= entry[0] - self._span or len(heap) > MAX_HELD):
                leaving.append(heapq.heappop(heap)[1])
        return self._part(batch, np.array(leaving, int))

    def release(self, now: float) -> Batch | None:
        """The events that one at `now` would push out."""
        if not self.held:
            return None
        due = np.flatnonzero(self.held.times <= now - self._span)
        return self._part(self.held, due[np.argsort(self.held.times[due], kind="stable")])

    def _part(self, batch: Batch, leaving: np.ndarray) -> Batch | None:
        if not leaving.size:
            self.held = batch
            return None
        self.held = batch.take(np.delete(np.arange(len(batch)), leaving))
        return batch.take(leaving)
