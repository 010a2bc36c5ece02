"""S5 (arXiv 2208.04933): a diagonal complex state that steps by the real gap.

TIDES and S2P2 share its complex modes, which are pairs [..., 2, modes]: real, then imaginary.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.models.base import Backbone, BackboneConfig
from edgessm.nn import RotatingScan
from edgessm.nn.blocks import depthwise
from edgessm.nn.mamba import log_uniform
from edgessm.nn.pair_scans import multiply

INITIAL_DECAY = 0.5  # the real part of every eigenvalue of the normal HiPPO matrix is −1/2
# Larger blocks add modes that turn many times in one gap, which train and quantize worse.
HIPPO_BLOCK = 2

Parameterisation = Literal["standard", "exp", "stable", "softplus"]
Discretization = Literal["zoh", "bilinear"]


class RealPart(NamedTuple):
    of: Callable[[Tensor], Tensor]  # from what is learned to Re Λ
    start: float  # what is learned starts here, which gives Re Λ = −1/2


REAL_PARTS: dict[Parameterisation, RealPart] = {
    "standard": RealPart(torch.positive, -0.5),
    "exp": RealPart(lambda raw: -raw.exp(), math.log(0.5)),
    "stable": RealPart(lambda raw: -(raw * raw + 0.5).reciprocal(), math.sqrt(1.5)),
    "softplus": RealPart(lambda raw: -F.softplus(raw), math.log(math.expm1(0.5))),
}


class S5Config(BackboneConfig):
    n_layers: PositiveInt = 4
    d_state: PositiveInt = 16  # complex modes
    learn_lambda: Parameterisation = "exp"
    clip_eigs: bool = False
    discretization: Discretization = "zoh"
    liquid: bool = False  # adds the input to the state's factor
    d_conv: NonNegativeInt = 0
    ff_mult: NonNegativeFloat = 1
    # The papers use batch statistics, through which a training loss sees later events.
    norm: Literal["layer", "batch"] = "layer"
    final_norm: bool = True
    gap_input: bool = True  # without it, as in the papers, the gap is the step and nothing else

    # TIDES replaces these four parts with ones that depend on the input.
    def build_re(self, initial: Tensor) -> nn.Module:
        return Static(initial)

    def build_im(self, initial: Tensor) -> nn.Module:
        return Static(initial)

    def build_step(self) -> nn.Module:
        return ScaledGap(self.d_state)

    def build_maps(self) -> "Maps":
        return StaticMaps(self.d_model, self.d_state)

    def build(self) -> "DiagonalStack":
        return DiagonalStack(self)


class DiagonalStack(Backbone):
    timed = True

    def __init__(self, config: S5Config) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(DiagonalBlock(config) for _ in range(config.n_layers))
        self.norm_f = nn.LayerNorm(config.d_model) if config.final_norm else nn.Identity()

    def forward(self, x: Tensor, gap: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, gap)
        return self.norm_f(x)


class DiagonalBlock(nn.Module):
    def __init__(self, config: S5Config) -> None:
        super().__init__()
        width, inner = config.d_model, round(config.ff_mult * config.d_model)
        self.norm = nn.LayerNorm(width) if config.norm == "layer" else BatchNorm(width)
        self.conv = depthwise(width, config.d_conv) if config.d_conv else None
        self.ssm = DiagonalSSM(config)
        self.glu = GLU(width, inner) if inner else Static(torch.zeros(width))  # only a bias is left

    def forward(self, x: Tensor, gap: Tensor) -> Tensor:
        u = self.norm(x)
        if self.conv is not None:
            u = F.silu(self.conv(u))
        return x + self.glu(F.gelu(self.ssm(u, gap)))


class DiagonalSSM(nn.Module):
    def __init__(self, config: S5Config) -> None:
        super().__init__()
        self.config = config
        start = REAL_PARTS[config.learn_lambda].start
        self.re = config.build_re(torch.full((config.d_state,), start))
        self.im = config.build_im(initial_frequencies(config.d_state))
        self.step, self.maps, self.scan = config.build_step(), config.build_maps(), RotatingScan()
        self.D = nn.Parameter(torch.ones(config.d_model))

    def forward(self, u: Tensor, gap: Tensor) -> Tensor:
        re = REAL_PARTS[self.config.learn_lambda].of(self.re(u))
        if self.config.clip_eigs:
            re = re.clamp(max=-1e-4)
        im, dt = self.im(u), self.step(u, gap[..., None])
        if self.config.discretization == "zoh":
            a, gain = zero_order_hold(re, im, dt)
            a = self.scan.turning(a, dt * im)
        else:  # this rule forms no angle
            a, gain = bilinear(re, im, dt)
        written = multiply(gain, self.maps.write(u))
        _, state = self.scan(a + written if self.config.liquid else a, written)
        return self.maps.read(state, u) + self.D * u


class Static(nn.Module):
    """A learned vector that ignores the input."""

    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self.value = nn.Parameter(initial)

    def forward(self, u: Tensor) -> Tensor:
        return self.value


class ScaledGap(nn.Module):
    def __init__(self, d_state: int) -> None:
        super().__init__()
        self.log_step = nn.Parameter(initial_steps(d_state).log())

    def forward(self, u: Tensor, gap: Tensor) -> Tensor:
        return gap * self.log_step.exp()


class Maps(nn.Module):
    """B and C: the ways into the state and out of it."""

    def write(self, u: Tensor) -> Tensor:
        """B·u, as pairs."""
        raise NotImplementedError

    def read(self, state: Tensor, u: Tensor) -> Tensor:
        """Re(C·state)."""
        raise NotImplementedError


class StaticMaps(Maps):
    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__()
        self.B = nn.Linear(d_model, 2 * d_state, bias=False)
        self.C = nn.Linear(2 * d_state, d_model, bias=False)  # holds Re C, then −Im C
        for layer in (self.B, self.C):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")

    def write(self, u: Tensor) -> Tensor:
        return as_pairs(self.B(u))

    def read(self, state: Tensor, u: Tensor) -> Tensor:
        return self.C(state.flatten(-2))


class BatchNorm(nn.BatchNorm1d):
    """Over the last axis, with no weight or bias."""

    def __init__(self, width: int) -> None:
        super().__init__(width, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return super().forward(x.flatten(0, -2)).view_as(x)
        assert self.running_mean is not None and self.running_var is not None
        return (x - self.running_mean) * torch.rsqrt(self.running_var + self.eps)


class GLU(nn.Module):
    def __init__(self, width: int, inner: int, project: bool = True) -> None:
        super().__init__()
        self.w1, self.w2 = nn.Linear(width, inner), nn.Linear(width, inner)
        self.proj = nn.Linear(inner, width) if project else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.w1(x) * torch.sigmoid(self.w2(x)))


def pair(re: Tensor, im: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(re, im), dim=-2)


def as_pairs(flat: Tensor) -> Tensor:
    return flat.unflatten(-1, (2, -1))


def exponential(re: Tensor, im: Tensor) -> tuple[Tensor, Tensor]:
    """exp(z) and exp(z) − 1 as pairs. The second keeps its digits when z is tiny."""
    growth, sin, cos = torch.expm1(re), torch.sin(0.5 * im), torch.cos(0.5 * im)
    twice_sin = 2 * (growth + 1) * sin
    change_re, change_im = growth - twice_sin * sin, twice_sin * cos
    return pair(change_re + 1, change_im), pair(change_re, change_im)


def zero_order_hold(re: Tensor, im: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of the state and of the input over a step dt, for poles re + i·im."""
    a, change = exponential(dt * re, dt * im)
    return a, multiply(change, _inverse(re, im))


def bilinear(re: Tensor, im: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
    """As `zero_order_hold`, by Tustin's rule."""
    inverse = _inverse(1 - 0.5 * dt * re, -0.5 * dt * im)
    one = pair(re.new_ones(1), re.new_zeros(1))
    return 2 * inverse - one, dt[..., None, :] * inverse


def _inverse(re: Tensor, im: Tensor) -> Tensor:
    scale = (re * re + im * im).reciprocal()
    return pair(re * scale, -im * scale)


def initial_frequencies(modes: int) -> Tensor:
    """The positive frequencies of the normal HiPPO matrix, repeated in blocks as S5 does."""
    root = torch.arange(0.5, 2 * HIPPO_BLOCK, device="cpu").sqrt()
    products = root[:, None] * root
    frequencies = torch.linalg.eigvalsh(1j * (products.triu() - products.tril()))[HIPPO_BLOCK:]
    return frequencies.repeat(modes)[:modes].clone()


def initial_steps(modes: int) -> Tensor:
    """Steps per typical gap, which give memories from one gap to a hundred."""
    return log_uniform(modes, 0.02, 2)
