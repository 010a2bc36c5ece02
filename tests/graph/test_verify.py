"""A pass that breaks a rule of the graph is stopped before anything is compiled."""

from dataclasses import replace

import numpy as np
import pytest

from edgessm.graph import GraphSlot, Node
from edgessm.graph import node as ops
from edgessm.graph.loop import loop
from edgessm.graph.verify import InvalidGraphError, verify
from edgessm.kernels.program import schedule
from tests.engines import graph_of

H = GraphSlot("h", "recurrent", np.zeros((2, 4), np.float32))


def escaped(x):
    inner = []
    loop(4, lambda _, rows: inner.extend(rows) or ([], rows), (), [x])
    return {"y": inner[0]}


FAULTS = {
    "does not fit": lambda x: {"y": Node("add", (x, x), (5,), "float32")},
    "frobnicate": lambda x: {"y": Node("frobnicate", (x,), x.shape, "float32")},
    "tanh int32": lambda x: {"y": ops.as_float(ops.apply("tanh", ops.apply("to_int", x)))},
    "'g' is not declared": lambda x: {"y": x + replace(H, name="g").read()},
    "to the slot h": lambda x: {"y": x, "h": x},
    "not float32": lambda x: {"y": ops.apply("to_int", x)},
    "only inside a loop": escaped,
    "reads a ring's write": lambda x: {"y": -ops.with_row(H.read(), ops.const(0, "int32"), x)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_named(message):
    with pytest.raises(InvalidGraphError, match=message):
        verify(graph_of(FAULTS[message], 4, [H]))


def test_the_compiler_verifies_what_it_is_given():
    with pytest.raises(InvalidGraphError):
        schedule(graph_of(FAULTS["to the slot h"], 4, [H]))
