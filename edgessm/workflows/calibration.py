"""Watches a float graph on the first events of a stream."""

from dataclasses import replace
from pathlib import Path

from edgessm.export.engine_files import write_onnx_engine
from edgessm.graph import Graph
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import run_chunk
from edgessm.quant.statistics import Probe, Statistics
from edgessm.runtime import start
from edgessm.runtime.engine import width

MOST_EVENTS = 4096
CHUNK_VALUES = 1 << 20


def calibrate(graph: Graph, stream: Stream, real: bool, scratch: Path) -> Statistics:
    """Matrix inputs are recorded only on `real` events: simulated ones may be of any other size."""
    probe = Probe(graph, matrix_inputs=real)
    if probe.graph.entries["step"].outputs:
        engine = start(
            scratch, write_onnx_engine(probe.graph, scratch), "onnx"
        )  # no compiler needed
        session, first = engine.session(), replace(stream, length=min(stream.length, MOST_EVENTS))
        for chunk in first.chunks(max(CHUNK_VALUES // width(engine.outputs), 1)):
            probe.record(run_chunk(session, chunk))
    return probe.statistics
