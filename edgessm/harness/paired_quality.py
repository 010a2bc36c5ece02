"""The task quality of an engine and of its twin, on a stream that is its own target."""

from collections import Counter, defaultdict

import numpy as np

from edgessm.bundle import Manifest
from edgessm.harness.lockstep import Side, Stride
from edgessm.harness.quality import Scoring, Window, figure, window_scores
from edgessm.runtime.rows import Rows
from edgessm.signature import Record


class Score(Record):
    engine: float
    twin: float
    difference: float  # the engine's less the twin's


class PairedQuality:
    """Means of the figures of `edgessm eval`, over the strides that it is given."""

    def __init__(self) -> None:
        self._totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._counts: Counter[str] = Counter()

    def add(self, engine: Rows, twin: Rows) -> None:
        for name, values in twin.items():
            self._totals[name] += [x.sum(dtype=np.float64) for x in (engine[name], values)]
            self._counts[name] += values.size

    def scores(self) -> dict[str, Score]:
        means = {name: (self._totals[name] / n).tolist() for name, n in self._counts.items() if n}
        return {name: _score(*(figure(name, x) for x in pair)) for name, pair in means.items()}


def _score(engine: float, twin: float) -> Score:
    return Score(engine=engine, twin=twin, difference=engine - twin)


def event_scores(stride: Stride, side: Side, manifest: Manifest) -> Rows:
    """One side's values to average, by the name of their figure."""
    chunk, after = stride.chunk, stride.following
    following = {
        name: np.concatenate([x[1:], after.columns[name][:1]]) if after else x[1:]
        for name, x in chunk.columns.items()
    }
    meaning = manifest.meaning
    outputs = meaning.by_role({n: x for n, x in side.outputs.items() if _foretells(n, manifest)})
    opens = chunk.afresh or chunk.start == 0
    window = Window(None, outputs, chunk.columns, following, opens, not after)  # type: ignore[arg-type]
    scores = window_scores(window, Scoring(manifest.signature, meaning))
    for name in meaning.having("type_logits", "logits"):
        if name in side.outputs:
            choices = (x.outputs[name].argmax(-1) for x in (side, stride.twin))
            scores["agreement"] = np.equal(*choices)
    return scores


def _foretells(output: str, manifest: Manifest) -> bool:
    """Whether an output is about the stream's own events, rather than a label or a target."""
    signature, shape = manifest.signature, manifest.outputs["step"].get(output)
    role = manifest.meaning.role(output)
    if role == "logits":
        return not signature.classes and shape == (signature.ids and signature.ids.count,)
    if role in ("y", "targets"):
        return shape == (signature.features and signature.features.count,)
    return True
