"""When the hybrid attends, and how far back."""

import torch
from torch import Tensor, nn

from edgessm.models.readings import PENALTY, SIGNALS, report
from edgessm.nn import Slot

MONITOR_SHARE = 0.05  # of the attended events, on data like dev
_PROBE_WIDTH = 16
_SMALLEST_SPREAD = 1e-4
_SILENT = 1e6  # a threshold that no signal reaches


class Gate(nn.Module):
    """Two signals from the SSM alone, each with a threshold.

    saving: the part of the model's uncertainty that attention would remove, as a probe predicts it
    swell:  a monitor; the logarithm of the size of what the SSM adds to the event's own vector
    """

    thresholds: Tensor
    spreads: Tensor

    def __init__(self, d_model: int, share: float) -> None:
        super().__init__()
        self.share = share
        self.probe = nn.Sequential(
            nn.Linear(d_model, _PROBE_WIDTH), nn.SiLU(), nn.Linear(_PROBE_WIDTH, 1)
        )
        self.register_buffer("thresholds", torch.tensor([0.0, _SILENT]))
        self.register_buffer("spreads", torch.ones(2))

    def forward(self, hidden: Tensor, added: Tensor) -> Tensor:
        """[batch, length]: the louder signal's excess over its threshold, where 1 is usual."""
        swell = added.square().mean(dim=-1, keepdim=True).log1p()
        signals = torch.cat([self.probe(hidden), swell], dim=-1)
        report(SIGNALS, signals)
        return ((signals - self.thresholds) / self.spreads).amax(dim=-1)

    def explore(self, hidden: Tensor) -> Tensor:
        """The weight of attention in training: 0 or 1 at random, so that the model learns both.

        The loss's slope in the weight, averaged over both ends, is the trapezoid rule for what
        attention changes. Passed straight through and held by a square, it is the probe's target.
        """
        saving = self.probe(hidden.detach())[..., 0]
        report(PENALTY, saving.square() / 2)
        return torch.rand_like(saving).round() + (saving - saving.detach())

    def calibrate(self, signals: Tensor) -> None:
        """Set the thresholds so that the gate opens for `share` of these events, [events, 2]."""
        saving, swell = signals.unbind(dim=-1)
        swell_limit = _exceeded_by(swell, self.share * MONITOR_SHARE)
        saving = torch.where(swell > swell_limit, saving.max(), saving)  # those attend anyway
        self.thresholds.copy_(torch.stack([_exceeded_by(saving, self.share), swell_limit]))
        excess = (signals - self.thresholds).relu()
        usual = excess.sum(dim=0) / excess.count_nonzero(dim=0).clamp(min=1)
        self.spreads.copy_(usual.clamp(min=_SMALLEST_SPREAD))


def _exceeded_by(values: Tensor, share: float) -> Tensor:
    return values.kthvalue(len(values) - int(share * len(values))).values


class Risk(nn.Module):
    """A level from 0 to 1. It rises to any higher demand at once, and falls steadily otherwise."""

    def __init__(self, calm_events: int) -> None:
        super().__init__()
        self.fall = 1 / calm_events
        self.level = Slot("exact")

    def forward(self, demand: Tensor) -> Tensor:
        demand, earlier = demand.clamp(0, 1), self.level.read(torch.zeros_like(demand[:, :1]))
        if demand.shape[1] == 1:
            levels = torch.maximum(earlier - self.fall, demand)
        else:
            falls = torch.full_like(demand, self.fall, dtype=torch.float64).cumsum(dim=1)
            peaks = torch.maximum((demand + falls).cummax(dim=1).values, earlier)
            levels = (peaks - falls).to(demand.dtype)
        self.level.write(levels[:, -1:])
        return levels
