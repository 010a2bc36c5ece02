"""The Mamba Hawkes process (arXiv 2407.05302): a Mamba whose step is the gap between events."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.models.mamba import MambaCoreConfig
from edgessm.models.stack import Stack
from edgessm.nn.mamba import MambaCore, log_uniform


class MHPConfig(MambaCoreConfig):
    # The paper steps by the real gap, with a zero-order hold. The authors' released code squashes
    # the gap into [0.69, 1] and takes an Euler step.
    form: Literal["paper", "released"] = "paper"

    def build_mixer(self) -> "HawkesCore":
        return GapMixer(self)

    def build(self) -> Stack:
        return MHP(self)


class HawkesCore(MambaCore):
    """A Mamba core that in the paper's form runs in the stream's own time."""

    def __init__(self, config: MHPConfig) -> None:
        self.released = config.form == "released"
        super().__init__(**config.arguments_of(MambaCore), hold=not self.released)
        if not self.released:
            self.A_log = nn.Parameter(_initial_log_rates(self.d_inner, config.d_state))


class GapMixer(HawkesCore):
    def __init__(self, config: MHPConfig) -> None:
        super().__init__(config)
        self.x_proj = nn.Linear(self.d_inner, 2 * config.d_state, bias=False)

    def forward(self, u: Tensor, dt: Tensor) -> Tensor:
        x, z = self.widen(u)
        b, c = self.x_proj(x).chunk(2, dim=-1)
        return self.mix(x, z, dt[..., None], b, c)


class MHP(Stack):
    timed = True

    def __init__(self, config: MHPConfig) -> None:
        super().__init__(config)
        self.released = config.form == "released"

    def forward(self, x: Tensor, gap: Tensor | None = None) -> Tensor:
        assert gap is not None
        return super().forward(x, F.softplus(gap).clamp(1e-3, 1.0) if self.released else gap)


def _initial_log_rates(channels: int, d_state: int) -> Tensor:
    """Time scales from a fiftieth of a typical gap to about thirty, as no learned Δ spreads them.

    Channels differ more than the states within one, which share a scale when quantized.
    """
    within = torch.linspace(math.log(0.25), math.log(8), d_state)
    return log_uniform(channels, 1 / 8, 6).log()[:, None] + within
