"""The Mamba-2 mixer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.errors import EdgessmError
from edgessm.nn.blocks import depthwise
from edgessm.nn.mamba import initial_dt_bias
from edgessm.nn.scan import Scan

# How Mamba-2 and Mamba-3 divide their channels into heads, and their heads into groups.


class GroupedRMSNorm(nn.Module):
    """An RMS norm over each of `groups` consecutive slices of the last axis."""

    def __init__(self, width: int, groups: int, eps: float) -> None:
        super().__init__()
        self.groups, self.eps = groups, eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return normalize(x.unflatten(-1, (self.groups, -1)), self.eps).flatten(-2) * self.weight


def normalize(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(dim=-1, keepdim=True) + eps)


def count_heads(channels: int, headdim: int, ngroups: int) -> int:
    if channels % (headdim * ngroups):
        raise EdgessmError(
            f"{channels} channels do not divide into heads of {headdim} in {ngroups} equal "
            f"group(s). Choose headdim and ngroups whose product divides {channels}."
        )
    return channels // headdim


def spread_groups(x: Tensor, heads: int) -> Tensor:
    """[..., groups, N] to a shape that broadcasts against [..., heads, N]."""
    groups = x.shape[-2]
    return x if groups in (1, heads) else x.repeat_interleave(heads // groups, dim=-2)


class Mamba2(nn.Module):
    """The keys and arguments of `mamba_ssm.Mamba2`, over [batch, length, d_model].

    Without `grouped_norm` the norm spans all channels, as in transformers 4 on a CPU.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        *,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        grouped_norm: bool = True,
        norm_eps: float = 1e-5,
        dt_limit: tuple[float, float | None] | None = None,
        bias: bool = False,
        conv_bias: bool = True,
    ) -> None:
        super().__init__()
        d_inner = round(expand * d_model)
        d_ssm = d_ssm or d_inner
        if d_ssm > d_inner:
            raise EdgessmError(f"d_ssm is {d_ssm}, but may be at most expand·d_model, {d_inner}.")
        self.heads, self.ngroups = count_heads(d_ssm, headdim, ngroups), ngroups
        self.norm_before_gate, self.dt_limit = norm_before_gate, dt_limit
        self.bypass = d_inner - d_ssm  # channels that are gated without passing the scan
        self.conv_sizes = [d_ssm, ngroups * d_state, ngroups * d_state]
        self.sizes = [d_ssm, sum(self.conv_sizes), self.heads]

        self.in_proj = nn.Linear(d_model, 2 * self.bypass + sum(self.sizes), bias=bias)
        self.conv1d = depthwise(sum(self.conv_sizes), d_conv, conv_bias)
        self.dt_bias = nn.Parameter(initial_dt_bias(self.heads))
        self.A_log = nn.Parameter(torch.empty(self.heads).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(d_ssm if D_has_hdim else self.heads))
        self.scan = Scan()
        norm_groups = ngroups if grouped_norm else 1
        self.norm = GroupedRMSNorm(d_ssm, norm_groups, norm_eps) if rmsnorm else nn.Identity()
        self.out_proj = nn.Linear(d_inner, d_model, bias=bias)

    def forward(self, u: Tensor) -> Tensor:
        projected = self.in_proj(u)
        z, xbc, dt = projected[..., 2 * self.bypass :].split(self.sizes, dim=-1)
        y, gate = self._scan(xbc, dt), F.silu(z)
        y = self.norm(y) * gate if self.norm_before_gate else self.norm(y * gate)
        if self.bypass:
            z, x = projected[..., : 2 * self.bypass].chunk(2, dim=-1)
            y = torch.cat([F.silu(z) * x, y], dim=-1)
        return self.out_proj(y)

    def _scan(self, xbc: Tensor, dt: Tensor) -> Tensor:
        x, b, c = F.silu(self.conv1d(xbc)).split(self.conv_sizes, dim=-1)
        x = x.unflatten(-1, (self.heads, -1))
        b, c = (
            spread_groups(part.unflatten(-1, (self.ngroups, -1)), self.heads) for part in (b, c)
        )
        dt = F.softplus(dt + self.dt_bias)[..., None]
        if self.dt_limit:
            dt = dt.clamp(*self.dt_limit)
        rate = -self.A_log.exp()[:, None, None]
        y = self.scan(dt, rate, *(part[:, :, None] for part in (dt * x, b, c)))
        return (y[:, :, 0] + self.D.view(self.heads, -1) * x).flatten(-2)
