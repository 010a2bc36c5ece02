"""Slots in fewer bits. Decoding and encoding are graph nodes, so every back end gets them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from edgessm.graph import Node, Slot
from edgessm.graph import node as ops
from edgessm.quant.dither import dither
from edgessm.quant.formats import SlotFormat

SMALLEST_SCALE = 1e-25
KEEP_NORMAL = 1e-30  # added to a float state, so that a long decay never reaches denormals

# A scale is held while the largest value needs at least this share of it. Recomputing it at every
# event either runs away or, by rounding, stops slow decay.
HELD_FROM = 0.75
HEADROOM = 1.06


@dataclass(frozen=True)
class Codec:
    """The slots that stand for one float slot."""

    slots: list[Slot]
    decoded: Node
    encode: Callable[[Node], list[Node]]  # from the new value, what to write to each slot


def codec(slot: Slot, format: SlotFormat) -> Codec:
    if format.bits == 32:
        floor = KEEP_NORMAL if slot.role == "recurrent" else 0
        return Codec([slot], slot.read(), lambda value: [value + floor])
    if slot.role == "recurrent":
        return _scaled_codes(slot, format.bits)
    narrow = replace(slot, storage="bfloat16")
    return Codec([narrow], narrow.read(), lambda value: [value])


def _scaled_codes(slot: Slot, bits: int) -> Codec:
    """Dithered codes. The rows of each channel share a bfloat16 scale."""
    zero = 2 ** (bits - 1)
    largest = (zero - 1) * 0.9999  # so that no offset carries a code out of range

    def encode(value: Node, held: Node, offsets: Node | float) -> list[Node]:
        needed = ops.reduce("amax", abs(value), -2) * (1 / largest)
        fresh = ops.apply("round_bfloat16", ops.apply("max", needed * HEADROOM, SMALLEST_SCALE))
        scale = ops.apply("if_less", needed, held * HELD_FROM, fresh, held)
        scale = ops.apply("if_less", held, needed, fresh, scale)
        return [*_to_bytes(value * (1 / scale) + (offsets + zero), bits), scale]

    initial = encode(ops.const(slot.initial), ops.const(SMALLEST_SCALE * 2), 0.0)
    names = [f"{slot.name}.{part}" for part in (*_BYTE_NAMES[bits], "scales")]
    *planes, scales = (
        Slot(name, slot.role, start.arg, "bfloat16" if start is initial[-1] else "uint8")
        for name, start in zip(names, initial, strict=True)
    )
    held = scales.read()
    decoded = _from_bytes([plane.read() for plane in planes], bits) * held + held * -zero
    offsets = dither(decoded.extent(-2))
    return Codec([*planes, scales], decoded, lambda value: encode(value, held, offsets))


# TensorRT has no 16-bit integers, so such codes are two planes of bytes.
_BYTE_NAMES = {8: ["codes"], 16: ["high", "low"]}


def _to_bytes(codes: Node, bits: int) -> list[Node]:
    if bits == 8:
        return [codes]
    whole = ops.apply("round", codes)
    high = ops.apply("floor", whole * (1 / 256))
    return [high, high * -256 + whole]


def _from_bytes(planes: list[Node], bits: int) -> Node:
    return planes[0] if bits == 8 else planes[0] * 256 + planes[1]
