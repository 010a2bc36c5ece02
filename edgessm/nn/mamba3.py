"""The Mamba-3 mixer: a rotating state with a trapezoidal input, SISO or MIMO."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.errors import EdgessmError
from edgessm.nn.blocks import Delay, Phase
from edgessm.nn.mamba import initial_dt_bias
from edgessm.nn.mamba2 import GroupedRMSNorm, count_heads, normalize, spread_groups
from edgessm.nn.pair_scans import PairScan, PairStep
from edgessm.nn.scan import Scan

Activation = Literal["softplus", "heavy_tail"]
Damping = Literal["underdamped", "critical", "overdamped"]
REAL_STEPS = {"critical": PairStep.critical, "overdamped": PairStep.overdamped}
NORM_EPS = 1e-5


class Mamba3(nn.Module):
    """The keys and arguments of `mamba_ssm.Mamba3`, over [batch, length, d_model].

    `a_activation` makes the decay rate positive. Releases of mamba_ssm up to 2.3.2.post1 use
    softplus, later commits the heavy tail, and their weights look the same.

    `damping` is not mamba_ssm's, whose pairs are underdamped: they rotate. In the other regimes
    the same weights give each pair a repeated real pole, or two distinct ones.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        *,
        a_activation: Activation,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        damping: Damping = "underdamped",
    ) -> None:
        super().__init__()
        d_inner, rank = round(expand * d_model), mimo_rank if is_mimo else 1
        heads, angles = count_heads(d_inner, headdim, ngroups), int(d_state * rope_fraction) // 2
        if damping not in get_args(Damping):
            raise EdgessmError(f"damping={damping}: choose from {', '.join(get_args(Damping))}.")
        if d_state % 2 or not 0 < 2 * angles <= d_state:
            raise EdgessmError(
                f"Mamba-3 rotates pairs, so d_state ({d_state}) must be even and rope_fraction "
                f"({rope_fraction}) must select between one pair and all of them."
            )
        self.activation = ACTIVATIONS[a_activation]
        self.heads, self.A_floor, self.is_mimo = heads, A_floor, is_mimo
        self.bc_shape = (2, rank, ngroups, d_state)
        self.sizes = [d_inner, d_inner, math.prod(self.bc_shape), heads, heads, heads, angles]

        self.in_proj = nn.Linear(d_model, sum(self.sizes), bias=False)
        self.dt_bias = nn.Parameter(initial_dt_bias(heads))
        self.D = nn.Parameter(torch.ones(heads))
        self.B_bias, self.C_bias = (nn.Parameter(torch.ones(heads, rank, d_state)) for _ in "BC")
        self.B_norm, self.C_norm = (nn.RMSNorm(d_state, NORM_EPS) for _ in "BC")
        if is_mimo:
            self.mimo_x, self.mimo_z, self.mimo_o = (
                nn.Parameter(torch.full((heads, rank, headdim), value))
                for value in (1 / rank, 1.0, 1 / rank)
            )
        self.real_step = None if damping == "underdamped" else REAL_STEPS[damping]
        self.phase = Phase()
        self.scan = PairScan() if self.real_step else Scan(frame=self.phase.angle)
        self.previous_x, self.previous_k = Delay(), Delay()
        self.norm = GroupedRMSNorm(d_inner, heads, NORM_EPS) if is_outproj_norm else nn.Identity()
        self.out_proj = nn.Linear(d_inner, d_model, bias=False)

    def forward(self, u: Tensor) -> Tensor:
        z, x, bc, dt, a, trapezoid, theta = F.linear(u, self._in_weight()).split(self.sizes, dim=-1)
        z, x = (part.unflatten(-1, (1, self.heads, -1)) for part in (z, x))  # a rank axis of 1
        dt = F.softplus(dt + self.dt_bias)[..., None]
        decay = dt * self.activation(a).clamp(min=self.A_floor)[..., None]
        turns = None if self.real_step else self.phase(dt * (0.5 * theta.tanh())[:, :, None])
        k, q = self._keys_and_queries(bc, turns)

        (x_before,), (k_before,) = self.previous_x(x), self.previous_k(k)
        v, v_before = self._by_rank(x, "mimo_x"), self._by_rank(x_before, "mimo_x")
        now = dt * trapezoid.sigmoid()[..., None]
        if self.real_step:  # the previous event's write takes this step too
            step = self.real_step(decay[:, :, None], _by_pair(theta.tanh(), k)[:, :, None, None])
            before, k_before = dt - now, step.move(k_before[..., None])[..., 0]
            scan = partial(self.scan, step)
        else:
            before = (dt - now) * torch.exp(-decay)
            scan = partial(self.scan, decay, -u.new_ones(1, 1, 1))
        writes = torch.cat([now[:, :, None] * v, before[:, :, None] * v_before], dim=2)
        y = scan(writes, torch.cat([k, k_before], dim=2), q)

        y = self.norm((y + self.D[:, None] * v).flatten(-2)).unflatten(-1, (self.heads, -1))
        y = self._by_rank(y * F.silu(self._by_rank(z, "mimo_z")), "mimo_o")
        return self.out_proj(y.sum(dim=2).flatten(-2))

    def _keys_and_queries(self, bc: Tensor, turns: Tensor | None) -> tuple[Tensor, ...]:
        """B and C after their norm, bias and rotation, each [batch, length, rank, heads, N]."""
        gain = self._paired(torch.stack([self.B_norm.weight, self.C_norm.weight]))
        bias = self._paired(torch.stack([self.B_bias, self.C_bias])).transpose(1, 2)
        bc = normalize(bc.unflatten(-1, self.bc_shape), NORM_EPS) * gain[:, None, None]
        bc = spread_groups(bc, self.heads) + bias
        return (bc if turns is None else _rotate(bc, turns[:, :, None, None])).unbind(dim=2)

    def _by_rank(self, x: Tensor, name: str) -> Tensor:
        return x * getattr(self, name).transpose(0, 1) if self.is_mimo else x

    def _paired(self, constant: Tensor) -> Tensor:
        """SISO rotates neighbours. In this order its pairs are two halves, as MIMO's."""
        if self.is_mimo:
            return constant
        return constant.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)

    def _in_weight(self) -> Tensor:
        rows = list(self.in_proj.weight.split(self.sizes))
        rows[2] = self._paired(rows[2].T.unflatten(-1, self.bc_shape)).flatten(1).T
        return torch.cat(rows)


def _heavy_tail(a: Tensor) -> Tensor:
    """1 + a above zero, and 1 / (1 − a) below."""
    return a.clamp(min=0) + (1 - a.clamp(max=0)).reciprocal()


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "softplus": F.softplus,
    "heavy_tail": _heavy_tail,
}


def _by_pair(values: Tensor, x: Tensor) -> Tensor:
    """The values of the first pairs of x, and zeros for the pairs that only decay."""
    if still := x.shape[-1] // 2 - values.shape[-1]:
        return torch.cat([values, values.new_zeros(*values.shape[:-1], still)], dim=-1)
    return values


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn the first pairs (s, s + N/2) of the last axis."""
    p, q = x.chunk(2, dim=-1)
    angle = math.tau * _by_pair(turns, x)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([p * cos - q * sin, p * sin + q * cos], dim=-1)
