"""Earlier values of a sequence."""

import torch
from torch import Tensor, nn

from edgessm.nn.state import Role, Slot


class Delay(nn.Module):
    """Gives each event the values of the `depth` events before it. They start as zeros."""

    def __init__(self, depth: int = 1, role: Role = "window") -> None:
        super().__init__()
        self.depth = depth
        self.past = Slot(role)

    def forward(self, x: Tensor) -> list[Tensor]:
        """[batch, length, ...] to `depth` tensors of that shape, the oldest first."""
        if not self.depth:
            return []
        length = x.shape[1]
        joined = self.joined(x)
        return [joined[:, start : start + length] for start in range(self.depth)]

    def joined(self, x: Tensor) -> Tensor:
        """`x` after the `depth` values before it: [batch, depth + length, ...]."""
        batch, length, *shape = x.shape
        joined = torch.cat([self.past.read(x.new_zeros(batch, self.depth, *shape)), x], dim=1)
        self.past.write(joined[:, length:])
        return joined
