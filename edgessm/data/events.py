"""Events in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from edgessm.data.table import Table
from edgessm.signature import Signature

INPUTS = ("type", "token", "x", "time", "gap")


@dataclass(frozen=True)
class Events:
    """Sequences of events, end to end, each in time order.

    `columns` has one row per event, under those of these names that the source has:
    `type` or `token` (int32), `x` (float32 vectors), `time` or `gap` (float64), and the
    targets `label` (int32, the class of the event or of its sequence) and `y` (float32 vectors).
    """

    columns: dict[str, np.ndarray]
    bounds: np.ndarray  # sequence i is rows bounds[i] to bounds[i + 1]; none is empty
    source: str  # for messages and reports: a file's name, or that it was simulated
    type_labels: tuple[str, ...] | None = None  # names by id, if types were not integers
    feature_labels: tuple[str, ...] | None = None
    class_labels: tuple[str, ...] | None = None
    time_unit: str | None = None  # "s" where the source had dates
    dated: bool = False  # whether it had, at any scale
    time_scale: float | None = None  # the factor that the user put on the times, if any
    table: Table | None = None  # the file's own values, one row per event

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def sequences(self) -> Iterator[dict[str, np.ndarray]]:
        """The columns of each sequence."""
        for start, stop in pairwise(self.bounds.tolist()):
            yield {name: column[start:stop] for name, column in self.columns.items()}

    def inputs(self, signature: Signature) -> dict[str, np.ndarray]:
        """The keyword columns of `session.run`, from events that fit the signature."""
        names: list[str] = [signature.ids.name] if signature.ids else []
        if signature.features:
            names.append("x")
        if signature.timing:
            names.append("time" if "time" in self.columns else "gap")
        return {name: self.columns[name] for name in names}

    def sequence_ids(self) -> np.ndarray:
        """The index of each event's sequence."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    def has_event_labels(self) -> bool:
        """Whether a label changes within a sequence, so that labels are of single events."""
        if "label" not in self.columns:
            return False
        return bool(np.delete(np.diff(self.columns["label"]), self.bounds[1:-1] - 1).any())

    def gaps(self) -> np.ndarray:
        """The times between neighbours in a sequence, so one fewer per sequence than events."""
        if "time" not in self.columns:
            return np.delete(self.columns["gap"], self.bounds[:-1])
        return np.delete(np.diff(self.columns["time"]), self.bounds[1:-1] - 1)

    def select(self, keep: np.ndarray) -> "Events":
        """The events where the mask `keep` is true."""
        kept = np.flatnonzero(keep)
        return replace(
            self,
            columns={name: column[kept] for name, column in self.columns.items()},
            bounds=np.unique(np.searchsorted(kept, self.bounds)),
            table=self.table and self.table.take(kept),
        )

    def place(self, index: int) -> str:
        """Where an event came from, for a message."""
        return self.table.place(index) if self.table else f"{self.source}, event {index + 1}"


def distinct(ids: np.ndarray, labels: tuple[str, ...] | None) -> tuple[list[str], np.ndarray]:
    """The names that occur in a column of ids, and each row's index among them."""
    present, codes = np.unique(ids, return_inverse=True)
    return [labels[at] if labels else str(at) for at in present.tolist()], codes
