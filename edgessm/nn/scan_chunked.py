"""The selective scan where each value decays at its own rate.

States exist for one cache-sized chunk of events at a time. The backward pass computes them again
from the state at the start of each chunk, which is all that is kept.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgessm.nn.scan_linear import LOG2_E, MIN_EXPONENT, accumulate_back_, solve_

_CHUNK_VALUES_CPU, _CHUNK_VALUES_GPU = 2**18, 2**24  # to fit a cache; to amortize launches
_MIN_CHUNK_EVENTS = 8


class _Chunk(NamedTuple):
    """Inputs, or their gradients. Each is [time, batch, heads*, ...]."""

    dt: Tensor  # [..., 1, P*]
    v: Tensor  # [..., writes, P]
    k: Tensor  # [..., writes, N]
    q: Tensor  # [..., reads, N]


class _Unrolled(NamedTuple):
    """A chunk's tensors of the state's shape."""

    states: Tensor  # before the first event, then after each
    decay: Tensor
    change: Tensor | None = None  # with a hold: decay - 1, exact for short steps
    level: Tensor | None = None  # with a hold: the write over the rate


def chunked_scan(
    h: Tensor, dt: Tensor, rate: Tensor, v: Tensor, k: Tensor, q: Tensor, hold: bool
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, for the arguments of `Scan.forward`."""
    inputs = (x.permute(1, 0, 3, 2, 4).contiguous() for x in (dt[:, :, None], v, k, q))
    y, h = _ChunkedScan.apply(hold, h, rate.contiguous(), *inputs)
    return y.permute(1, 0, 3, 2, 4), h


class _ChunkedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hold: bool, h: Tensor, rate: Tensor, *inputs: Tensor) -> Any:
        values = _CHUNK_VALUES_CPU if h.is_cpu else _CHUNK_VALUES_GPU
        ctx.hold, ctx.events = hold, max(values // h.numel(), _MIN_CHUNK_EVENTS)
        starts, outputs = [], []
        for chunk in _split(inputs, ctx.events):
            starts.append(h)
            states = _unroll(h, rate, chunk, hold).states
            outputs.append(chunk.q @ states[1:])
            h = states[-1].clone()
        ctx.save_for_backward(rate, *inputs, *starts)
        return torch.cat(outputs), h

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dh: Tensor) -> Any:
        rate, dt, v, k, q, *starts = ctx.saved_tensors
        chunks, dys = _split((dt, v, k, q), ctx.events), dy.contiguous().split(ctx.events)
        d_rate, gradients = torch.zeros_like(rate), []
        for start, chunk, dy in reversed(list(zip(starts, chunks, dys, strict=True))):
            unrolled = _unroll(start, rate, chunk, ctx.hold)
            dh, gradient = _differentiate(unrolled, rate, chunk, dy, dh, d_rate)
            gradients.append(gradient)
        return None, dh, d_rate, *map(torch.cat, zip(*reversed(gradients), strict=True))


def _split(inputs: tuple[Tensor, ...], events: int) -> list[_Chunk]:
    return [_Chunk(*parts) for parts in zip(*(x.split(events) for x in inputs), strict=True)]


def _outer(rows: Tensor, columns: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of the outer products of [..., count, N] and [..., count, P]."""
    product = torch.mul if rows.shape[-2] == 1 else torch.matmul
    return product(rows.mT, columns, out=out)


def _unroll(start: Tensor, rate: Tensor, chunk: _Chunk, hold: bool) -> _Unrolled:
    states = start.new_empty(len(chunk.v) + 1, *start.shape)
    states[0] = start
    if hold:
        change = (chunk.dt * rate).clamp_(min=MIN_EXPONENT).expm1_()
        level = _outer(chunk.k, chunk.v).mul_(rate.reciprocal())
        torch.mul(change, level, out=states[1:])
        unrolled = _Unrolled(states, change + 1, change, level)
    else:
        _outer(chunk.k, chunk.v, out=states[1:])
        decay = (chunk.dt * (rate * LOG2_E)).clamp_(min=MIN_EXPONENT * LOG2_E).exp2_()
        unrolled = _Unrolled(states, decay)
    solve_(unrolled.decay, states)
    return unrolled


def _differentiate(
    unrolled: _Unrolled, rate: Tensor, chunk: _Chunk, dy: Tensor, d_last: Tensor, d_rate: Tensor
) -> tuple[Tensor, _Chunk]:
    """The gradients of the chunk's start and inputs. Adds to `d_rate`, and uses up `unrolled`."""
    states, decay, change, level = unrolled
    dq = dy @ states[1:].mT
    g = _outer(chunk.q, dy)
    g[-1] += d_last
    accumulate_back_(decay, g)
    d_start = decay[0] * g[0]

    decayed = states[:-1] if level is None else states[:-1].add_(level)
    d_exponent = decayed.mul_(decay).mul_(g)
    d_dt = (d_exponent * rate).sum_to_size(chunk.dt.shape)
    rate_terms = d_exponent.mul_(chunk.dt)
    if change is not None and level is not None:
        g.mul_(change).mul_(rate.reciprocal())
        rate_terms.addcmul_(g, level, value=-1)
    d_rate += rate_terms.sum_to_size(rate.shape)

    dk = (chunk.v @ g.mT).sum_to_size(chunk.k.shape)
    return d_start, _Chunk(d_dt, chunk.k @ g, dk, dq.sum_to_size(chunk.q.shape))
