"""One stream of any length, made in constant memory from a user's events or simulated ones."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import NamedTuple

import numpy as np

from edgessm.bundle import Manifest
from edgessm.data import Columns, Events, fit_to, read_events, simulate
from edgessm.runtime.rows import length_of
from edgessm.signature import Signature

SIMULATED_CLIP_EVENTS = 128
SIMULATED_SPAN_EVENTS = 4096  # longer than the sequences of the usual point-process data sets
FEATURE_OFFSET = 128  # in standard deviations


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

    def chunks(self, max_events: int, cuts: Sequence[int] = ()) -> Iterator[Chunk]:
        """A chunk also ends at each reset, and at each position in the sorted `cuts`."""
        lap, start = self.lap_events, 0
        while start < self.length:
            stop, afresh = min(start + max_events, self.length), False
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


def read_fitted(
    data: str | PathLike[str] | Events, manifest: Manifest, columns: Columns | None
) -> Events:
    if not isinstance(data, Events):
        data = read_events(data, (columns or Columns()).defaulting_to(manifest.signature))
    return fit_to(data, manifest.signature)


def simulated(manifest: Manifest, count: int, seed: int = 0) -> Events:
    return simulate_for(manifest.signature, count, manifest.pools, seed)


def simulate_for(signature: Signature, count: int, pools: bool, seed: int = 0) -> Events:
    """For a model that pools over a sequence, the events are cut into clips."""
    events = simulate(signature, count, seed)
    if not pools:
        return events
    summary = signature.summary
    clip_events = summary.sequence_events if summary else SIMULATED_CLIP_EVENTS
    starts = np.arange(0, len(events), clip_events)
    return replace(events, bounds=np.append(starts, len(events)))


def replayed(events: Events, manifest: Manifest, length: int) -> Stream:
    """Sequences are joined, unless the model pools over its events or refuses a late one."""
    reset = manifest.pools or refuses_late_events(manifest.signature)
    return Stream.looping(events, manifest.signature, length, reset)


def refuses_late_events(signature: Signature) -> bool:
    timing = signature.timing
    return bool(timing and timing.max_time is not None and not timing.restarts)


def in_plausible_spans(stream: Stream) -> Stream:
    """For a model that reads absolute time, when nothing says how long its sequences are.

    Far from the origin, float32 times lose the gaps between them. The model itself is then too
    noisy to compare with.
    """
    return replace(stream, resets=np.arange(0, stream.lap_events, SIMULATED_SPAN_EVENTS))


def off_centre(stream: Stream) -> Stream:
    """Standard normal features, moved as far from zero as a barometer's readings are."""
    return replace(stream, columns=stream.columns | {"x": stream.columns["x"] + FEATURE_OFFSET})
