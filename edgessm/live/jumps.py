"""Undoing a jump of a key's clock into the far future, which would shut out its later events.

A jump may be a real silence, so its event is answered at once, and the state before it is kept for
a while. All of this depends only on the order of a key's events, and lives in the store.
"""

import math
from collections.abc import Iterator

import numpy as np

from edgessm.bundle.manifest import CLOCK
from edgessm.live.store import Store
from edgessm.runtime.streams import Streams

DOUBTED_EVENTS = 8  # after a jump, so many events of its key can still contradict it

Undone = dict[int, float]  # the time that was given up, by the index of the event that undid it


class Jumps:
    def __init__(self, streams: Streams, store: Store, longest_gap: float) -> None:
        self._streams, self._store, self._longest_gap = streams, store, longest_gap
        self._clock = next(field for field in streams.engine.manifest.state if field.name == CLOCK)
        self._doubted: set[int] = set()  # the slots whose keys have a state to fall back on

    def track(self, key: str, slot: int) -> None:
        """Call this when `key` moves into `slot`."""
        (self._doubted.add if self._store.has_fallback(key) else self._doubted.discard)(slot)

    def pieces(
        self, keys: np.ndarray, slots: np.ndarray, times: np.ndarray
    ) -> Iterator[tuple[slice, Undone]]:
        """Cut events where a state must be kept or put back. Step each piece before the next."""
        clocks = dict(zip(slots.tolist(), self._last_times(slots).tolist(), strict=True))
        start, waiting, undone = 0, set[int](), Undone()
        for at, (slot, time) in enumerate(zip(slots.tolist(), times.tolist(), strict=True)):
            if slot in self._doubted or self._is_jump(clocks[slot], time):
                if slot in waiting:
                    yield slice(start, at), undone
                    start, waiting, undone = at, set(), {}
                if (given_up := self._prepare(keys[at], slot, time)) is not None:
                    undone[at - start] = given_up
                clocks[slot] = self._last_time(slot)
            if time > clocks[slot]:
                clocks[slot] = time
            waiting.add(slot)
        yield slice(start, len(slots)), undone

    def _is_jump(self, last_time: float, time: float) -> bool:
        return not time - last_time <= self._longest_gap  # so is a key's first event, after NaN

    def _prepare(self, key: str, slot: int, time: float) -> float | None:
        """Ready a session for an event at `time`. Gives the time of a jump that this undoes."""
        given_up, last_time = None, self._last_time(slot)
        if last_time - time > self._longest_gap and (saved := self._store.fall_back(key, time)):
            self._streams.load(slot, saved)
            given_up, last_time = last_time, self._last_time(slot)
        self._store.age_fallbacks(key)
        if math.isnan(last_time):  # briefly: with no earlier clock, any old date contradicts it
            self._store.keep_fallback(key, -math.inf, 1, self._streams.save(slot))
        elif self._is_jump(last_time, time):
            self._store.keep_fallback(key, last_time, DOUBTED_EVENTS, self._streams.save(slot))
        self.track(key, slot)
        return given_up

    def _last_time(self, slot: int) -> float:
        return float(self._last_times(np.array([slot]))[0])

    def _last_times(self, slots: np.ndarray) -> np.ndarray:
        start = self._clock.offset_bytes
        return self._streams.states()[slots, start : start + 8].view(np.float64)[:, 0]
