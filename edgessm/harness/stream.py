"""One long stream of any length, made from a file's events in constant memory."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgessm.data import Events
from edgessm.runtime.rows import length_of
from edgessm.signature import Signature


class Chunk(NamedTuple):
    start: int  # the position of its first event
    columns: dict[str, np.ndarray]
    afresh: bool  # whether sessions are reset before it

    @property
    def stop(self) -> int:
        return self.start + length_of(self.columns)


@dataclass(frozen=True)
class Stream:
    """The first `length` events of a file that is looped, its sequences joined end to end."""

    columns: dict[str, np.ndarray]  # of one lap
    length: int
    resets: np.ndarray  # the positions within a lap where the state starts afresh
    block_events: int | None = None  # instead of looping, draw blocks this long from the lap
    seed: int = 0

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

    @property
    def lap_events(self) -> int:
        return length_of(self.columns)

    def chunks(self, most_events: int, cuts: Sequence[int] = ()) -> Iterator[Chunk]:
        """A chunk also ends at each reset, and at each position in the sorted `cuts`."""
        lap, start = self.lap_events, 0
        while start < self.length:
            stop, afresh = min(start + most_events, self.length), False
            if (next_cut := bisect_right(cuts, start)) < len(cuts):
                stop = min(stop, cuts[next_cut])
            if len(self.resets):
                following = np.searchsorted(self.resets, start % lap, side="right")
                afresh = self.resets[following - 1] == start % lap
                end = self.resets[following] if following < len(self.resets) else lap
                stop = min(stop, start + int(end) - start % lap)
            rows = self._rows(start, stop)
            yield Chunk(start, {name: x[rows] for name, x in self.columns.items()}, afresh)
            start = stop

    def _rows(self, start: int, stop: int) -> np.ndarray:
        positions = np.arange(start, stop)
        if self.block_events is None:
            return positions % self.lap_events
        blocks, within = np.divmod(positions, self.block_events)
        first, last = int(blocks[0]), int(blocks[-1])
        # Block n takes the seed's nth draw, so the stream does not depend on how it is cut.
        draws = np.random.PCG64(self.seed).advance(first).random_raw(last - first + 1)
        origins = (draws % self.lap_events).astype(np.int64)
        return (origins[blocks - first] + within) % self.lap_events
