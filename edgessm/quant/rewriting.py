"""The pass that puts codecs and integer products in place of a graph's float slots and matrices."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgessm.bundle.formats import AngleFormat, Format, MatrixFormat, StateFormat, WindowFormat
from edgessm.graph import Entry, Graph, Node, Slot
from edgessm.graph import node as ops
from edgessm.graph.graph import in_order
from edgessm.graph.rings import row_first
from edgessm.quant.angles import AngleCodec, angle_codec, turned
from edgessm.quant.matrices import Matrix, matrix_key
from edgessm.quant.precision import angle_name
from edgessm.quant.state import (
    COUNTER,
    BufferedCodec,
    Codec,
    Writes,
    buffered_codec,
    plain_codec,
    state_codec,
    window_codec,
)

SWITCHES = "(switches)"


def rewrite(
    graph: Graph, options: Mapping[str, Sequence[Format]], matrices: Mapping[Hashable, Matrix]
) -> Graph:
    rewriter = _Rewriter(graph, options, matrices)
    entries = {name: rewriter.entry(entry) for name, entry in graph.entries.items()}
    return _pruned(Graph(graph.signature, rewriter.slots(), entries, meaning=graph.meaning))


class _Rewriter:
    def __init__(
        self,
        graph: Graph,
        options: Mapping[str, Sequence[Format]],
        matrices: Mapping[Hashable, Matrix],
    ) -> None:
        self.options, self.matrices = options, matrices
        self.switches = Slot(SWITCHES, "exact", np.zeros(len(options), np.float32))
        self.codecs: dict[str, Sequence[Codec | BufferedCodec | AngleCodec]] = {}
        self.facts: dict[str, tuple[Node, ...]] = {}  # of each slot's decay mark
        self.rings = graph.entries["step"].rings()
        self.decoded_rings: set[Node] = set()
        angles = {}
        for node in graph.entries["step"].nodes():
            if node.op == "mark":
                kind, name = node.arg
                if kind == "decay":
                    self.facts[name] = node.inputs[1:]
                elif kind == "phase":
                    angles[name] = graph.slots[name]
                else:  # the turns of a state are summed only to carry their rounding forward
                    zeros = ops.const(np.zeros(ops.resized(node.shape, -2, 1))).arg
                    angles[name] = Slot(f"{name}.turns", "phase", zeros)
        self.parts_of = {name: name for name in graph.slots}
        for name, slot in angles.items():
            self.parts_of[slot.name] = angle_name(name)
        for slot in {**graph.slots, **{slot.name: slot for slot in angles.values()}}.values():
            formats = options.get(self.parts_of[slot.name], [None])
            self.codecs[self.parts_of[slot.name]] = [
                self._codec(replace(slot, name=f"{slot.name}@{at}") if at else slot, format)
                for at, format in enumerate(formats)
            ]

    def _codec(self, slot: Slot, format: Format | None) -> Codec | BufferedCodec | AngleCodec:
        match format:
            case AngleFormat():
                return angle_codec(slot, format)
            case WindowFormat():
                return window_codec(slot, format)
            case StateFormat() if format.round_every > 1:
                return buffered_codec(slot, format, self.facts[slot.name.partition("@")[0]])
            case StateFormat():
                return state_codec(slot, format)
        return plain_codec(slot)

    def slots(self) -> dict[str, Slot]:
        own = [slot for codecs in self.codecs.values() for codec in codecs for slot in codec.slots]
        return {slot.name: slot for slot in (*own, COUNTER, self.switches)}

    def entry(self, entry: Entry) -> Entry:
        self.writes: Writes = {COUNTER.name: COUNTER.read() + 1}
        entry = entry.rewrite(self._rule)
        for name, value in entry.writes.items():
            with ops.origin(name):
                for codec in self.codecs[self.parts_of[name]]:
                    if isinstance(codec, BufferedCodec):
                        self.writes |= codec.encode(value, *self.facts[name])
                    elif isinstance(codec, Codec) and value.op == "with_row":
                        self.writes |= codec.encode_row(*value.inputs[1:])
                    elif isinstance(codec, Codec):
                        self.writes |= codec.encode(value)
        return replace(entry, writes=self.writes if entry.writes else {}).rewrite()

    def _rule(self, node: Node) -> Node:
        if node.op == "slot":
            part = self.parts_of[node.arg]
            decoded = self._chosen(part, [codec.decoded for codec in self.codecs[part]])
            self.decoded_rings |= {decoded} if node.arg in self.rings else set()
            return decoded
        if node.op == "row" and node.inputs[0] in self.decoded_rings:
            return row_first(node)
        if node.op == "mark" and node.arg[0] == "decay":
            self.facts[node.arg[1]] = node.inputs[1:]
            return node.inputs[0]
        if node.op == "mark":
            return self._angle(*node.arg, *node.inputs)
        if node.op == "linear" and (matrix := self.matrices.get(matrix_key(node))):
            formats = [f for f in self.options[matrix.name] if isinstance(f, MatrixFormat)]
            return self._chosen(matrix.name, [matrix.product(node.inputs[0], f) for f in formats])
        return node

    def _angle(self, kind: str, slot: str, value: Node, turns: Node) -> Node:
        part, results = angle_name(slot), []
        for codec in self.codecs[part]:
            assert isinstance(codec, AngleCodec)
            advance = codec.advance(ops.expand(turns, codec.decoded.shape))
            self.writes |= advance.writes
            results.append(advance.angle if kind == "phase" else turned(value, advance.excess))
        return self._chosen(part, results)

    def _chosen(self, part: str, values: list[Node]) -> Node:
        result = values[0]
        for index, value in enumerate(values[1:], 1):
            at = list(self.options).index(part)
            switch = ops.take(self.switches.read(), -1, at, at + 1)
            result = ops.apply("if_equal", switch, index, value, result)
        return result


def _pruned(graph: Graph) -> Graph:
    """Without the slots that no output depends on."""
    step, live = graph.entries["step"], set[str]()
    roots = [node for entry in graph.entries.values() for node in entry.outputs.values()]
    while found := {node.arg for node in in_order(roots) if node.op == "slot"} - live:
        live |= found
        roots = [step.writes[name] for name in found if name in step.writes]
    writes = {name: node for name, node in step.writes.items() if name in live}
    slots = {name: slot for name, slot in graph.slots.items() if name in live}
    return replace(
        graph, slots=slots, entries=graph.entries | {"step": replace(step, writes=writes)}
    )
