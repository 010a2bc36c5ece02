"""A Mamba Hawkes process for every event, and attention over recent events for a few of them."""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from edgessm.models.gate import Gate, Risk
from edgessm.models.mhp import MHP, MHPConfig
from edgessm.models.readings import report
from edgessm.models.stack import Stack
from edgessm.models.thp import Span
from edgessm.nn import Delay
from edgessm.nn.attention import Filled, attend, events_ago

# Attention has its full weight from this demand on. It fades in from zero, so that a rounding error
# which tips the gate hardly moves the outputs.
_RAMP = 0.5


class HybridConfig(MHPConfig):
    adjustable = ("share", "min_span", "calm_events")

    attention: Literal["gated", "always", "never"] = "gated"
    share: Annotated[float, Field(gt=0, lt=1)] = 0.15  # of dev events that the gate opens for
    n_heads: PositiveInt = 2
    max_span: Span = 64  # events, at full risk
    min_span: PositiveInt = 8  # in calm
    calm_events: PositiveInt = 32  # from full risk to none

    def build(self) -> Stack:
        return Hybrid(self)


class Recall(nn.Module):
    """Finds a recent event, and reads it and the one after it.

    The window holds the events' own vectors: the SSM's outputs drop what it has no use for.
    The projections of keys and values are folded into those of the query and the result, so an
    event that does not attend only stores its vector.
    """

    def __init__(self, config: HybridConfig) -> None:
        super().__init__()
        self.heads, self.size, width = config.n_heads, config.max_span, config.d_model
        self.norm = config.build_norm()
        self.window, self.filled = Delay(config.max_span), Filled(config.max_span)
        self.in_proj = nn.Linear(2 * width, self.heads * (width + 1))
        self.out_proj = nn.Linear(self.heads * (2 * width + 1), width, bias=False)

    def forward(self, x: Tensor, hidden: Tensor, span: Tensor) -> Tensor:
        x = self.norm(x)
        window = self.window.joined(x)[:, :, None]
        keys, values = window[:, :-1], torch.cat([window[:, :-1], window[:, 1:]], dim=-1)
        asked = self.in_proj(torch.cat([x, hidden], dim=-1)).unflatten(-1, (self.heads, -1))
        distances = events_ago(self.size, hidden).clamp(min=0) * (2 / self.size)
        span = torch.minimum(span, self.filled(span))
        mixed, distance = attend(asked[..., :-1], asked[..., -1], keys, values, distances, span)
        return self.out_proj(torch.cat([mixed.flatten(-2), distance], dim=-1))


class Hybrid(MHP):
    outputs = {"attended": "gate", "span": "gate", "risk": "gate_risk"}

    def __init__(self, config: HybridConfig) -> None:
        super().__init__(config)
        self.max_span, self.min_span = config.max_span, min(config.min_span, config.max_span)
        self.recall = None if config.attention == "never" else Recall(config)
        self.gate = Gate(config.d_model, config.share) if config.attention == "gated" else None
        self.risk = Risk(config.calm_events)
        # The monitor reads the layers' sum before its norm, so that norm is applied here.
        self.norm, self.norm_f = self.norm_f, nn.Identity()

    def forward(self, x: Tensor, gap: Tensor | None = None) -> Tensor:
        summed = super().forward(x, gap)
        hidden = self.norm(summed)
        ones = torch.ones_like(hidden[..., 0])
        if self.recall is None:
            self._report(0 * ones, 0 * ones, 0 * ones)
            return hidden
        if self.gate is None or self.training:
            weight = ones if self.gate is None else self.gate.explore(hidden)
            self._report(weight, self.max_span * ones, ones)
            return hidden + weight[..., None] * self.recall(x, hidden, self.max_span * ones)
        demand = self.gate(hidden, summed - x)
        risk = self.risk(demand)
        span = self.min_span + (self.max_span - self.min_span) * risk
        self._report((demand > 0).to(x.dtype), span, risk)
        demand = demand[..., None]
        recalled = (demand / _RAMP).clamp(max=1) * self.recall(x, hidden, span)
        return torch.where(demand > 0, hidden + recalled, hidden)  # the C engine runs one arm

    @property
    def calibrates(self) -> bool:
        return self.gate is not None

    def calibrate(self, signals: Tensor) -> None:
        assert self.gate is not None
        self.gate.calibrate(signals)

    def _report(self, *values: Tensor) -> None:
        for name, value in zip(self.outputs, values, strict=True):
            report(name, value)
