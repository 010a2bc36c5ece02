"""The parts of a float graph that each get a format, and how many bits they start with."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from edgessm.errors import ExportError
from edgessm.graph import Graph, Slot
from edgessm.quant.buffering import can_buffer
from edgessm.quant.formats import Format, StateFormat
from edgessm.quant.precision import Precision
from edgessm.quant.statistics import StateStatistics

# Rounding errors add up over a channel's memory, so beyond these many events it needs these bits.
BITS_FOR_MEMORY = {200: 8, 4000: 16}
GROUPS = 4  # of channels in a state, sorted by memory
VECTOR_CHANNELS = 16  # a group along the lanes holds whole vectors


@dataclass(frozen=True)
class Part:
    ladder: list[Format]  # the format that it starts with, then those it may be raised to
    values: int
    slot: str | None = None
    axis: int = -1
    channels: tuple[int, ...] | None = None  # if it is only a group of its slot's
    narrowest: Format | None = None  # what was asked for, which a long memory may rule out

    @property
    def asked(self) -> Format:
        return self.narrowest or self.ladder[0]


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
        raise ExportError(
            "--round-every needs a scan with one decay per head, as in Mamba-2 and -3."
        )
    for name, slot in graph.slots.items():
        if slot.role == "window":
            parts[name] = Part([*precision.window()], slot.initial.size, name)
        elif slot.role == "recurrent":
            ladder = precision.state()
            if name not in buffered:
                ladder = [StateFormat(format.bits, format.rounding) for format in ladder]
            parts |= _state_parts(slot, ladder, statistics.get(name))
    return parts


def _state_parts(
    slot: Slot, ladder: list[StateFormat], statistics: StateStatistics | None
) -> dict[str, Part]:
    shape = slot.initial.shape
    if statistics is None or len(ladder) == 1:
        return {slot.name: Part([*ladder], slot.initial.size, slot.name)}

    def part(memory_events: float, share: float = 1, **where: Any) -> Part:
        roundings = memory_events / ladder[0].round_every
        needed = max((b for limit, b in BITS_FOR_MEMORY.items() if roundings > limit), default=0)
        wide_enough: list[Format] = [format for format in ladder if format.bits >= needed]
        values = round(slot.initial.size * share)
        return Part(wide_enough, values, slot.name, narrowest=ladder[0], **where)

    memory = np.broadcast_to(statistics.memory_events, shape or (1,))
    axis, unit = (-3, 1) if len(shape) == 3 else (-1, VECTOR_CHANNELS)
    whole = len(shape) not in (2, 3) or shape[-2] == 1 or ladder[0].round_every > 1
    units = 0 if whole else shape[axis] // unit
    if units < 2:
        return {slot.name: part(memory.max())}

    slowest = np.moveaxis(memory, axis, 0).reshape(shape[axis], -1).max(axis=1)
    order = np.argsort(-slowest, kind="stable")
    cuts = {units * at // GROUPS for at in range(GROUPS)}
    cuts |= {-(-int((slowest > limit).sum()) // unit) for limit in BITS_FOR_MEMORY}
    bounds = [*sorted(cut * unit for cut in cuts if cut < units), len(order)]
    return {
        f"{slot.name}[{start}:{stop}]": part(
            slowest[order[start]],
            share=(stop - start) / len(order),
            axis=axis,
            channels=tuple(sorted(order[start:stop].tolist())),
        )
        for start, stop in pairwise(bounds)
    }
