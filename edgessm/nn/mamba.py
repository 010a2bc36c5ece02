"""The Mamba-1 mixer."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.nn.blocks import depthwise
from edgessm.nn.scan import Scan


class MambaCore(nn.Module):
    """What Mamba-1 and the Mamba Hawkes processes share: all but the choice of Δ, B and C."""

    def __init__(
        self,
        d_model: int,
        d_state: int,
        d_conv: int,
        expand: float,
        *,
        bias: bool,
        conv_bias: bool,
        hold: bool = False,
    ) -> None:
        super().__init__()
        self.d_inner = round(expand * d_model)
        self.in_proj = nn.Linear(d_model, 2 * self.d_inner, bias=bias)
        self.conv1d = depthwise(self.d_inner, d_conv, conv_bias)
        self.A_log = nn.Parameter(torch.arange(1.0, d_state + 1).log().repeat(self.d_inner, 1))
        self.D = nn.Parameter(torch.ones(self.d_inner))
        self.scan = Scan(hold)
        self.out_proj = nn.Linear(self.d_inner, d_model, bias=bias)

    def widen(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The input of the scan and its gate, each [batch, length, d_inner]."""
        x, z = self.in_proj(u).chunk(2, dim=-1)
        return F.silu(self.conv1d(x)), z

    def mix(self, x: Tensor, z: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """Scan, gate and project. The last axis of dt is d_inner or 1; of b and c, d_state."""
        v = x if self.scan.hold else dt * x
        rate = -self.A_log.exp().T[None]
        y = self.scan(dt[:, :, None], rate, *(part[:, :, None, None] for part in (v, b, c)))
        return self.out_proj((y[:, :, 0, 0] + self.D * x) * F.silu(z))


class Mamba(MambaCore):
    """The keys of `mamba_ssm.Mamba`, over [batch, length, d_model].

    With `inner_norm_eps`, Δ's low-rank input, B and C each pass an RMS norm, as in Jamba.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | None = None,
        *,
        bias: bool = False,
        conv_bias: bool = True,
        inner_norm_eps: float | None = None,
    ) -> None:
        super().__init__(d_model, d_state, d_conv, expand, bias=bias, conv_bias=conv_bias)
        dt_rank = dt_rank or math.ceil(d_model / 16)
        self.sizes = [dt_rank, d_state, d_state]
        self.x_proj = nn.Linear(self.d_inner, sum(self.sizes), bias=False)
        self.dt_proj = nn.Linear(dt_rank, self.d_inner)
        self.dt_proj.bias = nn.Parameter(initial_dt_bias(self.d_inner))
        self.dt_layernorm, self.B_layernorm, self.C_layernorm = (
            nn.Identity() if inner_norm_eps is None else nn.RMSNorm(size, inner_norm_eps)
            for size in self.sizes
        )

    def forward(self, u: Tensor) -> Tensor:
        x, z = self.widen(u)
        low_rank, b, c = self.x_proj(x).split(self.sizes, dim=-1)
        dt = F.softplus(self.dt_proj(self.dt_layernorm(low_rank)))
        return self.mix(x, z, dt, self.B_layernorm(b), self.C_layernorm(c))


def log_uniform(count: int, low: float, high: float) -> Tensor:
    return torch.empty(count).uniform_(math.log(low), math.log(high)).exp()


def inverse_softplus(y: Tensor) -> Tensor:
    return y + torch.log(-torch.expm1(-y))


def initial_dt_bias(count: int) -> Tensor:
    """Biases whose softplus spreads the steps from 0.001 to 0.1."""
    return inverse_softplus(log_uniform(count, 1e-3, 1e-1))
