"""The float reference for an engine: the model that it was made from."""

import sys
from collections.abc import Mapping

import numpy as np
import torch

from edgessm.models.base import StreamModel
from edgessm.models.streaming import ModelSession
from edgessm.tracing.adapter import UserModel


def reference_session(model: StreamModel, dtype: torch.dtype = torch.float32) -> ModelSession:
    """One stream through `model`. A user's module sees all of it at once, as it was written to."""
    whole = isinstance(model, UserModel) and not model.pools
    return (WholeSequenceSession if whole else ModelSession)(model, dtype)


class WholeSequenceSession(ModelSession):
    """Answers each call with a pass over the stream so far, so no state has to be carried.

    The longest pass is kept. Run the whole stream once and reset, and its chunks cost nothing.
    """

    chunk_events = sys.maxsize

    def __init__(self, model: StreamModel, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(model, dtype)
        self._columns: dict[str, np.ndarray] = {}
        self._outputs: dict[str, np.ndarray] = {}

    def reset(self) -> None:
        self._position = 0

    def run(self, **columns: np.ndarray) -> dict[str, np.ndarray]:
        rows = slice(self._position, self._position + len(next(iter(columns.values()))))
        if not self._has_passed(columns, rows):
            earlier = {
                name: self._columns.get(name, x)[: rows.start] for name, x in columns.items()
            }
            self._columns = {
                name: np.concatenate([earlier[name], columns[name]]) for name in columns
            }
            super().reset()
            self._outputs = super().run(**self._columns)
        self._position = rows.stop
        return {name: x[rows] for name, x in self._outputs.items()}

    def _has_passed(self, columns: Mapping[str, np.ndarray], rows: slice) -> bool:
        return self._columns.keys() == columns.keys() and all(
            np.array_equal(self._columns[name][rows], x) for name, x in columns.items()
        )
