"""A module's graph, stepped through a sequence, beside the module's own pass over it."""

import numpy as np
import torch

from edgessm.graph.interpreter import Interpreter
from edgessm.pipeline.load import load_source
from edgessm.signature import FLUSHED, Cadence
from edgessm.tracing import trace


def graph_of(module, example=None, **settings):
    return trace(load_source(module, settings, None, None, None, None, example)[0].model)


def cadence_of(graph):
    return graph.signature.cadence or Cadence()


def streamed(graph, steps):
    """For `steps` [length, ...], each output from its delay to the end of a flush."""
    interpreter, cadence = Interpreter(graph), cadence_of(graph)
    events = np.asarray(steps).reshape(len(steps) // cadence.frame, -1)
    rows = [interpreter.call("step", {"x": x}) for x in events]
    interpreter.state[FLUSHED] = np.float32(1)
    rows += [interpreter.call("step", {"x": events[0]}) for _ in range(cadence.flush_events)]
    return {name: np.stack([row[name] for row in rows[cadence.delay :]]) for name in rows[0]}


def assert_same_steps(rows, expected):
    """`expected` is [length, ...]. The rows may go on beyond it."""
    expected = expected.detach().numpy().ravel()
    atol = 2e-5 * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(rows.ravel()[: len(expected)], expected, rtol=1e-4, atol=atol)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
