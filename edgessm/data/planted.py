"""A simulated log in which some events have one known cause, which only exact recall can find.

It is the log of a cache. `set k` is followed by the value that it stores. `get k` is followed by
that value again if it was stored within the last `reach` events, and by `miss` if not. Keys and
values are drawn uniformly, and over half of the events are background that depends only on the
background event before it.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from edgessm.data.events import Events

KEYS, VALUES, BACKGROUNDS = 12, 8, 4
REACH_EVENTS = 48
LABELS = (
    *(f"background {at}" for at in range(BACKGROUNDS)),
    *(f"get {key:02}" for key in range(KEYS)),
    "miss",
    *(f"set {key:02}" for key in range(KEYS)),
    *(f"value {value}" for value in range(VALUES)),
)  # sorted, as training numbers them
GET, MISS, SET, VALUE = map(LABELS.index, ("get 00", "miss", "set 00", "value 0"))
NO_CAUSE = -1

_SET_CHANCE, _GET_CHANCE = 0.18, 0.14
_CYCLE_CHANCE = 0.7  # that the background moves on to its next type
_BACKGROUND_GAPS_S = (0.3, 0.6, 1.2, 2.4)  # on average, before each type
_REQUEST_GAP_S, _REPLY_GAP_S = 1.0, 0.2


class Planted(NamedTuple):
    """One stream. The event before an effect is its `get`, and the one before a cause its `set`."""

    events: Events
    causes: np.ndarray  # for a value that answers a `get`, the index of the stored value; else -1

    @property
    def effects(self) -> np.ndarray:
        """The indices of the events that have a cause."""
        return np.flatnonzero(self.causes != NO_CAUSE)


def simulate_planted(count: int = 20_000, seed: int = 0, reach: int = REACH_EVENTS) -> Planted:
    """`count` events. A cause is at most `reach` events before its effect, and has no other."""
    random = np.random.default_rng(seed)
    types, mean_gaps, causes = map(np.array, zip(*islice(_log(random, reach), count), strict=True))
    times = np.cumsum(random.exponential(mean_gaps))
    columns: dict[str, np.ndarray] = {"type": types.astype(np.int32), "time": times}
    events = Events(columns, np.array([0, count]), "a simulated cache log", type_labels=LABELS)
    return Planted(events, causes)


def _log(random: np.random.Generator, reach: int) -> Iterator[tuple[int, float, int]]:
    """The type, the mean gap and the cause of each event."""
    stored: dict[int, tuple[int, int]] = {}  # by key: the type of its value, and that event's index
    answered: set[int] = set()  # causes; a second answer would have the first as evidence too
    at = background = 0
    while True:
        kind, first, second = random.random(3).tolist()
        key = int(first * KEYS)
        value, cause = stored.get(key, (MISS, NO_CAUSE))
        if at + 1 - cause > reach:
            value, cause = MISS, NO_CAUSE
        if kind < _SET_CHANCE:
            stored[key] = VALUE + int(second * VALUES), at + 1
            events = [
                (SET + key, _REQUEST_GAP_S, NO_CAUSE),
                (stored[key][0], _REPLY_GAP_S, NO_CAUSE),
            ]
        elif kind < _SET_CHANCE + _GET_CHANCE and cause not in answered:
            answered |= {cause} - {NO_CAUSE}
            events = [(GET + key, _REQUEST_GAP_S, NO_CAUSE), (value, _REPLY_GAP_S, cause)]
        else:
            step = 1 if second < _CYCLE_CHANCE else int(first * BACKGROUNDS)
            background = (background + step) % BACKGROUNDS
            events = [(background, _BACKGROUND_GAPS_S[background], NO_CAUSE)]
        yield from events
        at += len(events)
