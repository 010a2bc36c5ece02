"""Runs a step graph in NumPy. Every back end must agree with it."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from edgessm.graph.graph import Graph
from edgessm.graph.node import Node
from edgessm.graph.semantics import compute


class Interpreter:
    """One stream through a graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.state = {name: slot.stored(slot.initial) for name, slot in graph.slots.items()}
        self.values: dict[Node, np.ndarray] = {}  # of the latest call
        self._order = {name: entry.nodes() for name, entry in graph.entries.items()}

    def call(self, name: str, inputs: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Run an entry point on one event, and keep what it writes."""
        entry, values = self.graph.entries[name], self.values
        with np.errstate(all="ignore"):  # a branch that is not taken may overflow
            for node in self._order[name]:
                values[node] = np.asarray(self._value(node, inputs), node.dtype).reshape(node.shape)
            for slot, node in entry.writes.items():
                self.state[slot] = self.graph.slots[slot].stored(values[node])
        return {
            output: values[node].reshape(entry.output_shapes[output]).copy()
            for output, node in entry.outputs.items()
        }

    def _value(self, node: Node, inputs: Mapping[str, ArrayLike]) -> ArrayLike:
        match node.op:
            case "const":
                return node.arg
            case "input":
                return inputs[node.arg]
            case "slot":
                return self.state[node.arg]
        return compute(node.op, node.arg, node.shape, [self.values[x] for x in node.inputs])
