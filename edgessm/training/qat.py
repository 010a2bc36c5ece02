"""A training pass that computes what an exported engine will, with straight-through gradients."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from edgessm.bundle.formats import AngleFormat, MatrixFormat
from edgessm.graph import Entry, GraphSlot, Node
from edgessm.graph import node as ops
from edgessm.graph.interpreter import BatchedEntry, Values
from edgessm.models.tasks import Batch, Losses, TaskModel
from edgessm.nn import GraphSlot as ModuleSlot
from edgessm.nn import State
from edgessm.nn.state import Mark
from edgessm.quant import Precision
from edgessm.quant.angles import angle_codec, turned
from edgessm.quant.matrices import MIN_INPUTS, MIN_PEAK
from edgessm.quant.state import COUNTER, Codec, Writes, largest_code, state_codec, window_codec
from edgessm.quant.weights import best_clippings
from edgessm.training import Pass

# A torch model's state, rounded at every event by the very codecs that an export builds in.
#
# Gradients pass straight through each rounding.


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


class RoundedState(State):
    """For passes of one event. Every part has the bits that `precision` starts it with."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.precision = precision
        self.rounders: dict[tuple[ModuleSlot, int, str], _Rounder] = {}

    def read(self, slot: ModuleSlot, initial: Tensor) -> Tensor:
        key = slot, self.uses[slot], "value"
        rounds = slot.role in ("recurrent", "window") and self.precision.state()[0].bits < 32
        if key in self.rounders or not rounds:
            return super().read(slot, initial)
        self.rounders[key] = _slot_rounder(self._codec(slot.role, initial[0]), initial)
        return self.rounders[key].in_place_of(initial)

    def write(self, slot: ModuleSlot, value: Tensor) -> None:
        if rounder := self.rounders.get((slot, self.uses[slot], "value")):
            value = rounder.in_place_of(value, rounder.advance(value=value))
        super().write(slot, value)

    def mark(self, slot: ModuleSlot, kind: Mark, value: Tensor, *facts: Tensor) -> Tensor:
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
        slot = GraphSlot("slot", role, ops.const(initial.detach().cpu().numpy()).arg)
        if role == "window":
            return window_codec(slot, self.precision.window()[0])
        return state_codec(slot, self.precision.state()[0])


def _slot_rounder(codec: Codec, value: Tensor) -> _Rounder:
    write = _entry(codec.slots, {}, codec.encode(_input("value", value)))
    read = BatchedEntry(Entry({}, {"value": codec.decoded}, {}, {}), codec.slots)
    return _Rounder(write, read, write.initial)


def _angle_rounder(kind: Mark, format: AngleFormat, value: Tensor, turns: Tensor) -> _Rounder:
    turns_node = _input("turns", turns)
    codec = angle_codec(GraphSlot("angle", "phase", np.zeros(turns_node.shape, np.float32)), format)
    advance = codec.advance(turns_node)
    result = advance.angle if kind == "phase" else turned(_input("value", value), advance.excess)
    write = _entry(codec.slots, {"value": result}, advance.writes)
    return _Rounder(write, None, write.initial)


def _input(name: str, batch: Tensor) -> Node:
    return ops.leaf("input", name, batch.shape[1:], "float32")


def _entry(slots: Sequence[GraphSlot], outputs: dict[str, Node], writes: Writes) -> BatchedEntry:
    entry = Entry({}, outputs, {}, writes | {COUNTER.name: COUNTER.read() + 1})
    return BatchedEntry(entry.rewrite(), [*slots, COUNTER])


class RoundedPass(Pass):
    def __init__(self, model: TaskModel, precision: Precision) -> None:
        super().__init__(model)
        self.precision, self.format = precision, precision.matrix()[0]
        self.clippings = {
            matrix: best_clippings(matrix.detach().cpu(), self.format.weight_bits).to(matrix.device)
            for matrix in _matrices(model)
        }
        # Over a sequence, torch's GRU does not show the inputs of its matrices.
        self.stepwise = min(precision.state()[0].bits, precision.angle()[0].bits) < 32 or any(
            isinstance(layer, nn.GRU) for layer in model.modules()
        )

    def start(self) -> State:
        return RoundedState(self.precision)

    def losses(self, batch: Batch, state: State) -> Losses:
        for layer in self.model.modules():
            if isinstance(layer, nn.BatchNorm1d):  # as in an engine; one event has no statistics
                layer.eval()
        parts, losses = _events(batch) if self.stepwise else [batch], super().losses
        with self.rounding_matrices():
            found = [losses(part, state) for part in parts]
        columns = zip(
            *(torch.broadcast_tensors(*map(torch.as_tensor, x)) for x in found), strict=True
        )
        return Losses(*(torch.cat(column, dim=1).to(batch.present.device) for column in columns))

    def rounding_matrices(self) -> AbstractContextManager[Any]:
        """Inside it, the model's matrices and their inputs are rounded."""
        if self.format.weight_bits == 32:
            return nullcontext()
        return _RoundedProducts(self.format, self._rounded_matrices())

    @torch.no_grad()
    def finish(self) -> None:
        """Training fits 4-bit codes and not the weights behind them, so the codes are kept."""
        if self.format.weight_bits == 4:
            for matrix, rounded in self._rounded_matrices().items():
                matrix.copy_(rounded)

    def _rounded_matrices(self) -> dict[Tensor, Tensor]:
        bits = self.format.weight_bits
        return {x: _rounded_rows(x, bits, clipping) for x, clipping in self.clippings.items()}


class _RoundedProducts(TorchFunctionMode):
    def __init__(self, format: MatrixFormat, rounded: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self.format, self.rounded = format, rounded
        self.clippings: dict[bytes, Tensor] = {}  # of the matrices that a model derives

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and args[0].shape[-1] >= MIN_INPUTS:
            x, matrix, *bias = args
            args = (_rounded_rows(x, self.format.input_bits), self._rounded(matrix), *bias)
        return func(*args, **kwargs or {})

    def _rounded(self, matrix: Tensor) -> Tensor:
        if matrix in self.rounded:
            return self.rounded[matrix]
        values, bits = matrix.detach().cpu(), self.format.weight_bits
        if (key := values.numpy().tobytes()) not in self.clippings:
            self.clippings[key] = best_clippings(values, bits).to(matrix.device)
        return _rounded_rows(matrix, bits, self.clippings[key])


def _rounded_rows(x: Tensor, bits: int, clipping: Tensor | float = 1.0) -> Tensor:
    """Each row on a symmetric grid, which ends at the share `clipping` of its peak."""
    values, largest = x.detach(), largest_code(bits)
    step = (values.abs().amax(dim=-1, keepdim=True) * clipping).clamp(min=MIN_PEAK) / largest
    return straight_through(x, (values / step).round().clamp(-largest, largest) * step)


def _matrices(model: nn.Module) -> Iterator[Tensor]:
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.GRU):
            for weight in layer.parameters(recurse=False):
                if weight.ndim == 2 and weight.shape[1] >= MIN_INPUTS:
                    yield weight


def _events(batch: Batch) -> list[Batch]:
    def event(at: slice) -> Batch:
        now, following = ({name: x[:, at] for name, x in part.items()} for part in batch[:2])
        return Batch(now, following, *(mask[:, at] for mask in batch[2:]))

    return [event(slice(at, at + 1)) for at in range(batch.present.shape[1])]
