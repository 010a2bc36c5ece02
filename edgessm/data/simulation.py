"""Simulated events, for when there is no file."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from edgessm.data.events import Events
from edgessm.data.summary import draw
from edgessm.signature import Signature, Timing

MEAN_BURST_EVENTS = 16

HAWKES_TYPES = ("error", "request", "response", "retry")
HAWKES_BASE_RATES = np.array([0.02, 0.5, 0.0, 0.0])  # events per second that have no cause
HAWKES_DELAYS_S = np.array([0.5, 0.05, 0.3, 0.05])  # from an event to its effects, on average
HAWKES_EFFECTS = np.array(  # the mean number of events of each type (column) that one (row) causes
    [
        [0.2, 0.0, 0.0, 1.2],
        [0.05, 0.0, 0.9, 0.0],
        [0.0, 0.4, 0.0, 0.0],
        [0.3, 0.0, 0.5, 0.0],
    ]
)

# The cache log of `simulate_planted`.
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


def simulate(signature: Signature, count: int, seed: int = 0) -> Events:
    """One stream that fits the signature. It resembles real events only if that has a summary."""
    random, ids, timing = np.random.default_rng(seed), signature.ids, signature.timing
    columns = draw(signature, count, random) if signature.summary else {}
    if not columns or (timing and "gap" not in columns):
        columns = _bursts(signature, count, random) | columns
    if timing:
        columns["time"] = _times(columns.pop("gap"), timing)
    return Events(
        columns,
        np.array([0, count]),
        "events simulated from a summary" if signature.summary else "simulated events",
        type_labels=ids.labels if ids else None,
        feature_labels=signature.features.labels if signature.features else None,
        time_unit=timing.unit if timing else None,
    )


def simulate_hawkes(count: int = 20_000, sequences: int = 1, seed: int = 0) -> Events:
    """A service's log, with `count` events in each sequence, from a marked Hawkes process.

    Requests cause responses and a few errors; errors cause retries, which may fail again.
    """
    random = np.random.default_rng(seed)
    times, types = zip(*(_hawkes_sequence(count, random) for _ in range(sequences)), strict=True)
    return Events(
        {"type": np.concatenate(types).astype(np.int32), "time": np.concatenate(times)},
        np.arange(sequences + 1) * count,
        "a simulated service log",
        type_labels=HAWKES_TYPES,
    )


def simulate_planted(count: int = 20_000, seed: int = 0, reach: int = REACH_EVENTS) -> Planted:
    """The log of a cache, in which some events have one known cause that only exact recall finds.

    `set k` is followed by the value that it stores. `get k` is followed by that value again if it
    was stored within the last `reach` events, and by `miss` if not. No cause has two effects. Keys
    and values are drawn uniformly, and over half of the events are background that depends only on
    the background event before it.
    """
    random = np.random.default_rng(seed)
    types, mean_gaps, causes = map(np.array, zip(*islice(_log(random, reach), count), strict=True))
    times = np.cumsum(random.exponential(mean_gaps))
    columns: dict[str, np.ndarray] = {"type": types.astype(np.int32), "time": times}
    events = Events(columns, np.array([0, count]), "a simulated cache log", type_labels=LABELS)
    return Planted(events, causes)


def _bursts(signature: Signature, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Each burst has its own pace and content. Features are standard normal."""
    burst = np.cumsum(random.random(count) < 1 / MEAN_BURST_EVENTS)
    bursts = int(burst.max(initial=0)) + 1
    columns = {}
    if ids := signature.ids:
        choices = np.array([at for at in range(ids.count) if at != ids.unknown], np.int32)
        favourite, other = random.choice(choices, bursts)[burst], random.choice(choices, count)
        columns[str(ids.name)] = np.where(random.random(count) < 0.5, favourite, other)
    if features := signature.features:
        level = random.standard_normal((bursts, features.count), np.float32)[burst]
        columns["x"] = 0.6 * level + 0.8 * random.standard_normal(level.shape, np.float32)
    if signature.timing:
        gaps = random.exponential(size=count) * random.lognormal(size=bursts)[burst]
        columns["gap"] = gaps * (signature.timing.typical_gap / np.median(gaps))
    return columns


def _times(gaps: np.ndarray, timing: Timing) -> np.ndarray:
    elapsed = np.cumsum(gaps)
    if timing.max_time is not None and not timing.restarts:
        room = 0.99 * (timing.max_time - timing.first_gap)  # clear of the limit after rounding
        elapsed *= room / max(room, elapsed[-1])
    return (timing.origin or 0.0) + elapsed


def _hawkes_sequence(count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw `count` causeless events, then their effects, one generation at a time."""
    kinds, rate = len(HAWKES_TYPES), HAWKES_BASE_RATES.sum()
    times = [np.cumsum(random.exponential(1 / rate, count))]
    types = [random.choice(kinds, count, p=HAWKES_BASE_RATES / rate)]
    while len(types[-1]):
        effects = random.poisson(HAWKES_EFFECTS[types[-1]]).ravel()
        cause, kind = np.divmod(np.repeat(np.arange(len(effects)), effects), kinds)
        times.append(times[-1][cause] + random.exponential(HAWKES_DELAYS_S[types[-1][cause]]))
        types.append(kind)
    first = np.argsort(np.concatenate(times))[:count]
    return np.concatenate(times)[first], np.concatenate(types)[first]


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
            value = VALUE + int(second * VALUES)
            stored[key] = value, at + 1
            events = [(SET + key, _REQUEST_GAP_S, NO_CAUSE), (value, _REPLY_GAP_S, NO_CAUSE)]
        elif kind < _SET_CHANCE + _GET_CHANCE and cause not in answered:
            answered |= {cause} - {NO_CAUSE}
            events = [(GET + key, _REQUEST_GAP_S, NO_CAUSE), (value, _REPLY_GAP_S, cause)]
        else:
            step = 1 if second < _CYCLE_CHANCE else int(first * BACKGROUNDS)
            background = (background + step) % BACKGROUNDS
            events = [(background, _BACKGROUND_GAPS_S[background], NO_CAUSE)]
        yield from events
        at += len(events)
