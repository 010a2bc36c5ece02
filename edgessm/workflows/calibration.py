"""Sets events aside for calibration, and watches a float graph on them."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgessm.export.engine_files import write_onnx_engine
from edgessm.graph import Graph
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import run_chunk
from edgessm.models.base import StreamModel
from edgessm.quant.statistics import Probe, Statistics
from edgessm.runtime import start
from edgessm.runtime.engine import width
from edgessm.workflows.sensitivity import effects

MOST_EVENTS = 4096
CHUNK_VALUES = 1 << 20
MIN_DIVIDED_EVENTS = 1000
BLOCKS = 4  # that calibration takes from a file, since its start may be unlike the rest


class Division(NamedTuple):
    calibration: Stream
    check: Stream
    held_out: bool


def divide(stream: Stream) -> Division:
    """Weights that were fitted to some events look better on those, so the check takes others.

    Calibration gets the start of each quarter of the file, and at most half of it.
    """
    lap = stream.lap_events
    if lap < MIN_DIVIDED_EVENTS:
        return Division(stream, stream, held_out=False)
    quarter = -(-lap // BLOCKS)
    chosen = np.arange(lap) % quarter < min(lap // 2, MOST_EVENTS) // BLOCKS
    if len(stream.resets) >= 2 * BLOCKS:  # then sequences are kept whole
        whole = np.repeat(chosen[stream.resets], np.diff(stream.resets, append=lap))
        chosen = chosen if whole.all() else whole
    return Division(_part(stream, chosen), _part(stream, ~chosen), held_out=True)


def _part(stream: Stream, chosen: np.ndarray) -> Stream:
    sequences = np.searchsorted(stream.resets, np.flatnonzero(chosen), side="right")
    resets = np.flatnonzero(np.diff(sequences, prepend=0))
    return replace(stream, columns={n: x[chosen] for n, x in stream.columns.items()}, resets=resets)


def calibrate(
    graph: Graph, model: StreamModel | None, stream: Stream, real: bool, scratch: Path
) -> Statistics:
    """With the `model` that `graph` is the trace of, also find what each state value affects.

    Matrix inputs are recorded only on `real` events: simulated ones may be of any other size.
    """
    probe = Probe(graph, matrix_inputs=real)
    for name, effect in (effects(model, stream) if model else {}).items():
        if name in probe.statistics.states:
            probe.statistics.states[name].effect = effect
    if probe.graph.entries["step"].outputs:
        manifest = write_onnx_engine(probe.graph, scratch)  # which needs no compiler
        engine = start(scratch, manifest, "onnx")
        session, first = engine.session(), replace(stream, length=min(stream.length, MOST_EVENTS))
        for chunk in first.chunks(max(CHUNK_VALUES // width(engine.outputs), 1)):
            probe.record(run_chunk(session, chunk))
    return probe.statistics
