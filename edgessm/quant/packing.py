"""Unsigned codes of 4, 8 or 16 bits in planes of bytes, the only small integer TensorRT takes."""

import math

import numpy as np

from edgessm.graph import Node
from edgessm.graph import node as ops
from edgessm.graph.semantics import Shape

PLANES = {4: ["pairs"], 8: ["codes"], 16: ["high", "low"]}


def pack(codes: Node, bits: int) -> list[Node]:
    """The planes for codes that round into `range(2**bits)`."""
    if bits == 8:
        return [codes]  # storing a byte rounds
    whole = ops.apply("round", codes)
    if bits == 16:
        return list(_digits(whole, 256))
    axis = -2
    if whole.extent(-2) % 2:  # rows cannot pair up, so the two halves of all the values do
        spare = ops.const(np.zeros(whole.size % 2))
        whole, axis = ops.concat([ops.reshape(whole, [whole.size]), spare], -1), -1
    half = whole.extent(axis) // 2
    return [ops.take(whole, axis, None, half) * 16 + ops.take(whole, axis, half, None)]


def unpack(planes: list[Node], bits: int, shape: Shape) -> Node:
    if bits != 4:
        return planes[0] if bits == 8 else planes[0] * 256 + planes[1]
    nibbles = _digits(planes[0], 16)
    if len(shape) > 1 and shape[-2] % 2 == 0:
        return ops.concat(nibbles, -2)
    return ops.reshape(ops.take(ops.concat(nibbles, -1), -1, None, math.prod(shape)), shape)


def _digits(whole: Node, base: int) -> tuple[Node, Node]:
    high = ops.apply("floor", whole * (1 / base))
    return high, high * -base + whole
