"""Undoing a jump of a key's clock into the future, which would shut out its later events.

A jump may be a real silence, so its event is answered at once, and the state before it is kept for
a while. All of this depends only on the order of a key's events, and lives in the store.
"""

import math
from collections.abc import Iterator

import numpy as np

from edgessm.bundle.manifest import CLOCK
from edgessm.live.store import Store
from edgessm.runtime.engine import Streams

DOUBTED_EVENTS = 8  # after a far jump, so many events of its key can still contradict it
MIN_JUMP_GAPS = 8  # in typical gaps; only the key's very next event can contradict such a jump
_JUST_KEPT = (0, DOUBTED_EVENTS)  # the events left to a state that was kept one event ago

Undone = dict[int, float]  # the time that was given up, by the index of the event that undid it


class Jumps:
    def __init__(self, streams: Streams, store: Store, typical_gap: float, max_jump: float) -> None:
        self._streams, self._store = streams, store
        self._far_gap = max_jump * typical_gap
        self._near_gap = min(max_jump, MIN_JUMP_GAPS) * typical_gap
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
        near_gap, far_gap, stands = self._near_gap, self._far_gap, self._stands(slots, times)
        for at, (slot, time) in enumerate(zip(slots.tolist(), times.tolist(), strict=True)):
            gap = time - clocks[slot]  # NaN at a key's first event
            if slot in self._doubted or not (gap <= near_gap or (gap <= far_gap and stands[at])):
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

    def _stands(self, slots: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Whether each event's successor is here and agrees with it, so that no state is kept."""
        order, stands = np.argsort(slots, kind="stable"), np.zeros(len(slots), bool)
        stands[order[:-1]] = (np.diff(slots[order]) == 0) & (np.diff(times[order]) >= 0)
        return stands

    def _prepare(self, key: str, slot: int, time: float) -> float | None:
        """Ready a session for an event at `time`. Gives the time of a jump that this undoes."""
        given_up, last_time = None, self._last_time(slot)
        if last_time - time > self._near_gap:
            ages = range(DOUBTED_EVENTS + 1) if last_time - time > self._far_gap else _JUST_KEPT
            if saved := self._store.fall_back(key, time, ages):
                self._streams.load(slot, saved)
                given_up, last_time = last_time, self._last_time(slot)
        if slot in self._doubted:
            self._store.age_fallbacks(key)
        if math.isnan(last_time):  # briefly: with no earlier clock, any old date contradicts it
            self._store.keep_fallback(key, -math.inf, 0, self._streams.save(slot))
        elif time - last_time > self._near_gap:
            events = DOUBTED_EVENTS if time - last_time > self._far_gap else 0
            self._store.keep_fallback(key, last_time, events, self._streams.save(slot))
        self.track(key, slot)
        return given_up

    def _last_time(self, slot: int) -> float:
        return float(self._last_times(np.array([slot]))[0])

    def _last_times(self, slots: np.ndarray) -> np.ndarray:
        start = self._clock.offset_bytes
        return self._streams.states()[slots, start : start + 8].view(np.float64)[:, 0]
