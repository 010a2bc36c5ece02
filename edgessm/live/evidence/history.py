"""Stored events of one key, and stepping through them again."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgessm.bundle import Manifest
from edgessm.meaning import REPORT
from edgessm.runtime import Engine
from edgessm.runtime.engine import Outputs
from edgessm.runtime.rows import length_of, part_of


@dataclass(frozen=True)
class History:
    """In the order that the stream took them."""

    numbers: np.ndarray  # in the store, where the events of all keys count from 1
    inputs: Outputs
    risks: np.ndarray
    digests: np.ndarray  # of the outputs that were served

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice | np.ndarray) -> "History":
        inputs = part_of(self.inputs, part)
        return History(self.numbers[part], inputs, self.risks[part], self.digests[part])

    def last(self, count: int) -> "History":
        return self[max(0, len(self) - count) :]

    def between(self, after: int, through: int) -> "History":
        return self[slice(*np.searchsorted(self.numbers, [after, through], "right"))]


class Replayed(NamedTuple):
    outputs: Outputs
    state: np.ndarray
    healthy: bool  # no event was refused, and the state is finite


def replay(engine: Engine, state: np.ndarray, inputs: Outputs) -> Replayed:
    """Step a copy of `state` through the events."""
    streams = engine.streams(1, reset=False)
    streams.states()[0] = state
    outputs, refused = streams.feed(np.zeros(length_of(inputs), int), **inputs)
    state = streams.states()[0]
    return Replayed(outputs, state, not refused and engine.is_finite.after(state))


def digests(outputs: Outputs, manifest: Manifest) -> np.ndarray:
    """32 bits for each event, from every bit of the model's own outputs."""
    names = manifest.meaning.without(outputs, *REPORT)
    if manifest.format_version == 1:  # its stores left out any output with a report's name
        names = [name for name in names if name not in REPORT] or names
    own = [outputs[name].reshape(len(outputs[name]), -1) for name in names]
    words = np.concatenate(own, axis=1).view(np.uint32)
    odd = np.arange(1, 2 * words.shape[1], 2, dtype=np.uint32) * np.uint32(0x9E3779B1)
    return ((words ^ words >> 15) * odd).sum(axis=1, dtype=np.uint32).view(np.int32)
