"""The recurrence `h[t] = a[t]·h[t-1] + b[t]` in logarithmic depth, which every scan is built on.

Time is the first axis throughout.
"""

import math
from typing import Any

import torch
from torch import Tensor

# Below this exponent nothing is left of a state, and CPUs take a slow path towards denormals.
MIN_EXPONENT = -60.0
LOG2_E = 1 / math.log(2)  # torch's exp2 is several times faster than its exp
_LOOP_LENGTH = 8  # halving triples the arithmetic, so a short run is faster in a loop


def accumulate_(a: Tensor, h: Tensor) -> None:
    """`h[t] += a[t]·h[t-1]` for t = 1, 2, …: solve the odd steps, then fill in the even ones."""
    if len(h) <= _LOOP_LENGTH:
        rows = h.unbind()
        for factor, earlier, later in zip(a[1:], rows, rows[1:], strict=False):
            later.addcmul_(factor, earlier)
        return
    h[1::2].addcmul_(a[1::2], h[:-1:2])
    accumulate_(a[1::2] * a[:-1:2], h[1::2])
    h[2::2].addcmul_(a[2::2], h[1:-1:2])


def accumulate_back_(a: Tensor, g: Tensor) -> None:
    """`g[t-1] += a[t]·g[t]` from the end: the transpose of `accumulate_`, for gradients."""
    if len(g) <= _LOOP_LENGTH:
        factors, rows = a.unbind(), g.unbind()
        for at in range(len(g) - 1, 0, -1):
            rows[at - 1].addcmul_(factors[at], rows[at])
        return
    g[1:-1:2].addcmul_(a[2::2], g[2::2])
    accumulate_back_(a[1::2] * a[:-1:2], g[1::2])
    g[:-1:2].addcmul_(a[1::2], g[1::2])


def solve_(a: Tensor, states: Tensor) -> None:
    """Turn the start followed by every b into the start followed by every state."""
    states[1].addcmul_(a[0], states[0])
    accumulate_(a, states[1:])


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Tensor, a: Tensor, b: Tensor) -> Tensor:
        states = torch.cat([start[None], b])
        solve_(a, states)
        ctx.save_for_backward(a, states)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        a, states = ctx.saved_tensors
        a, g = a.conj().resolve_conj(), d_states.clone(memory_format=torch.contiguous_format)
        accumulate_back_(a, g[1:])
        return g[0] + a[0] * g[1], (g[1:] * states[:-1].conj()).sum_to_size(a.shape), g[1:]


def recurrence(start: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`start` and every state after it, real or complex. `a` broadcasts, except along time."""
    return _Recurrence.apply(start, a, b)
