"""The parts of a float graph that each get a format, and how many bits they start with."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from edgessm.bundle.formats import Format, StateFormat
from edgessm.errors import ExportError
from edgessm.graph import Graph, Slot
from edgessm.graph.graph import in_order
from edgessm.quant.buffering import can_buffer
from edgessm.quant.precision import Precision
from edgessm.quant.statistics import ROUNDED_WIDTHS, StateStatistics

# Rounding errors add up over a channel's memory. Beyond these many, it needs twice the bits.
MOST_ROUNDINGS = {4: 200, 8: 4000}
# A state that hardly reaches the outputs needs only to keep that noise from setting its scale.
NEGLIGIBLE_ERROR = 0.0025
MOST_ROUNDINGS_IF_NEGLIGIBLE = {4: 200, 8: 60_000}
GROUP_STARTS = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4)  # among channels sorted by how much they matter
VECTOR_CHANNELS = 16  # a group along the lanes holds whole vectors


@dataclass(frozen=True)
class Part:
    ladder: list[Format]  # the format that it starts with, then those it may be raised to
    values: int
    slot: str | None = None
    axis: int = -1
    channels: tuple[int, ...] | None = None  # if it is only a group of its slot's
    narrowest: Format | None = None  # what was asked for, which a long memory may rule out
    squared_errors: dict[int, float] = field(default_factory=dict)  # of outputs, predicted, by bits

    def is_widened(self, format: Format) -> bool:
        return format in self.ladder and format != (self.narrowest or self.ladder[0])

    def ladder_from(self, format: Format) -> list[Format]:
        return (
            self.ladder[self.ladder.index(format) :]
            if format in self.ladder
            else [format, *self.ladder]
        )


def angle_name(slot: str) -> str:
    """A phase is a part under its own name; a rotating state's angle is one beside it."""
    return slot if slot.endswith(".angle") else f"{slot}.angle"


def slot_parts(
    graph: Graph, precision: Precision, statistics: dict[str, StateStatistics]
) -> dict[str, Part]:
    """States with `statistics` are divided into groups of channels."""
    parts, buffered = {}, set()
    for node in graph.entries["step"].nodes():
        if node.op == "mark" and node.arg[0] != "decay":
            angles = node.size // 2 if node.arg[0] == "rotation" else node.size
            parts[angle_name(node.arg[1])] = Part([*precision.angle()], angles, node.arg[1])
        elif node.op == "mark" and can_buffer(node.inputs[1:]):
            buffered.add(node.arg[1])
    if precision.round_every > 1 and not buffered:
        raise ExportError("--round-every needs a scan with one decay per head. Leave it out.")
    for name, slot in graph.slots.items():
        if slot.role == "window":
            parts[name] = Part([*precision.window()], slot.initial.size, name)
        elif slot.role == "recurrent":
            ladder = precision.state()
            if precision.scale_unknown and _holds_features(graph, name):
                ladder = ladder[-1:]
            if name not in buffered:
                ladder = [StateFormat(format.bits, format.rounding) for format in ladder]
            parts |= _state_parts(slot, ladder, statistics.get(name))
    return parts


def _holds_features(graph: Graph, slot: str) -> bool:
    """Whether features reach a slot with no matrix between, and so each in its own unit."""
    writes, seen, found = graph.entries["step"].writes, set[str](), {slot}
    while found:
        seen |= found
        nodes = in_order([writes[name] for name in found], lambda node: node.op != "linear")
        if any(node.op == "input" and node.arg == "x" for node in nodes):
            return True
        found = {node.arg for node in nodes if node.op == "slot" and node.arg in writes} - seen
    return False


def _state_parts(
    slot: Slot, ladder: list[StateFormat], statistics: StateStatistics | None
) -> dict[str, Part]:
    shape = slot.initial.shape
    if statistics is None or len(ladder) == 1:
        return {slot.name: Part([*ladder], slot.initial.size, slot.name)}
    axis, unit = (-3, 1) if len(shape) == 3 else (-1, VECTOR_CHANNELS)

    def by_channel(values: np.ndarray) -> np.ndarray:
        moved = np.moveaxis(np.broadcast_to(values, shape or (1,)), axis, 0)
        return moved.reshape(len(moved), -1)

    errors = {
        b: by_channel(statistics.squared_output_errors(b)).sum(axis=1) for b in ROUNDED_WIDTHS
    }
    negligible = 0 < errors[8].sum() < NEGLIGIBLE_ERROR**2
    memory = by_channel(statistics.memory_events).max(axis=1)
    needed = np.full(len(memory), ladder[0].bits)
    for bits, most in (MOST_ROUNDINGS_IF_NEGLIGIBLE if negligible else MOST_ROUNDINGS).items():
        roundings = by_channel(statistics.remembered_roundings(bits)).max(axis=1)
        needed[(needed == bits) & (roundings > most * ladder[0].round_every)] *= 2

    def part(channels: np.ndarray) -> Part:
        return Part(
            [format for format in ladder if format.bits >= needed[channels].max()],
            slot.initial.size // len(needed) * len(channels),
            slot.name,
            axis,
            tuple(sorted(channels.tolist())) if len(channels) < len(needed) else None,
            narrowest=ladder[0],
            squared_errors={bits: float(x[channels].sum()) for bits, x in errors.items()},
        )

    order = np.lexsort((-memory, -errors[4], -needed))
    whole = len(shape) not in (2, 3) or shape[-2] == 1 or ladder[0].round_every > 1
    units = 0 if whole else shape[axis] // unit
    if units < 2:
        return {slot.name: part(order)}
    cuts = {int(units * share) for share in GROUP_STARTS}
    cuts |= {-(-int((needed >= bits).sum()) // unit) for bits in np.unique(needed)}
    bounds = [*sorted(cut * unit for cut in cuts if cut < units), len(order)]
    return {f"{slot.name}[{a}:{b}]": part(order[a:b]) for a, b in pairwise(bounds)}
