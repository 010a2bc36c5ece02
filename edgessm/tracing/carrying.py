"""Gives state to the torch layers and calls that work across time and can run on a stream."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from edgessm import nn

_RECURRENT = (torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN)
_MEANS = ("mean", "adaptive_avg_pool1d", "adaptive_avg_pool2d")


class _Carrying(torch.nn.RNNBase):
    """Goes before torch's GRU, LSTM or RNN among a layer's classes."""

    hidden: nn.Slot
    cell: nn.Slot  # of an LSTM

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        slots = [self.hidden, self.cell] if self.mode == "LSTM" else [self.hidden]
        if hx is None:
            batch = input.shape[0 if self.batch_first else 1]
            sizes = [self.proj_size or self.hidden_size, self.hidden_size]
            hx = [input.new_zeros(self.num_layers, batch, size) for size in sizes]
        starts = tuple(  # a slot has the batch first, and torch the layers
            slot.read(initial.transpose(0, 1)).transpose(0, 1).contiguous()
            for slot, initial in zip(slots, tree_leaves(hx), strict=False)
        )
        output, ends = super().forward(input, starts if len(starts) > 1 else starts[0])
        for slot, end in zip(slots, tree_leaves(ends), strict=True):
            slot.write(end.transpose(0, 1))
        return output, ends


def carry_recurrent_layers(module: torch.nn.Module) -> None:
    """Make each one-way GRU, LSTM and RNN of torch, or subclass of one, go on where it ended."""
    for layer, base in product(list(module.modules()), _RECURRENT):
        if isinstance(layer, base) and not layer.bidirectional and not isinstance(layer, nn.GRU):
            kind, carrying = type(layer), type(base.__name__, (_Carrying, base), {})
            layer.__class__ = (
                carrying if kind is base else type(kind.__name__, (kind, carrying), {})
            )
            layer.hidden, layer.cell = nn.Slot("recurrent"), nn.Slot("recurrent")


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
