"""A torch model's state, rounded at every event by the very codecs that an export builds in.

Gradients pass straight through each rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from edgessm import nn
from edgessm.bundle.formats import AngleFormat
from edgessm.graph import Entry, Node, Slot
from edgessm.graph import node as ops
from edgessm.graph.interpreter import BatchedEntry, Values
from edgessm.nn.state import Mark
from edgessm.quant import Precision
from edgessm.quant.angles import angle_codec, turned
from edgessm.quant.dither import COUNTER
from edgessm.quant.state import Codec, Writes, state_codec, window_codec


def straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    """The value of `rounded`, with the gradient of `exact`."""
    return rounded + (exact - exact.detach())


@dataclass
class _Rounder:
    """The stored form of one slot or angle, for a batch of streams."""

    write: BatchedEntry
    read: BatchedEntry | None  # None: `write` gives the result
    stored: Values

    def advance(self, **inputs: Tensor) -> Values:
        arrays = {name: x.detach().cpu().numpy() for name, x in inputs.items()}
        outputs, self.stored = self.write(self.stored, arrays)
        return outputs

    def in_place_of(self, exact: Tensor, outputs: Values | None = None) -> Tensor:
        if self.read:
            outputs, _ = self.read(self.stored, {})
        assert outputs is not None
        rounded = torch.tensor(outputs["value"], device=exact.device)
        return straight_through(exact, rounded.reshape(-1, *exact.shape[1:]))


class RoundedState(nn.State):
    """For passes of one event. Every part has the bits that `precision` starts it with."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.precision = precision
        self.rounders: dict[tuple[nn.Slot, int, str], _Rounder] = {}

    def read(self, slot: nn.Slot, initial: Tensor) -> Tensor:
        key = slot, self.uses[slot], "value"
        rounds = slot.role in ("recurrent", "window") and self.precision.state()[0].bits < 32
        if key in self.rounders or not rounds:
            return super().read(slot, initial)
        self.rounders[key] = _slot_rounder(self._codec(slot.role, initial[0]), initial)
        return self.rounders[key].in_place_of(initial)

    def write(self, slot: nn.Slot, value: Tensor) -> None:
        if rounder := self.rounders.get((slot, self.uses[slot], "value")):
            value = rounder.in_place_of(value, rounder.advance(value=value))
        super().write(slot, value)

    def mark(self, slot: nn.Slot, kind: Mark, value: Tensor, *facts: Tensor) -> Tensor:
        key, format = (slot, self.uses[slot], kind), self.precision.angle()[0]
        if kind == "decay" or format.bits == 32:
            return value
        if key not in self.rounders:
            self.rounders[key] = _angle_rounder(kind, format, value, *facts)
        rounder = self.rounders[key]
        return rounder.in_place_of(value, rounder.advance(value=value, turns=facts[0]))

    def copy(self) -> "RoundedState":
        other = RoundedState(self.precision)
        other.values = super().copy().values
        other.rounders = {key: replace(rounder) for key, rounder in self.rounders.items()}
        return other

    def _codec(self, role: str, initial: Tensor) -> Codec:
        slot = Slot("slot", role, ops.const(initial.detach().cpu().numpy()).arg)
        if role == "window":
            return window_codec(slot, self.precision.window()[0])
        return state_codec(slot, self.precision.state()[0])


def _slot_rounder(codec: Codec, value: Tensor) -> _Rounder:
    write = _entry(codec.slots, {}, codec.encode(_input("value", value)))
    read = BatchedEntry(Entry({}, {"value": codec.decoded}, {}, {}), codec.slots)
    return _Rounder(write, read, write.initial)


def _angle_rounder(kind: Mark, format: AngleFormat, value: Tensor, turns: Tensor) -> _Rounder:
    turns_node = _input("turns", turns)
    codec = angle_codec(Slot("angle", "phase", np.zeros(turns_node.shape, np.float32)), format)
    advance = codec.advance(turns_node)
    result = advance.angle if kind == "phase" else turned(_input("value", value), advance.excess)
    write = _entry(codec.slots, {"value": result}, advance.writes)
    return _Rounder(write, None, write.initial)


def _input(name: str, batch: Tensor) -> Node:
    return ops.leaf("input", name, batch.shape[1:], "float32")


def _entry(slots: Sequence[Slot], outputs: dict[str, Node], writes: Writes) -> BatchedEntry:
    entry = Entry({}, outputs, {}, writes | {COUNTER.name: COUNTER.read() + 1})
    return BatchedEntry(entry.rewrite(), [*slots, COUNTER])
