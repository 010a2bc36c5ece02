"""Turns a float graph into the graph of a plan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from edgessm.bundle.formats import (
    AngleFormat,
    Format,
    MatrixFormat,
    Plan,
    StateFormat,
    WindowFormat,
)
from edgessm.graph import Entry, Graph, Node, Slot
from edgessm.graph import node as ops
from edgessm.graph.rings import with_rings
from edgessm.graph.semantics import ELEMENTWISE
from edgessm.graph.verify import verify
from edgessm.quant.matrices import find_matrices
from edgessm.quant.precision import Part, Precision, slot_parts
from edgessm.quant.rewriting import rewrite
from edgessm.quant.statistics import Statistics

# Splits a state into groups of channels, so that each can have its own bits.
#
# The update of the state is split with it. Only the narrow vectors that enter and leave are
# reordered, and each group still fuses into one kernel.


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


# Spends a preset's spare state bytes on the channels that matter most to the outputs.


BYTE_SHARES = {"int8": 1 / 3, "int4": 1 / 4.5}  # of the float32 state's
STATE_SHARE_OF_BUDGET = 1 / 3
CLOCK_BYTES = 16


def allocate(quantizer: Quantizer, plan: Plan, preset: str, budget: float) -> Plan:
    """Widen groups of channels until their predicted error is small, or the bytes are used up."""
    if preset not in BYTE_SHARES:
        return plan
    plan, parts = dict(plan), quantizer.parts
    exact_bytes = _state_bytes(quantizer.graph)

    def spare_bytes(plan: Plan) -> float:
        used = _state_bytes(quantizer.apply(plan))
        return exact_bytes * BYTE_SHARES[preset] - used - CLOCK_BYTES

    spare = spare_bytes(plan)
    if spare < 0:  # slow channels took it all; narrower windows may make up for them
        windows = (name for name, format in plan.items() if format == WindowFormat(16))
        thrifty = plan | {name: WindowFormat(8) for name in windows if len(parts[name].ladder) > 1}
        return thrifty if spare_bytes(thrifty) >= 0 else drop_costly_angle_formats(quantizer, plan)

    states = {name: f for name, f in plan.items() if isinstance(f, StateFormat) and f.bits < 16}
    errors = {name: parts[name].squared_errors.get(f.bits, 0) for name, f in states.items()}
    for name in sorted(
        errors, key=lambda name: -errors[name] / parts[name].values / states[name].bits
    ):
        if sum(errors.values()) <= (budget * STATE_SHARE_OF_BUDGET) ** 2:
            break
        added_bytes = parts[name].values * states[name].bits / 8
        if added_bytes <= spare and len(parts[name].ladder) > 1:
            plan[name], errors[name], spare = parts[name].ladder[1], 0, spare - added_bytes
    return plan


def drop_costly_angle_formats(quantizer: Quantizer, plan: Plan) -> Plan:
    """A rotating state keeps no angle in float32, and an accumulator per mode in fewer bits.

    Where those would leave the state no smaller than float32's, they go, unless set by name.
    """
    slots, parts = quantizer.graph.slots, quantizer.parts
    exact = {
        name: AngleFormat()
        for name in plan
        if AngleFormat() in parts[name].ladder and slots[parts[name].slot or ""].role != "phase"
    }
    if exact and _state_bytes(quantizer.apply(plan)) >= _state_bytes(quantizer.graph):
        return plan | exact
    return plan


def _state_bytes(graph: Graph) -> int:
    return sum(slot.nbytes for slot in graph.slots.values())
