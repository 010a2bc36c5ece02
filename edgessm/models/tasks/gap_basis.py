"""Fixed functions of the time since an event, spread over the scales of the training gaps."""

import numpy as np
import torch
from torch import Tensor, nn

BASIS_SIZE = 8
_COVERED_QUANTILES = (0.02, 0.99)
_MIN_SPAN = 30  # slowest time scale over fastest, so that regular gaps still get distinct functions
_OUTAGE_QUANTILE = 0.999  # longer gaps count as this long in the mean
# Were only the first function nonzero at τ = 0, a clock that never ticks twice at once would drive
# its weight to zero, and the intensity just after an event would be noise.
_SPILL = 0.03


class GapBasis(nn.Module):
    """Bumps on a logarithmic time axis that sum to 1 and have closed-form integrals.

    With rates r_0 > r_1 > … and a last rate of 0, φ_m(τ) = exp(-r_m·τ) - exp(-r_{m-1}·τ). The
    first has no second term, and spills a little into each of the others. Times are in the user's
    unit.
    """

    rates: Tensor
    mean_gap: Tensor
    spill: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rates", torch.logspace(1, -1, BASIS_SIZE - 1))
        self.register_buffer("mean_gap", torch.ones(()))
        spill = _SPILL * torch.tensor([1 - BASIS_SIZE] + [1] * (BASIS_SIZE - 1))
        self.register_buffer("spill", spill, persistent=False)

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
        return self._combine(self.decays(gap), torch.ones_like(gap)).clamp(min=0)

    def at_zero(self) -> Tensor:
        return self(self.rates.new_zeros(()))

    def integral(self, gap: Tensor) -> Tensor:
        """Of each function, from 0 to the gap."""
        return self._combine(torch.expm1(gap[..., None] * -self.rates) / -self.rates, gap)

    def _combine(self, terms: Tensor, constant: Tensor) -> Tensor:
        constant = constant[..., None]
        slower = torch.cat([terms, constant], dim=-1)
        faster = torch.cat([torch.zeros_like(constant), terms], dim=-1)
        return slower - faster + terms[..., :1] * self.spill
