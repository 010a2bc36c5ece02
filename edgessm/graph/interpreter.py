"""Runs a step graph in NumPy. Every back end must agree with it."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgessm.graph.graph import Graph
from edgessm.graph.loop import LoopParts, outside_loops
from edgessm.graph.node import Node
from edgessm.graph.semantics import compute


class Interpreter:
    """One stream through a graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.state = {name: slot.stored(slot.initial) for name, slot in graph.slots.items()}
        self.values: dict[Node, Any] = {}  # of the latest call; a loop's is a list of its results
        self._order = {name: outside_loops(entry.nodes()) for name, entry in graph.entries.items()}
        self._parts = cache(LoopParts)

    def call(self, name: str, inputs: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Run an entry point on one event, and keep what it writes."""
        entry, values = self.graph.entries[name], self.values
        with np.errstate(all="ignore"):  # a branch that is not taken may overflow
            self._evaluate(self._order[name], inputs)
            for slot, node in entry.writes.items():
                self.state[slot] = self.graph.slots[slot].stored(values[node])
        return {
            output: values[node].reshape(entry.output_shapes[output]).copy()
            for output, node in entry.outputs.items()
        }

    def _evaluate(self, nodes: Sequence[Node], inputs: Mapping[str, ArrayLike]) -> None:
        values = self.values
        for node in nodes:
            if node.op == "loop":
                values[node] = self._loop(self._parts(node))
            else:
                values[node] = np.asarray(self._value(node, inputs), node.dtype).reshape(node.shape)

    def _value(self, node: Node, inputs: Mapping[str, ArrayLike]) -> ArrayLike:
        match node.op:
            case "const":
                return node.arg
            case "input":
                return inputs[node.arg]
            case "slot":
                return self.state[node.arg]
            case "result":
                return self.values[node.inputs[0]][node.arg]
        return compute(node.op, node.arg, node.shape, [self.values[x] for x in node.inputs])

    def _loop(self, loop: LoopParts) -> list[np.ndarray]:
        values, steps = self.values, []
        carried = [values[x] for x in loop.initial]
        for index in range(loop.count):
            values[loop.index] = np.int32(index)
            values.update(zip(loop.carried, carried, strict=True))
            self._evaluate(loop.body, {})
            carried = [values[x] for x in loop.updated]
            steps.append([values[x] for x in loop.outputs])
        return [*carried, *map(np.stack, zip(*steps, strict=True))]
