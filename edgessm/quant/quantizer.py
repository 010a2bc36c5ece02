"""Rewrites a float graph to the formats of a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgessm.graph import Entry, Graph, Node, Slot
from edgessm.graph import node as ops
from edgessm.quant.dither import COUNTER
from edgessm.quant.formats import Format, MatrixFormat, Plan, SlotFormat
from edgessm.quant.matrices import find_matrices, matrix_key
from edgessm.quant.state import Codec, codec

SWITCHES = "(switches)"

_INT8_SLOT_BITS = {"recurrent": 8, "window": 16}


class Quantizer:
    """The parts of a float graph: its matrices and slots, each under a name."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._matrices = find_matrices(graph)
        self.matrices = {matrix.name: matrix for matrix in self._matrices.values()}

    def plan(self, precision: str) -> Plan:
        """The formats that a precision stands for."""
        narrow = precision == "int8"
        plan: Plan = dict.fromkeys(self.matrices, MatrixFormat(8, 8) if narrow else MatrixFormat())
        for name, slot in self.graph.slots.items():
            if slot.role in _INT8_SLOT_BITS:
                plan[name] = SlotFormat(_INT8_SLOT_BITS[slot.role] if narrow else 32)
        return plan

    def apply(self, plan: Plan) -> Graph:
        return self.switchable({name: [format] for name, format in plan.items()})

    def switchable(self, options: Mapping[str, Sequence[Format]]) -> Graph:
        """A graph that computes each part in all its formats, and passes on one of them.

        The slot `SWITCHES` holds the index chosen for each part, in the order of `options`. One
        compiled engine can then try any plan.
        """
        switches = Slot(SWITCHES, "exact", np.zeros(len(options), np.float32))
        positions = {name: at for at, name in enumerate(options)}

        def chosen(name: str, values: list[Node]) -> Node:
            result = values[0]
            for index, value in enumerate(values[1:], 1):
                switch = ops.take(switches.read(), -1, positions[name], positions[name] + 1)
                result = ops.apply("if_equal", switch, index, value, result)
            return result

        codecs = {
            name: self._codecs(slot, options.get(name, [SlotFormat()]))
            for name, slot in self.graph.slots.items()
        }

        def narrowed(node: Node) -> Node:
            if node.op == "slot":
                return chosen(node.arg, [c.decoded for c in codecs[node.arg]])
            if node.op == "linear" and (matrix := self._matrices.get(matrix_key(node))):
                formats = [f for f in options[matrix.name] if isinstance(f, MatrixFormat)]
                return chosen(matrix.name, [matrix.product(node.inputs[0], f) for f in formats])
            return node

        entries = {
            name: _encoding(entry.rewrite(narrowed), codecs)
            for name, entry in self.graph.entries.items()
        }
        slots = [slot for group in codecs.values() for c in group for slot in c.slots]
        read = {node.arg for node in entries["step"].nodes() if node.op == "slot"}
        slots += [slot for slot in (COUNTER, switches) if slot.name in read]
        if COUNTER.name in read:
            entries["step"].writes[COUNTER.name] = COUNTER.read() + 1
        entries = {name: entry.rewrite() for name, entry in entries.items()}
        return Graph(self.graph.signature, {slot.name: slot for slot in slots}, entries)

    @staticmethod
    def _codecs(slot: Slot, formats: Sequence[Format]) -> list[Codec]:
        return [
            codec(replace(slot, name=f"{slot.name}@{at}") if at else slot, format)
            for at, format in enumerate(formats)
            if isinstance(format, SlotFormat)
        ]


def _encoding(entry: Entry, codecs: Mapping[str, list[Codec]]) -> Entry:
    writes = {}
    for name, value in entry.writes.items():
        with ops.origin(name):
            for c in codecs[name]:
                writes.update(zip((slot.name for slot in c.slots), c.encode(value), strict=True))
    return replace(entry, writes=writes)
