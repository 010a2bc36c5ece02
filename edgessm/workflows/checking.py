"""The check after an export: every back end against the float model, over a long stream."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from edgessm.bundle.manifest import Check, Manifest, Tracking
from edgessm.data import Events, simulate
from edgessm.graph import Graph
from edgessm.harness.latency import step_latencies_us
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import Runner, track
from edgessm.runtime import BACKENDS, start
from edgessm.runtime.engine import width
from edgessm.targets.host import processor_name

FULL_CHECK_EVENTS = 100_000
FEWEST_CHECK_EVENTS = 256
MOST_CHECK_WORK = 6e10  # weights times events; a larger model is checked on fewer events
SIMULATED_CLIP_EVENTS = 128


def check_length(graph: Graph) -> int:
    weights = sum(n.inputs[1].size for n in graph.entries["step"].nodes() if n.op == "linear")
    affordable = float(f"{MOST_CHECK_WORK / max(weights, 1):.1e}")
    return int(min(max(affordable, FEWEST_CHECK_EVENTS), FULL_CHECK_EVENTS))


def check_stream(graph: Graph, events: Events | None, length: int, clips: bool) -> Stream:
    """A model of `clips` pools over all its events, so it is reset between sequences."""
    if events is None:
        events = simulate(graph.signature, min(length, 1_000_000))
        if clips:
            starts = np.arange(0, len(events), SIMULATED_CLIP_EVENTS)
            events = replace(events, bounds=np.append(starts, len(events)))
    return Stream.looping(events, graph.signature, length, reset=clips)


def check_backends(
    folder: Path,
    manifest: Manifest,
    reference: Runner,
    stream: Stream,
    events: Events | None,
    budget: float | None,
) -> Check:
    engines = [start(folder, manifest, backend) for backend in BACKENDS]
    sessions = [engine.session() for engine in engines]
    tracked = track(reference, sessions, stream, width(manifest.outputs["step"]))
    results = tuple(
        Tracking(
            backend=engine.backend,
            events=stream.length,
            errors={name: meter.error for name, meter in errors.whole.items()},
            errors_last_tenth={name: meter.error for name, meter in errors.last_tenth.items()},
            latency_us=float(np.median(step_latencies_us(engine, stream, seconds=0.1))),
        )
        for engine, errors in zip(engines, tracked, strict=True)
    )
    return Check(
        source=Path(events.source).name if events else "simulated events",
        simulated=events is None,
        budget=budget,
        device=processor_name(),
        results=results,
    )
