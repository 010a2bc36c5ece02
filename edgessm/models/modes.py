"""The complex modes of S5, TIDES and S2P2, as pairs [..., 2, modes]: real, then imaginary."""

import torch
from torch import Tensor

from edgessm.nn.mamba import log_uniform
from edgessm.nn.rotating_scan import multiply

INITIAL_DECAY = 0.5  # the real part of every eigenvalue of the normal HiPPO matrix is −1/2
# Larger blocks add modes that turn many times in one gap, which train and quantize worse.
HIPPO_BLOCK = 2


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
