"""Splits a state into groups of channels, so that each can have its own bits.

The update of the state is split with it. Only the narrow vectors that enter and leave are
reordered, and each group still fuses into one kernel.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from edgessm.graph import Entry, Graph, Node, Slot
from edgessm.graph import node as ops
from edgessm.graph.semantics import ELEMENTWISE


@dataclass(frozen=True)
class Split:
    axis: int
    groups: dict[str, tuple[int, ...]]  # the channels of each new slot


def split_slots(graph: Graph, splits: dict[str, Split]) -> Graph:
    slots: dict[str, Slot] = {}
    for name, slot in graph.slots.items():
        if name not in splits:
            slots[name] = slot
            continue
        for part, channels in splits[name].groups.items():
            initial = ops.gather(ops.const(slot.initial), splits[name].axis, channels).arg
            slots[part] = replace(slot, name=part, initial=initial)
    entries = {name: _Splitter(slots, splits).entry(e) for name, e in graph.entries.items()}
    return replace(graph, slots=slots, entries=entries)


class _Splitter:
    def __init__(self, slots: dict[str, Slot], splits: dict[str, Split]) -> None:
        self.slots, self.splits = slots, splits
        self.pieces: dict[tuple[Node, str], Node] = {}  # of the nodes that were put together
        self.wide: dict[Node, str] = {}  # those of them that have rows, and whose they are
        self.piece = cache(self._piece)

    def entry(self, entry: Entry) -> Entry:
        entry, writes = entry.rewrite(self._rule), dict[str, Node]()
        for name, value in entry.writes.items():
            if name in self.splits:
                writes |= {p: self.piece(value, name, p) for p in self.splits[name].groups}
            else:
                writes[name] = value
        return replace(entry, writes=writes)

    def _rule(self, node: Node) -> Node:
        if node.op == "slot" and node.arg in self.splits:
            groups = self.splits[node.arg].groups
            return self._joined(node.arg, [self.slots[part].read() for part in groups])
        if node.op == "mark" and node.arg[0] == "decay" and node.arg[1] in self.splits:
            return node.inputs[0]
        name = next((self.wide[x] for x in node.inputs if x in self.wide), None)
        if name is None or not self._keeps_channels(node, name):
            return node
        return self._joined(name, [self._rebuilt(node, name, p) for p in self.splits[name].groups])

    def _joined(self, name: str, pieces: list[Node]) -> Node:
        split = self.splits[name]
        order = np.argsort(np.concatenate(list(split.groups.values()))).tolist()
        whole = ops.gather(ops.concat(pieces, split.axis), split.axis, order)
        self.pieces |= {(whole, part): x for part, x in zip(split.groups, pieces, strict=True)}
        if whole.extent(-2) > 1:
            self.wide[whole] = name
        return whole

    def _keeps_channels(self, node: Node, name: str) -> bool:
        """Whether each channel of the result depends on the same channel of the inputs alone."""
        if node.op in ("sum", "amax", "concat", "slice"):
            return (node.arg[0] if node.op == "slice" else node.arg) != self.splits[name].axis
        return node.op in ELEMENTWISE

    def _piece(self, node: Node, name: str, part: str) -> Node:
        split = self.splits[name]
        if (node, part) in self.pieces:
            return self.pieces[node, part]
        if node.extent(split.axis) == 1:
            return node
        if node.extent(-2) > 1 and self._keeps_channels(node, name):
            return self._rebuilt(node, name, part)
        return ops.gather(node, split.axis, split.groups[part])

    def _rebuilt(self, node: Node, name: str, part: str) -> Node:
        split = self.splits[name]
        shape = ops.resized(node.shape, split.axis, len(split.groups[part]))
        return ops.rebuilt(node, [self.piece(x, name, part) for x in node.inputs], shape)
