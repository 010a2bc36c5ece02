"""A training pass that computes what an exported engine will, with straight-through gradients."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from edgessm.bundle.formats import MatrixFormat
from edgessm.models.tasks import Batch, Losses, TaskModel
from edgessm.nn import State
from edgessm.quant import Precision
from edgessm.quant.matrices import FEWEST_INPUTS, SMALLEST_PEAK
from edgessm.quant.state import largest_code
from edgessm.quant.weights import best_clippings
from edgessm.training import Pass
from edgessm.workflows.rounded_state import RoundedState, straight_through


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
        if func is F.linear and args[0].shape[-1] >= FEWEST_INPUTS:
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
    step = (values.abs().amax(dim=-1, keepdim=True) * clipping).clamp(min=SMALLEST_PEAK) / largest
    return straight_through(x, (values / step).round().clamp(-largest, largest) * step)


def _matrices(model: nn.Module) -> Iterator[Tensor]:
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.GRU):
            for weight in layer.parameters(recurse=False):
                if weight.ndim == 2 and weight.shape[1] >= FEWEST_INPUTS:
                    yield weight


def _events(batch: Batch) -> list[Batch]:
    def event(at: slice) -> Batch:
        now, following = ({name: x[:, at] for name, x in part.items()} for part in batch[:2])
        return Batch(now, following, *(mask[:, at] for mask in batch[2:]))

    return [event(slice(at, at + 1)) for at in range(batch.present.shape[1])]
