"""Turns a float graph into the graph of a plan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from edgessm.bundle.formats import AngleFormat, Format, MatrixFormat, Plan
from edgessm.graph import Entry, Graph
from edgessm.graph import node as ops
from edgessm.graph.rings import with_rings
from edgessm.graph.verify import verify
from edgessm.quant.channels import Split, split_slots
from edgessm.quant.matrices import find_matrices
from edgessm.quant.parts import Part, slot_parts
from edgessm.quant.precision import Precision
from edgessm.quant.rewriting import rewrite
from edgessm.quant.statistics import Statistics


class Quantizer:
    """The parts of a float graph: its matrices, windows, angles and groups of state channels."""

    def __init__(self, graph: Graph, statistics: Statistics | None = None) -> None:
        self.graph = verify(graph)
        self.statistics = statistics or Statistics()
        self.matrices = find_matrices(graph)
        for matrix in self.matrices.values():
            matrix.inputs = self.statistics.inputs.get(matrix.name)
            matrix.allows_gptq = self.statistics.allows_gptq
        self.parts: dict[str, Part] = {}

    def plan(self, precision: Precision | str, by_memory: bool = True) -> Plan:
        """Divide the graph into `parts` for a precision, and give the format each starts with."""
        precision = Precision(precision) if isinstance(precision, str) else precision
        parts = {
            m.name: Part([*precision.matrix()], m.weights.size) for m in self.matrices.values()
        }
        parts |= slot_parts(self.graph, precision, self.statistics.states if by_memory else {})
        self.parts |= parts
        return {name: part.ladder[0] for name, part in parts.items()}

    def code_bytes(self, plan: Plan) -> tuple[int, int]:
        """Those of the matrices, and those of the state. Scales are not counted."""
        weight_bits = state_bits = 0
        for name, format in plan.items():
            if isinstance(format, MatrixFormat):
                weight_bits += self.parts[name].values * format.weight_bits
            elif not isinstance(format, AngleFormat):  # an accumulator is 32 bits wide in any case
                state_bits += self.parts[name].values * format.bits
        return weight_bits // 8, state_bits // 8

    def apply(self, plan: Plan) -> Graph:
        """Groups of channels that have the same format share a slot."""
        by_slot: dict[str, dict[Format, list[int]]] = defaultdict(lambda: defaultdict(list))
        options, splits = {}, {}
        for name, format in plan.items():
            part = self.parts[name]
            if part.slot and part.channels:
                by_slot[part.slot][format] += part.channels
                splits[part.slot] = Split(part.axis, {})
            else:
                options[name] = [format]
        for slot, groups in by_slot.items():
            for at, (format, channels) in enumerate(groups.items()):
                name = f"{slot}[{at}]" if len(groups) > 1 else slot
                splits[slot].groups[name], options[name] = tuple(sorted(channels)), [format]
        return self._build(options, {n: s for n, s in splits.items() if len(s.groups) > 1})

    def switchable(self, options: Mapping[str, Sequence[Format]]) -> Graph:
        """A graph that computes each part in all its formats, and passes on one of them.

        The slot `SWITCHES` holds the index chosen for each part, in the order of `options`. One
        compiled engine can then try any plan.
        """
        splits: dict[str, Split] = {}
        for name in options:
            part = self.parts[name]
            if part.slot and part.channels:
                splits.setdefault(part.slot, Split(part.axis, {})).groups[name] = part.channels
        return replace(self._build(options, splits), originals={}, view=None)

    def _build(self, options: Mapping[str, Sequence[Format]], splits: dict[str, Split]) -> Graph:
        slots = self.graph.slots
        reads = {name: slot.read() for name, slot in slots.items()}
        entries = self.graph.entries | {"view": Entry({}, reads, {}, {})}
        graph = verify(with_rings(replace(self.graph, entries=entries)))
        graph = verify(split_slots(graph, splits))
        graph = verify(rewrite(graph, options, self.matrices))
        flat = [ops.reshape(x, [x.size]) for x in graph.entries.pop("view").outputs.values()]
        if not flat:
            return graph
        values = ops.concat(flat, -1)
        view = Entry({}, {"values": values}, {"values": (values.size,)}, {})
        return replace(graph, originals=slots, view=view)
