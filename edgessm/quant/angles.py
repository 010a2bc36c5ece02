"""Angles in fewer bits. All are in turns, so wrapping is dropping the whole part."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgessm.bundle.formats import AngleFormat
from edgessm.graph import GraphSlot, Node
from edgessm.graph import node as ops
from edgessm.quant.state import (
    COUNTER,
    Writes,
    offsets,
    pack,
    plane_slots,
    unpack,
    writes_to,
)

PHASE_BITS = 32


class Advance(NamedTuple):
    """One event's turn, as a format makes it."""

    angle: Node  # the sum of all turns so far
    excess: Node  # how much further than asked this one went
    writes: Writes


@dataclass(frozen=True)
class AngleCodec:
    slots: list[GraphSlot]
    decoded: Node
    advance: Callable[[Node], Advance]


def angle_codec(slot: GraphSlot, format: AngleFormat) -> AngleCodec:
    if format.bits < 32:
        return (_accumulated if format.form == "accumulated" else _stored)(slot, format.bits)

    def advance(turns: Node) -> Advance:
        total = slot.read() + turns
        angle = total if format.form == "unwrapped" else wrapped(total)
        return Advance(angle, ops.const(0), {slot.name: angle})

    return AngleCodec([slot], slot.read(), advance)


def wrapped(turns: Node) -> Node:
    return turns - ops.apply("round", turns)


def turned(pairs: Node, turns: Node) -> Node:
    """Complex pairs [2, modes], rotated."""
    if turns.equals(0):
        return pairs
    cos, sin = (ops.apply(function, turns * (2 * np.pi)) for function in ("cos", "sin"))
    re, im = ops.take(pairs, -2, 0, 1), ops.take(pairs, -2, 1, 2)
    return ops.concat([re * cos - im * sin, re * sin + im * cos], -2)


def _accumulated(slot: GraphSlot, bits: int) -> AngleCodec:
    """As in a numerically controlled oscillator, the error is at most half a step for ever."""
    start = np.asarray(np.rint(slot.initial * 2.0**PHASE_BITS)).astype(np.int64).astype(np.int32)
    phase = slot.field(".phase", start, "int32")
    dropped = PHASE_BITS - bits

    def read(total: Node) -> tuple[Node, Node]:
        """The nearest step, and what is left over."""
        steps = ops.apply("shift_right", total + 2 ** (dropped - 1), dropped)
        left = total - steps * 2**dropped
        return ops.as_float(steps) * 2.0**-bits, ops.as_float(left) * 2.0**-PHASE_BITS

    def advance(turns: Node) -> Advance:
        total = phase.read() + _fixed_point(turns)
        (angle, left), (_, left_before) = read(total), read(phase.read())
        return Advance(angle, left_before - left, {phase.name: total})

    return AngleCodec([phase], ops.as_float(phase.read()) * 2.0**-PHASE_BITS, advance)


def _fixed_point(turns: Node) -> Node:
    """In units of 2⁻³², in two halves, which float32 holds exactly. The last bit is dithered."""
    scaled = wrapped(turns) * 2.0**16
    high = ops.apply("round", scaled)
    rest = (scaled - high) * 2.0**16
    low = ops.apply("floor", rest)
    carry = ops.apply("if_less", 0.5, rest - low + offsets("dither", 1, COUNTER.read()), 1, 0)
    return ops.apply("to_int", high) * 2**16 + ops.apply("to_int", low + carry)


def _stored(slot: GraphSlot, bits: int) -> AngleCodec:
    steps = 2.0**bits

    def planes_of(turns: Node) -> list[Node]:
        whole = ops.apply("round", turns * steps)
        return pack(whole - ops.apply("floor", whole / steps) * steps, bits)

    planes = plane_slots(slot, bits, planes_of(ops.const(slot.initial)))
    decoded = wrapped(unpack([plane.read() for plane in planes], bits, slot.initial.shape) / steps)

    def advance(turns: Node) -> Advance:
        rounded = ops.apply("round", turns * steps) / steps
        angle = wrapped(decoded + wrapped(rounded))
        return Advance(angle, rounded - turns, writes_to(planes, planes_of(angle)))

    return AngleCodec(planes, decoded, advance)
