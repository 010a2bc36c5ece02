"""Causal attention over a bounded window of recent events.

A sequence is cut into blocks. Each block's queries meet its own keys and those of the window
before it, so memory is linear in length. One event is a block of one.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.nn.state import Slot

_BLOCK_EVENTS = 32
_MASKED = -1e9  # finite, so that no engine has to agree with another on infinities
_MIN_SHARE = 1e-30


class Filled(nn.Module):
    """How many positions of a window hold an event, the current one included."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.count = Slot("exact")

    def forward(self, like: Tensor) -> Tensor:
        """[batch, length] to that shape."""
        new = torch.arange(1, like.shape[1] + 1, dtype=like.dtype, device=like.device)
        counts = (self.count.read(torch.zeros_like(like[:, :1])) + new).clamp(max=self.size)
        self.count.write(counts[:, -1:])
        return counts


class Ages(nn.Module):
    """The time since each event of a window. Only differences are kept, so no clock grows."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.ages = Slot("exact")

    def forward(self, gap: Tensor) -> Tensor:
        """[batch, length] to [batch, blocks, queries, keys], as `attend` takes distances."""
        earlier = self.ages.read(gap.new_zeros(len(gap), self.size))[:, 1:]
        if gap.shape[1] == 1:
            ages = F.pad(earlier + gap, (0, 1))
            self.ages.write(ages)
            return ages[:, None, None]
        now = gap.double().cumsum(dim=1)
        times = torch.cat([-earlier.double(), now], dim=1)
        self.ages.write((now[:, -1:] - times[:, -self.size :]).to(gap.dtype))
        ages = _queries(now)[..., None] - _keys(times, gap.shape[1])[:, :, None]
        return ages.to(gap.dtype).clamp(min=0)


def events_ago(size: int, like: Tensor) -> Tensor:
    """[queries, keys]: how far each key of a block is before each query. Later ones are below 0."""
    block = min(like.shape[1], _BLOCK_EVENTS)
    positions = torch.arange(block + size - 1, dtype=like.dtype, device=like.device)
    return positions[size - 1 :, None] - positions


def attend(
    query: Tensor, slope: Tensor, keys: Tensor, values: Tensor, distance: Tensor, span: Tensor
) -> tuple[Tensor, Tensor]:
    """Softmax of `query·key / √d − slope·distance` over the last `span` events.

    query [batch, length, heads, d], slope [batch, length, heads] and span [batch, length]. Keys
    and values are [batch, size − 1 + length, heads or 1, d], as from `Delay.joined`. A fractional
    span weighs its oldest event by the fraction. Gives the mean value and the mean distance.
    """
    length = query.shape[1]
    ago = events_ago(keys.shape[1] - length + 1, query)
    share = (_queries(span)[..., None] - ago).clamp(max=1) * (ago >= 0)
    mask = torch.where(share > 0, share.clamp(min=_MIN_SHARE).log(), _MASKED)
    distance = distance.unsqueeze(-3)
    bias = mask[:, :, None] - _queries(slope).mT[..., None] * distance
    query = query * query.shape[-1] ** -0.5
    if length == 1:  # in the window's own layout, which an engine reads along its vector lanes
        weights = ((query * keys).sum(dim=-1).mT[:, None, :, None] + bias).softmax(dim=-1)
        mixed = (weights[:, 0, :, 0].mT[..., None] * values).sum(dim=1, keepdim=True)
    else:
        keys, values = (_keys(x, length).transpose(2, 3) for x in (keys, values))
        weights = (_queries(query).transpose(2, 3) @ keys.mT + bias).softmax(dim=-1)
        mixed = (weights @ values).transpose(2, 3).flatten(1, 2)[:, :length]
    return mixed, (weights * distance).sum(dim=-1).mT.flatten(1, 2)[:, :length]


def _queries(x: Tensor) -> Tensor:
    """[batch, length, ...] to [batch, blocks, queries, ...]."""
    length = x.shape[1]
    if length <= _BLOCK_EVENTS:
        return x[:, None]
    return _padded(x, length).unflatten(1, (-1, _BLOCK_EVENTS))


def _keys(joined: Tensor, length: int) -> Tensor:
    """[batch, size − 1 + length, ...] to [batch, blocks, keys, ...]. The blocks overlap."""
    if length <= _BLOCK_EVENTS:
        return joined[:, None]
    padded, count = _padded(joined, length), joined.shape[1] - length + _BLOCK_EVENTS
    return padded.unfold(1, count, _BLOCK_EVENTS).movedim(-1, 2)


def _padded(x: Tensor, length: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 2) + (0, -length % _BLOCK_EVENTS))
