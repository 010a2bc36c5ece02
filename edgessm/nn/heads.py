"""How Mamba-2 and Mamba-3 divide their channels into heads, and their heads into groups."""

import torch
from torch import Tensor, nn

from edgessm.errors import EdgessmError


class GroupedRMSNorm(nn.Module):
    """An RMS norm over each of `groups` consecutive slices of the last axis."""

    def __init__(self, width: int, groups: int, eps: float) -> None:
        super().__init__()
        self.groups, self.eps = groups, eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return normalize(x.unflatten(-1, (self.groups, -1)), self.eps).flatten(-2) * self.weight


def normalize(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(dim=-1, keepdim=True) + eps)


def count_heads(channels: int, headdim: int, ngroups: int) -> int:
    if channels % (headdim * ngroups):
        raise EdgessmError(
            f"{channels} channels do not divide into heads of {headdim} in {ngroups} equal "
            f"group(s). Choose headdim and ngroups whose product divides {channels}."
        )
    return channels // headdim


def spread_groups(x: Tensor, heads: int) -> Tensor:
    """[..., groups, N] to a shape that broadcasts against [..., heads, N]."""
    groups = x.shape[-2]
    return x if groups in (1, heads) else x.repeat_interleave(heads // groups, dim=-2)
