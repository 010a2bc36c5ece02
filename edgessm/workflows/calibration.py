"""Watches a float graph on the first events of a stream."""

from dataclasses import replace
from pathlib import Path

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
