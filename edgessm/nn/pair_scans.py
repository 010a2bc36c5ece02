"""Scans of pairs of values: with complex poles, which rotate, and with real ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgessm.nn.scan import MIN_EXPONENT, read_out, recurrence
from edgessm.nn.state import Slot


class RotatingScan(nn.Module):
    """`s = a·s + b` over complex modes. Pairs are [..., 2, modes]: real parts, then imaginary."""

    def __init__(self) -> None:
        super().__init__()
        self.s = Slot("recurrent")

    def forward(self, a: Tensor, b: Tensor, initial: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The states before and after each event, shaped like b: [batch, length, 2, modes].

        `a` broadcasts against `b`. A stream starts from `initial` [2, modes], or from zero.
        """
        batch, length, *shape = b.shape
        start = b.new_zeros(shape) if initial is None else initial
        start = self.s.read(start.expand(batch, *shape))
        a = a.expand_as(b)
        if length == 1:  # plain operators, for the tracer
            start = self.s.mark("decay", start, 0.5 * (a * a).sum(dim=-2).log())
            after = multiply(a[:, 0], start) + b[:, 0]
            self.s.write(after)
            return start[:, None], after[:, None]
        a, b = _to_complex(a).transpose(0, 1), _to_complex(b).transpose(0, 1)
        states = recurrence(_to_complex(start), a, b).transpose(0, 1)
        states = torch.stack([states.real, states.imag], dim=-2)
        self.s.write(states[:, -1])
        return states[:, :-1], states[:, 1:]

    def turning(self, a: Tensor, radians: Tensor) -> Tensor:
        """`a`, known to turn by these angles, so that an export can hold them in fewer bits."""
        return self.s.mark("rotation", a, radians * (1 / math.tau))


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """The complex product of pairs."""
    (a_re, a_im), (b_re, b_im) = a.unbind(dim=-2), b.unbind(dim=-2)
    return torch.stack([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], dim=-2)


def _to_complex(pairs: Tensor) -> Tensor:
    return torch.complex(*pairs.unbind(dim=-2))


class PairStep(NamedTuple):
    """What one event does to the pairs (p, q), which are rows n and n + N/2 of a head.

    Each constructor takes `decay` [..., 1] and `drive` [..., N/2], which lies within ±1. The step
    then shrinks a pair by exp(−decay/2) at least, whatever the steps before it were.
    """

    exponent: Tensor  # [..., N or 1, 1]: the logarithm of each row's own factor
    feed: Tensor | None  # [..., N/2, 1]: how much of p is added to q

    @classmethod
    def critical(cls, decay: Tensor, drive: Tensor) -> "PairStep":
        """exp(decay·[[−1, 0], [drive, −1]]): a repeated pole."""
        exponent = (-decay).clamp(min=MIN_EXPONENT)
        return cls(exponent[..., None], (-exponent * exponent.exp() * drive)[..., None])

    @classmethod
    def overdamped(cls, decay: Tensor, drive: Tensor) -> "PairStep":
        """The poles −decay·(1 ± drive/2), in the coordinates where they do not mix."""
        exponent = decay * (0.5 * torch.cat([drive, -drive], dim=-1) - 1)
        return cls(exponent.clamp(min=MIN_EXPONENT)[..., None], None)

    def move(self, rows: Tensor) -> Tensor:
        """`rows` [..., N, P] after this step."""
        decayed = self.exponent.exp() * rows
        if self.feed is None:
            return decayed
        p, q = decayed.chunk(2, dim=-2)
        return torch.cat([p, q + self.feed * rows.chunk(2, dim=-2)[0]], dim=-2)


class PairScan(nn.Module):
    """`h = step(h) + Σ_w k_w ⊗ v_w`, then `y_r = q_r·h`, with h of shape [heads, N, P].

    This is the selective scan of second-order pairs with real poles. A rotating pair can stand
    still while a wrapping phase turns what is written and read. A shear or a stretch does not wrap,
    so such a frame would grow without bound, and the step is applied to the pairs themselves.
    """

    def __init__(self) -> None:
        super().__init__()
        self.h = Slot("recurrent")

    def forward(self, step: PairStep, v: Tensor, k: Tensor, q: Tensor) -> Tensor:
        """As `Scan.forward`. The step's tensors start with [batch, length, 1, heads]."""
        batch, length, _, heads, channels = v.shape
        h = self.h.read(v.new_zeros(batch, heads, k.shape[-1], channels))
        if length > 1:
            states = _states(h, step, torch.einsum("blwhn,blwhp->lbhnp", k, v))
            self.h.write(states[-1].clone())  # a view would keep every state alive
            return torch.einsum("blrhn,lbhnp->blrhp", q, states)
        h = self.h.mark("decay", h, step.exponent[:, 0, 0])  # plain operators, for the tracer
        written = (k[:, 0, w, :, :, None] * v[:, 0, w, :, None] for w in range(v.shape[2]))
        h = sum(written, step.move(h[:, None, None])[:, 0, 0])
        self.h.write(h)
        return read_out(h, q[:, 0])[:, None]


def _states(start: Tensor, step: PairStep, written: Tensor) -> Tensor:
    """The state after each event, with time as the first axis. p feeds q, but q never feeds p."""
    factor = step.exponent[:, :, 0].transpose(0, 1).exp()
    if step.feed is None:
        return recurrence(start, factor, written)[1:]
    (p_start, q_start), (p_written, q_written) = start.chunk(2, dim=-2), written.chunk(2, dim=-2)
    p = recurrence(p_start, factor, p_written)
    q = recurrence(q_start, factor, q_written + step.feed[:, :, 0].transpose(0, 1) * p[:-1])
    return torch.cat([p, q], dim=-2)[1:]
