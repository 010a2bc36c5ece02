"""Rounding a scan's state once in several events, with the writes in between kept aside.

Error grows with the number of roundings that a state remembers, so this divides it by the root
of that many events. It needs one decay per head: the state is then a multiple of the rounded one
plus a few outer products. Every event does the same work, so there is no spike in latency.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgessm.bundle.formats import StateFormat, WindowFormat
from edgessm.graph import Node, Slot
from edgessm.graph import node as ops
from edgessm.quant.state import Writes, state_codec, window_codec


@dataclass(frozen=True)
class BufferedCodec:
    slots: list[Slot]
    decoded: Node
    encode: Callable[..., Writes]  # from the new value, and the facts of its decay mark


def can_buffer(facts: tuple[Node, ...]) -> bool:
    return len(facts) == 3 and facts[0].extent(-1) == facts[0].extent(-2) == 1


def buffered_codec(slot: Slot, format: StateFormat, facts: tuple[Node, ...]) -> BufferedCodec:
    """The facts are the log decay [heads, 1, 1], k [writes, heads, N] and v [writes, heads, P]."""
    decay, *factors = facts
    heads, writes = decay.extent(-3), factors[1].extent(-3)
    depth = (format.round_every - 1) * writes

    def zeros(name: str, *shape: int) -> Slot:
        return Slot(f"{slot.name}.{name}", "window", ops.const(np.zeros(shape)).arg)

    roundings = Slot(f"{slot.name}.roundings", "counter", np.zeros((), np.int32), "int32")
    position, base_decay = zeros("position"), zeros("decay", heads, 1, 1)
    weights = zeros("weights", depth, heads, 1)  # what each waiting write has decayed to
    base = state_codec(slot, format, roundings.read())
    waiting = [
        window_codec(zeros(name, depth, x.extent(-2), x.extent(-1)), WindowFormat(8))
        for name, x in zip("kv", factors, strict=True)
    ]

    decoded = base.decoded * ops.apply("exp", base_decay.read())
    for at in range(depth):
        k, v, weight = (
            ops.take(x, -3, at, at + 1) for x in (*(c.decoded for c in waiting), weights.read())
        )
        v = v * weight
        decoded += ops.reshape(k, [*k.shape, 1]) * ops.reshape(v, [v.extent(-2), 1, v.extent(-1)])

    def encode(value: Node, decay: Node, *factors: Node) -> Writes:
        def when_due(due: Node | float, otherwise: Node) -> Node:
            return ops.apply("if_equal", position.read(), format.round_every - 1, due, otherwise)

        def shifted(old: Node, new: Node) -> Node:
            return ops.concat([ops.take(old, -3, writes, None), new], -3)

        stored = {s.name: s.read() for s in base.slots}
        result = {name: when_due(x, stored[name]) for name, x in base.encode(value).items()}
        for codec, factor in zip(waiting, factors, strict=True):
            result |= codec.encode(shifted(codec.decoded, factor))
        decayed = weights.read() * ops.reshape(ops.apply("exp", decay), [heads, 1])
        return result | {
            weights.name: when_due(0, shifted(decayed, ops.const(np.ones((writes, heads, 1))))),
            base_decay.name: when_due(0, base_decay.read() + decay),
            position.name: when_due(0, position.read() + 1),
            roundings.name: roundings.read() + ops.apply("to_int", when_due(1, ops.const(0))),
        }

    buffers = [s for codec in waiting for s in codec.slots]
    own = [roundings, position, base_decay, weights]
    return BufferedCodec([*base.slots, *buffers, *own], decoded, encode)
