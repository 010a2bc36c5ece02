"""Chooses the events of a bundle's test vectors, and records the native engine's answers."""

from pathlib import Path

import numpy as np

from edgessm.bundle import Manifest
from edgessm.data import simulate
from edgessm.graph import Graph
from edgessm.graph.windows import MAX_WINDOW_EVENTS
from edgessm.runtime import Engine, start
from edgessm.runtime.vectors import record

EVENTS = 32


def write_vectors(graph: Graph, manifest: Manifest, folder: Path) -> None:
    engine, timing = start(folder, manifest, "native"), graph.signature.timing
    events = simulate(graph.signature, EVENTS).inputs(graph.signature)
    if timing:
        events["gap"] = np.diff(events.pop("time"), prepend=timing.origin or 0.0)
    record(engine, events, _laps(engine, events), _rounds(graph))


def _laps(engine: Engine, events: dict[str, np.ndarray]) -> int:
    """A model on windows says nothing until one is whole, so the events go round till then."""
    timing = engine.signature.timing
    flags = engine.manifest.meaning.having("ready")
    if not flags or (timing and timing.max_time is not None):
        return 1
    session, laps = engine.session(), range(1, MAX_WINDOW_EVENTS // EVENTS + 2)
    return next((lap for lap in laps if session.run(**events)[flags[0]].any()), 1)


def _rounds(graph: Graph) -> bool:
    narrow_state = any(slot.storage != "float32" for slot in graph.slots.values())
    return narrow_state or any(n.op.startswith("linear_int") for n in graph.entries["step"].nodes())
