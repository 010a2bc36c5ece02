"""One long stream of any length, made from a file's events in constant memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgessm.data import Events
from edgessm.signature import Signature


class Chunk(NamedTuple):
    start: int  # the position of its first event
    columns: dict[str, np.ndarray]
    afresh: bool  # whether sessions are reset before it


@dataclass(frozen=True)
class Stream:
    """The first `length` events of a file that is looped, its sequences joined end to end."""

    columns: dict[str, np.ndarray]  # of one lap
    length: int
    resets: np.ndarray  # the positions within a lap where the state starts afresh

    @staticmethod
    def looping(events: Events, signature: Signature, length: int, reset: bool = False) -> "Stream":
        """With `reset`, each sequence starts from a fresh state."""
        columns, starts = events.inputs(signature), events.bounds[:-1]
        if "time" in columns and signature.timing:
            gaps = np.diff(columns.pop("time"), prepend=0.0)
            within = np.delete(gaps, starts)
            gaps[starts] = np.median(within) if len(within) else signature.timing.typical_gap
            columns["gap"] = gaps
        return Stream(columns, length, starts if reset else starts[:0])

    def chunks(self, most_events: int) -> Iterator[Chunk]:
        lap, start = len(next(iter(self.columns.values()))), 0
        while start < self.length:
            stop, afresh = min(start + most_events, self.length), False
            if len(self.resets):
                following = np.searchsorted(self.resets, start % lap, side="right")
                afresh = self.resets[following - 1] == start % lap
                end = self.resets[following] if following < len(self.resets) else lap
                stop = min(stop, start + int(end) - start % lap)
            rows = np.arange(start, stop) % lap
            yield Chunk(start, {name: x[rows] for name, x in self.columns.items()}, afresh)
            start = stop
