"""Engines that start afresh on windows or clips, and the torch model run in the same way."""

from itertools import pairwise

import numpy as np
import torch

from edgessm.errors import ExportError
from edgessm.graph import Graph
from edgessm.graph.windows import READY, Windows, has_fixed_origin
from edgessm.harness.tracking import Runner
from edgessm.importers import LoadedModel
from edgessm.models.base import StreamModel
from edgessm.models.tasks import TaskModel
from edgessm.runtime.rows import length_of
from edgessm.tracing.adapter import UserModel, as_batch, as_written
from edgessm.workflows.own_module import LAYOUT


class WindowSession:
    """Takes a stream whose times are given as gaps."""

    def __init__(self, model: StreamModel, graph: Graph, windows: Windows) -> None:
        self.model, self.timing, self.windows = as_written(model), model.signature.timing, windows
        if (cadence := model.signature.cadence) and (cadence.delay or cadence.flush_events):
            raise ExportError(
                "This model looks ahead, so a window's answer is not ready when the window ends. "
                "Export it without --window, and call session.flush() at the end of each."
            )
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


def clip_length(loaded: LoadedModel, graph: Graph) -> int | None:
    """For a model that pools: how often it may start afresh, if it answers for whole sequences."""
    model, summary = loaded.model, graph.signature.summary
    if isinstance(model, UserModel):
        answers_for_clips = all(x.pooled for x in model.outputs.values())
        answers_for_clips &= not model.recording.cadence.delay
    else:  # a user's StreamModel does not say what its means are for
        answers_for_clips = isinstance(model, TaskModel) or loaded.layout != LAYOUT
    if summary and answers_for_clips and not has_fixed_origin(graph):
        return summary.clip_events
    return None


class ClipSession:
    """The reference for `clip_by_clip`. Takes a stream whose times are given as gaps."""

    def __init__(self, session: Runner, graph: Graph, length: int) -> None:
        self.session, self.timing, self.length = session, graph.signature.timing, length
        self.held = graph.meaning.predictions(graph.entries["step"].outputs)
        self.reset()

    def reset(self) -> None:
        self.session.reset()
        self._events = 0  # of this clip
        self._latest: dict[str, np.ndarray] = {}  # at the end of the last whole one

    def run(self, **columns: np.ndarray) -> dict[str, np.ndarray]:
        cuts = range(self.length - self._events or self.length, length_of(columns), self.length)
        parts = [
            self._run_within_clip({name: x[start:stop].copy() for name, x in columns.items()})
            for start, stop in pairwise([0, *cuts, None])
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run_within_clip(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self._events == self.length:
            self.session.reset()
            self._events = 0
            if self.timing:
                columns["gap"][0] = self.timing.first_gap
        outputs = self.session.run(**columns)
        self._events += length_of(columns)
        is_whole = self._events == self.length
        for name, value in self._latest.items():
            outputs[name][: -1 if is_whole else None] = value
        if is_whole:
            self._latest = {name: outputs[name][-1].copy() for name in self.held}
        return outputs
