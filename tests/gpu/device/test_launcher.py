"""The C entry point, and the plugin class over it, on several streams and events."""

import numpy as np
import pytest

from edgessm.bundle.launches import read_launches
from tests.engines import interpret
from tests.gpu.graphs import graph_for, write_sources

STREAMS, EVENTS = 2, 3


@pytest.mark.parametrize("caller_of", ["c", "plugin"], indirect=True)
def test_it_matches_the_interpreter(caller_of, as_if_large, tmp_path):
    write_sources(graph := graph_for("mhp", "float32"), tmp_path)
    call, plan = caller_of(tmp_path, "cuda"), read_launches(tmp_path)
    step = plan.entries["step"]

    types = np.arange(STREAMS * EVENTS, dtype=np.int32).reshape(STREAMS, EVENTS) % 5
    gaps = np.float32(0.25) * (types + 1).astype(np.float32)
    events = np.zeros((STREAMS, EVENTS, step.event_words), np.int32)
    events[..., step.inputs["type"]], events[..., step.inputs["gap"]] = types, gaps.view(np.int32)
    events[:, 0, step.inputs["restart"]] = np.float32(1).view(np.int32)
    weights = np.fromfile(tmp_path / "c/weights.bin", np.int32)
    states = np.full((STREAMS, plan.state_words), -1, np.int32)
    _, outputs = call(0, weights, states, events)

    for at in range(STREAMS):
        expected = interpret(graph, type=types[at], gap=gaps[at]).values()
        side_by_side = np.hstack([values.reshape(EVENTS, -1) for values in expected])
        np.testing.assert_allclose(outputs[at], side_by_side, rtol=1e-3, atol=1e-4)
