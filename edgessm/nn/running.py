"""Sums and means over all the events so far."""

import torch
from torch import Tensor, nn

from edgessm.nn.state import Slot


class RunningSum(nn.Module):
    """At each event of [batch, length, ...], the sum up to and including it."""

    def __init__(self) -> None:
        super().__init__()
        self.total = Slot("exact")

    def forward(self, x: Tensor) -> Tensor:
        totals = self.total.read(torch.zeros_like(x[:, 0]))[:, None] + _cumulate(x)
        self.total.write(totals[:, -1])
        return totals


class RunningMean(nn.Module):
    """At each event of [batch, length, ...], the mean up to and including it."""

    def __init__(self) -> None:
        super().__init__()
        self.count = RunningSum()
        self.mean = Slot("exact")  # not the sum, which would outgrow what one event adds to it

    def forward(self, x: Tensor) -> Tensor:
        counts = self.count(x.new_ones(*x.shape[:2], *[1] * (x.ndim - 2)))
        earlier = self.mean.read(torch.zeros_like(x[:, 0]))[:, None]
        means = earlier + _cumulate(x - earlier) / counts
        self.mean.write(means[:, -1])
        return means


class Phase(nn.Module):
    """The running sum of angles [batch, length, ...] in turns, wrapped into [-1/2, 1/2]."""

    def __init__(self) -> None:
        super().__init__()
        self.angle = Slot("phase")

    def forward(self, turns: Tensor) -> Tensor:
        earlier = self.angle.read(torch.zeros_like(turns[:, 0]))[:, None]
        # Over a long sequence, the whole turns would use up float32's digits before the wrap.
        totals = earlier + (turns if turns.shape[1] == 1 else turns.double().cumsum(dim=1))
        angles = (totals - totals.round()).to(turns.dtype)
        if turns.shape[1] == 1:
            angles = self.angle.mark("phase", angles, turns)
        self.angle.write(angles[:, -1])
        return angles


def _cumulate(x: Tensor) -> Tensor:
    return x if x.shape[1] == 1 else x.cumsum(dim=1)  # a traced step needs no such operator
