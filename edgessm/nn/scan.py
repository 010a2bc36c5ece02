"""The selective scan: a decaying state that each event writes outer products into."""

import torch
from torch import Tensor, nn

from edgessm.nn.scan_chunked import chunked_scan
from edgessm.nn.scan_matrix import matrix_scan
from edgessm.nn.state import Slot


class Scan(nn.Module):
    """`h = exp(dt·rate)·h + Σ_w k_w ⊗ v_w`, then `y_r = q_r·h`, with h of shape [heads, N, P].

    With `hold`, each write is held for the length of its step (zero-order hold), which
    multiplies it by `expm1(dt·rate) / rate`.
    """

    def __init__(self, hold: bool = False, frame: Slot | None = None) -> None:
        super().__init__()
        self.hold = hold
        self.h = Slot("recurrent", frame)

    def forward(self, dt: Tensor, rate: Tensor, v: Tensor, k: Tensor, q: Tensor) -> Tensor:
        """Run over a sequence. An axis marked * may have size 1.

        dt [batch, length, heads*, P*], rate [heads*, N*, P*], v [batch, length, writes, heads, P],
        k [batch, length, writes, heads*, N] and q [batch, length, reads, heads*, N] give
        y [batch, length, reads, heads, P].
        """
        batch, length, _, heads, channels = v.shape
        h = self.h.read(v.new_zeros(batch, heads, k.shape[-1], channels))
        if length == 1:  # plain operators, for the tracer
            writes = () if self.hold else (k[:, 0], v[:, 0])
            h = self.h.mark("decay", h, dt[:, 0, :, None] * rate, *writes)
            y, h = step(h, dt[:, 0], rate, v[:, 0], k[:, 0], q[:, 0], self.hold)
            y = y[:, None]
        elif dt.shape[-1] == rate.shape[-2] == rate.shape[-1] == 1:
            y, h = matrix_scan(h, dt, rate, v, k, q, self.hold)
        else:
            y, h = chunked_scan(h, dt, rate, v, k, q, self.hold)
        self.h.write(h)
        return y


def step(
    h: Tensor, dt: Tensor, rate: Tensor, v: Tensor, k: Tensor, q: Tensor, hold: bool
) -> tuple[Tensor, Tensor]:
    """One event. Channels are the last axis, so an engine needs no sums across vector lanes."""
    exponent = dt[:, :, None] * rate
    first, *others = (k[:, w, :, :, None] * v[:, w, :, None] for w in range(v.shape[1]))
    if hold:
        h = h + torch.expm1(exponent) * (h + sum(others, first) * rate.reciprocal())
    else:
        h = torch.exp(exponent) * h + sum(others, first)
    reads = [(read[..., None] * h).sum(dim=-2) for read in q.unbind(dim=1)]
    return torch.stack(reads, dim=1), h
