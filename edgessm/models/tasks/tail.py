"""From a score to the share of reference scores that are at least as high."""

import numpy as np
import torch
from torch import Tensor, nn

_BODY_KNOTS, _TAIL_KNOTS = 10, 6
_FEWEST_BEYOND = 10  # scores past the last knot, which set the slope of the tail
_MIN_WIDTH = 0.02  # between knots, so that tied scores make a ramp and not a step
_UNBOUNDED = 1e30


class TailProbability(nn.Module):
    """Its logarithm is linear between quantiles and beyond the last, written as a sum of clamps."""

    knots: Tensor
    widths: Tensor
    slopes: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("knots", "widths", "slopes"):
            self.register_buffer(name, torch.zeros(_BODY_KNOTS + _TAIL_KNOTS))

    def fit(self, scores: np.ndarray) -> None:
        rarest = np.clip(_FEWEST_BEYOND / len(scores), 1e-4, 0.05)
        body = np.linspace(1, 0.1, _BODY_KNOTS)
        shares = np.concatenate([body, np.geomspace(0.1, rarest, _TAIL_KNOTS + 1)[1:]])
        # The lowest score is an outlier, so the first knot lies a little above it.
        quantiles = np.quantile(scores, np.maximum(1 - shares, 0.01))
        spacing = _MIN_WIDTH * np.arange(len(shares))
        knots = np.maximum.accumulate(quantiles - spacing) + spacing
        excess = max(np.mean(scores[scores >= quantiles[-1]] - quantiles[-1]), _MIN_WIDTH)
        widths = np.diff(knots)
        self.knots.copy_(torch.tensor(knots))
        self.widths.copy_(torch.tensor([*widths, _UNBOUNDED]))
        self.slopes.copy_(torch.tensor([*np.diff(np.log(shares)) / widths, -1 / excess]))

    def forward(self, score: Tensor) -> Tensor:
        covered = torch.minimum((score[..., None] - self.knots).clamp(min=0), self.widths)
        return (covered * self.slopes).sum(dim=-1).exp()
