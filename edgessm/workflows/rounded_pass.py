"""A training pass that computes what an exported engine will, with straight-through gradients."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from edgessm.models.tasks import Batch, Losses, TaskModel
from edgessm.nn import State
from edgessm.quant import Precision
from edgessm.quant.matrices import FEWEST_INPUTS, SMALLEST_PEAK
from edgessm.quant.state import largest_code
from edgessm.quant.weights import best_clippings
from edgessm.training import Pass
from edgessm.workflows.rounded_state import RoundedState, straight_through

Result = TypeVar("Result")


class RoundedPass(Pass):
    def __init__(self, model: TaskModel, precision: Precision) -> None:
        super().__init__(model)
        self.precision, self.format = precision, precision.matrix()[0]
        self.matrices = dict(_matrices(model)) if self.format.weight_bits < 32 else {}
        self.clippings = {
            name: best_clippings(matrix.detach().cpu(), self.format.weight_bits).to(matrix.device)
            for name, matrix in self.matrices.items()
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
        found = self.with_rounded_matrices(lambda: [losses(part, state) for part in parts])
        columns = zip(
            *(torch.broadcast_tensors(*map(torch.as_tensor, x)) for x in found), strict=True
        )
        return Losses(*(torch.cat(column, dim=1).to(batch.present.device) for column in columns))

    def with_rounded_matrices(self, call: Callable[[], Result]) -> Result:
        """Make a call that uses the model, while its matrices and their inputs are rounded."""
        weights = {f"model.{name}": self._rounded(name) for name in self.matrices}
        with _RoundedInputs(self.format.input_bits) if weights else nullcontext():
            return torch.func.functional_call(_Caller(self.model), weights, (call,))

    @torch.no_grad()
    def finish(self) -> None:
        """Training fits 4-bit codes and not the weights behind them, so the codes are kept."""
        if self.format.weight_bits == 4:
            for name, matrix in self.matrices.items():
                matrix.copy_(self._rounded(name))

    def _rounded(self, name: str) -> Tensor:
        return _rounded_rows(self.matrices[name], self.format.weight_bits, self.clippings[name])


class _Caller(nn.Module):
    """`functional_call` swaps a module's weights only for the length of its `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Result]) -> Result:
        return call()


class _RoundedInputs(TorchFunctionMode):
    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = bits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and args[0].shape[-1] >= FEWEST_INPUTS:
            args = (_rounded_rows(args[0], self.bits), *args[1:])
        return func(*args, **kwargs or {})


def _rounded_rows(x: Tensor, bits: int, clipping: Tensor | float = 1.0) -> Tensor:
    """Each row on a symmetric grid, which ends at the share `clipping` of its peak."""
    values, largest = x.detach(), largest_code(bits)
    step = (values.abs().amax(dim=-1, keepdim=True) * clipping).clamp(min=SMALLEST_PEAK) / largest
    return straight_through(x, (values / step).round().clamp(-largest, largest) * step)


def _matrices(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.GRU):
            for name, weight in layer.named_parameters(prefix, recurse=False):
                if weight.ndim == 2 and weight.shape[1] >= FEWEST_INPUTS:
                    yield name, weight


def _events(batch: Batch) -> list[Batch]:
    def event(at: slice) -> Batch:
        now, following = ({name: x[:, at] for name, x in part.items()} for part in batch[:2])
        return Batch(now, following, *(mask[:, at] for mask in batch[2:]))

    return [event(slice(at, at + 1)) for at in range(batch.present.shape[1])]
