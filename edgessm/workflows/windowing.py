"""The reference for an engine on windows: the torch model on each, from a fresh state."""

import numpy as np
import torch

from edgessm.graph import Graph
from edgessm.graph.windows import READY, Windows
from edgessm.models.base import StreamModel
from edgessm.runtime.rows import length_of
from edgessm.tracing.adapter import as_batch, as_written


class WindowSession:
    """Takes a stream whose times are given as gaps."""

    def __init__(self, model: StreamModel, graph: Graph, windows: Windows) -> None:
        self.model, self.timing, self.windows = as_written(model), model.signature.timing, windows
        self.shapes = graph.entries["step"].output_shapes
        self.reset()

    def reset(self) -> None:
        self._recent: dict[str, np.ndarray] = {}
        self._latest = {name: np.zeros(shape, np.float32) for name, shape in self.shapes.items()}
        self._until_end = self.windows.length  # events, to the end of the next window

    def run(self, **columns: np.ndarray) -> dict[str, np.ndarray]:
        count, length = length_of(columns), self.windows.length
        known = {n: np.concatenate([self._recent.get(n, x[:0]), x]) for n, x in columns.items()}
        earlier, rows = length_of(known) - count, []
        for stop in range(earlier + 1, earlier + count + 1):
            self._until_end -= 1
            if ready := self._until_end == 0:
                self._latest = self._at_end({n: x[stop - length : stop] for n, x in known.items()})
                self._until_end = self.windows.hop
            rows.append(self._latest | {READY: np.array(ready, np.float32)})
        self._recent = {name: x[-length:] for name, x in known.items()}
        return {name: np.stack([row[name] for row in rows]) for name in self.shapes}

    @torch.no_grad()
    def _at_end(self, window: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        inputs = as_batch(window)
        if self.timing:
            inputs["gap"][:, 0] = self.timing.first_gap
        return {name: x[0, -1].numpy() for name, x in self.model(**inputs).items()}
