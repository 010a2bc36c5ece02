"""The loop node means what the same steps, written out, would."""

import numpy as np

from edgessm.graph import GraphSlot
from edgessm.graph import node as ops
from edgessm.graph.loop import loop
from tests.engines import graph_of, interpret


def test_a_loop_carries_state_through_the_steps_of_each_frame():
    h = GraphSlot("h", "recurrent", np.zeros(2, np.float32))

    def step(x):
        def body(carried, rows):
            new = carried[0] * 0.5 + rows[0]
            return [new], [new]

        (last,), (y,) = loop(3, body, [h.read()], [ops.reshape(x, [3, 2])])
        return {"y": y, "h": last}

    y = interpret(graph_of(step, 6, [h]), x=np.ones((2, 6)))["y"].reshape(6, 2)
    np.testing.assert_array_equal(y[:, 0], 2 - 0.5 ** np.arange(6))


def test_nested_loops_see_the_outer_step_and_may_run_backwards():
    def step(x):
        def outer(carried, rows):
            def inner(sums, values):
                total = sums[0] + values[0] * carried[0]
                return [total], [total]

            _, sums = loop(4, inner, [ops.const(0)], rows, reverse=True)
            return [carried[0] * 2], sums

        return {"y": loop(3, outer, [ops.const(1)], [ops.reshape(x, [3, 4])])[1][0]}

    x = np.arange(12.0).reshape(3, 4)
    expected = (x * [[1], [2], [4]])[:, ::-1].cumsum(1)[:, ::-1]
    np.testing.assert_array_equal(interpret(graph_of(step, 12), x=[x.ravel()])["y"][0], expected)
