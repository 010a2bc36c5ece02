"""Events in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

INPUTS = ("type", "token", "x", "time", "gap")


@dataclass(frozen=True)
class Events:
    """Sequences of events, end to end, each in time order.

    `columns` has one row per event, under those of these names that the source has:
    `type` or `token` (int32), `x` (float32 vectors), `time` or `gap` (float64), and the
    targets `label` (int32, the class of the event's sequence) and `y` (float32 vectors).
    """

    columns: dict[str, np.ndarray]
    bounds: np.ndarray  # sequence i is rows bounds[i] to bounds[i + 1]; none is empty
    source: str  # for messages and reports: a file's name, or that it was simulated
    type_labels: tuple[str, ...] | None = None  # names by id, if types were not integers
    feature_labels: tuple[str, ...] | None = None
    class_labels: tuple[str, ...] | None = None
    time_unit: str | None = None  # "s" where the source had dates

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def sequences(self) -> Iterator[dict[str, np.ndarray]]:
        """The columns of each sequence."""
        for start, stop in pairwise(self.bounds.tolist()):
            yield {name: column[start:stop] for name, column in self.columns.items()}
