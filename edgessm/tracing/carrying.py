"""Gives state to the torch layers and calls that work across time and can run on a stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edgessm import nn

_MEANS = ("mean", "adaptive_avg_pool1d", "adaptive_avg_pool2d")


def carry_recurrent_layers(module: torch.nn.Module) -> None:
    """Make each one-way GRU, LSTM and RNN of torch start from where it last ended."""
    for layer in list(module.modules()):
        ours = isinstance(layer, nn.GRU)
        if isinstance(layer, torch.nn.RNNBase) and not layer.bidirectional and not ours:
            layer.hidden = nn.Slot("recurrent")
            if isinstance(layer, torch.nn.LSTM):
                layer.cell = nn.Slot("recurrent")
            layer.register_forward_pre_hook(_read_hidden, with_kwargs=True)
            layer.register_forward_hook(_write_hidden)


def _slots(layer: torch.nn.Module) -> list[nn.Slot]:
    return [child for child in layer.children() if isinstance(child, nn.Slot)]


def _each(hidden: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [hidden] if isinstance(hidden, Tensor) else hidden


def _read_hidden(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    given = dict(zip(("input", "hx"), args, strict=False)) | kwargs
    x, initial = given["input"], given.get("hx")
    if initial is None:
        batch = x.shape[0 if layer.batch_first else 1]
        sizes = [layer.proj_size or layer.hidden_size, layer.hidden_size]
        initial = [x.new_zeros(layer.num_layers, batch, size) for size in sizes]
    hidden = tuple(  # a slot has the batch first, and torch the layers
        slot.read(start.transpose(0, 1)).transpose(0, 1).contiguous()
        for slot, start in zip(_slots(layer), _each(initial), strict=False)
    )
    return (x, hidden if len(hidden) > 1 else hidden[0]), {}


def _write_hidden(layer: torch.nn.Module, args: object, output: tuple[Tensor, Any]) -> None:
    for slot, value in zip(_slots(layer), _each(output[1]), strict=True):
        slot.write(value.transpose(0, 1))


class MeanOverTime(nn.RunningMean):
    """From what a mean gives for one event, to what it gives for all the events so far."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(1, 1, -1)).reshape(x.shape)


class Means(TorchFunctionMode):
    """Numbers the means that a pass takes, and sends some on through a `MeanOverTime`."""

    def __init__(self, over_time: Mapping[str, Any] | torch.nn.ModuleDict) -> None:
        super().__init__()
        self.over_time = over_time
        self.shapes: list[tuple[torch.Size, torch.Size]] = []  # of each one's input and result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") not in _MEANS:
            return result
        number = str(len(self.shapes))
        self.shapes.append(((args[0] if args else kwargs["input"]).shape, result.shape))
        return self.over_time[number](result) if number in self.over_time else result


def means_over_time(short: Means, long: Means) -> torch.nn.ModuleDict:
    """From passes at two lengths, the means whose input grew and whose result did not."""
    pairs = enumerate(zip(short.shapes, long.shapes, strict=False))
    return torch.nn.ModuleDict(
        {str(at): MeanOverTime() for at, (a, b) in pairs if a[0] != b[0] and a[1] == b[1]}
    )
