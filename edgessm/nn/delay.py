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
        batch, length, *shape = x.shape
        past = self.past.read(x.new_zeros(batch, self.depth, *shape))
        joined = torch.cat([past, x], dim=1)
        self.past.write(joined[:, length:])
        source = past if length == 1 else joined  # so that a traced read does not depend on x
        return [source[:, start : start + length] for start in range(self.depth)]
