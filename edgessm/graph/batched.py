"""Runs an entry that has no tables or matrices, such as a slot's codec, on many streams at once."""

from collections.abc import Iterable, Mapping

import numpy as np

from edgessm.graph.graph import Entry, Slot
from edgessm.graph.node import Node
from edgessm.graph.semantics import compute

Values = dict[str, np.ndarray]  # each [streams, ...], or [1, ...] while all streams agree


class BatchedEntry:
    """Every value has the same rank here, so that the axis of streams lines up in a broadcast."""

    def __init__(self, entry: Entry, slots: Iterable[Slot]) -> None:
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
                    value = _compute(node, [values[x] for x in node.inputs])
                padding = (1,) * (self._rank - len(node.shape))
                values[node] = np.asarray(value, node.dtype).reshape(-1, *padding, *node.shape)
            writes = {n: self.slots[n].stored(values[x]) for n, x in self.entry.writes.items()}
        return {name: values[node] for name, node in self.entry.outputs.items()}, state | writes


def _compute(node: Node, inputs: list[np.ndarray]) -> np.ndarray:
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
