"""The selective scan where a whole head decays at one rate, as matrix products.

Within a chunk the scan is attention under a mask of decays (the dual form of Mamba-2, arXiv
2405.21060). States are formed only between chunks.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from edgessm.nn.scan_linear import LOG2_E, MIN_EXPONENT, recurrence

_CHUNK_ROWS = 32  # events times reads


def matrix_scan(
    h: Tensor, dt: Tensor, rate: Tensor, v: Tensor, k: Tensor, q: Tensor, hold: bool
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, for the arguments of `Scan.forward`."""
    length, reads = q.shape[1:3]
    rate = rate[..., 0]
    exponent = (dt * rate)[:, :, None].clamp(min=MIN_EXPONENT)
    if hold:
        v = v * (torch.expm1(exponent) / rate)
    events = min(length, max(_CHUNK_ROWS // reads, 8))
    exponent, v, k, q = (_fold(x, events) for x in (exponent, v, k, q))

    # Differences of these sums are taken, and in float32 a long silence would swamp them.
    total = (exponent.double() * LOG2_E).cumsum(dim=3)
    whole = total[:, :, :, -1:]
    written = _rows(k).mT @ _rows(v * _decay(whole - total, v))
    states = recurrence(h, _decay(whole[..., 0], v), written)

    total_by_row = total[..., 0]
    mask = _decay(total_by_row - total_by_row.mT, v).tril()[..., None, :, None]
    scores = (_rows(q) @ _rows(k).mT).unflatten(-1, (events, -1)).unflatten(3, (events, reads))
    within = _rows((scores * mask).flatten(-2)) @ _rows(v)
    before = (_rows(q) @ states[:-1]).unflatten(3, (events, reads)) * _decay(total, v)
    y = within.unflatten(3, (events, reads)) + before
    return y.permute(1, 0, 3, 4, 2, 5).flatten(1, 2)[:, :length], states[-1]


def _fold(x: Tensor, events: int) -> Tensor:
    """[batch, length, count, heads, size] to [chunks, batch, heads, events, count, size].

    The padding neither decays nor writes.
    """
    padded = F.pad(x, (0, 0, 0, 0, 0, 0, 0, -x.shape[1] % events))
    return padded.unflatten(1, (-1, events)).permute(1, 0, 4, 2, 3, 5).contiguous()


def _rows(x: Tensor) -> Tensor:
    return x.flatten(3, 4)


def _decay(log2: Tensor, like: Tensor) -> Tensor:
    # The upper limit keeps the masked-out half, where time runs backwards, finite.
    limit = -MIN_EXPONENT * LOG2_E
    return log2.to(like.dtype).clamp(-limit, limit).exp2()
