"""The scan of a complex diagonal state, in real pairs."""

import math

import torch
from torch import Tensor, nn

from edgessm.nn.scan_linear import recurrence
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


def _to_complex(pairs: Tensor) -> Tensor:
    return torch.complex(*pairs.unbind(dim=-2))


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """The complex product of pairs."""
    (a_re, a_im), (b_re, b_im) = a.unbind(dim=-2), b.unbind(dim=-2)
    return torch.stack([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], dim=-2)
