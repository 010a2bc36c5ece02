"""Fixed functions of the time since an event, spread over the scales of the training gaps."""

import numpy as np
import torch
from torch import Tensor, nn

BASIS_SIZE = 8
_COVERED_QUANTILES = (0.02, 0.99)
_MIN_SPAN = 30  # slowest time scale over fastest, so that regular gaps still get distinct functions
_OUTAGE_QUANTILE = 0.999  # longer gaps count as this long in the mean


class GapBasis(nn.Module):
    """Bumps on a logarithmic time axis that sum to 1 and have closed-form integrals.

    With rates r_0 > r_1 > … and a last rate of 0, φ_m(τ) = exp(-r_m·τ) - exp(-r_{m-1}·τ). The first
    has no second term, so it alone is nonzero at τ = 0. Times are in the user's unit.
    """

    rates: Tensor
    mean_gap: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rates", torch.logspace(1, -1, BASIS_SIZE - 1))
        self.register_buffer("mean_gap", torch.ones(()))

    def fit(self, gaps: np.ndarray) -> None:
        gaps = gaps[gaps > 0]
        short, long = np.quantile(gaps, _COVERED_QUANTILES)
        widen = max(1, np.sqrt(_MIN_SPAN * short / long))
        self.rates.copy_(
            torch.tensor(1 / np.geomspace(short / widen, long * widen, BASIS_SIZE - 1))
        )
        self.mean_gap.fill_(gaps.clip(max=np.quantile(gaps, _OUTAGE_QUANTILE)).mean())

    def decays(self, gap: Tensor) -> Tensor:
        return torch.exp(gap[..., None] * -self.rates)

    def forward(self, gap: Tensor) -> Tensor:
        """[...] to [..., BASIS_SIZE]."""
        return _differences(self.decays(gap), torch.ones_like(gap)).clamp(min=0)

    def integral(self, gap: Tensor) -> Tensor:
        """Of each function, from 0 to the gap."""
        return _differences(torch.expm1(gap[..., None] * -self.rates) / -self.rates, gap)


def _differences(values: Tensor, last: Tensor) -> Tensor:
    last = last[..., None]
    return torch.cat([values, last], dim=-1) - torch.cat([torch.zeros_like(last), values], dim=-1)
