"""Runs a step graph in NumPy. Every back end must agree with it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgessm.graph.graph import Entry, Graph, GraphSlot
from edgessm.graph.loop import LoopParts, outside_loops
from edgessm.graph.node import Node
from edgessm.graph.semantics import compute
from edgessm.graph.verify import verify

Values = dict[str, np.ndarray]  # each [streams, ...], or [1, ...] while all streams agree


class Interpreter:
    """One stream through a graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = verify(graph)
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


class BatchedEntry:
    """Runs an entry with no tables, matrices or loops, such as a codec, on many streams at once.

    Every value has the same rank here, so that the axis of streams lines up in a broadcast.
    """

    def __init__(self, entry: Entry, slots: Iterable[GraphSlot]) -> None:
        self.entry, self.slots = entry, {slot.name: slot for slot in slots}
        self.initial = {name: slot.stored(slot.initial) for name, slot in self.slots.items()}
        self._order = entry.nodes()
        self._rank = max(len(node.shape) for node in self._order)

    def __call__(self, state: Values, inputs: Mapping[str, np.ndarray]) -> tuple[Values, Values]:
        """The outputs, and the state after this call."""
        values: dict[Node, np.ndarray] = {}
        leaves = {"slot": state, "input": inputs}
        with np.errstate(all="ignore"):
            for node in self._order:
                if node.op in leaves:
                    value = leaves[node.op][node.arg]
                else:
                    value = _compute_batched(node, [values[x] for x in node.inputs])
                padding = (1,) * (self._rank - len(node.shape))
                values[node] = np.asarray(value, node.dtype).reshape(-1, *padding, *node.shape)
            writes = {n: self.slots[n].stored(values[x]) for n, x in self.entry.writes.items()}
        return {name: values[node] for name, node in self.entry.outputs.items()}, state | writes


def _compute_batched(node: Node, inputs: list[np.ndarray]) -> np.ndarray:
    match node.op:
        case "const":
            return node.arg
        case "reshape":
            return inputs[0]
        case "expand":
            return inputs[0] + np.zeros(node.shape, node.dtype)
        case "concat":
            streams = max(map(len, inputs))
            inputs = [np.broadcast_to(x, (streams, *x.shape[1:])) for x in inputs]
    return compute(node.op, node.arg, node.shape, inputs)
