"""A gated recurrent unit that carries its own state."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.nn.state import Slot


class GRU(nn.GRU):
    """`torch.nn.GRU` with its keys, from [batch, length, input] to [batch, length, hidden]."""

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first=True)
        self.hidden = Slot("recurrent")

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        hidden = self.hidden.read(x.new_zeros(len(x), self.num_layers, self.hidden_size))
        if x.shape[1] > 1:
            x, hidden = super().forward(x, hidden.transpose(0, 1).contiguous())
            self.hidden.write(hidden.transpose(0, 1))
            return x
        updated = []
        for layer, previous in enumerate(hidden.split(1, dim=1)):
            x = self._cell(layer, x, previous)
            updated.append(x)
        self.hidden.write(torch.cat(updated, dim=1))
        return x

    def _cell(self, layer: int, x: Tensor, previous: Tensor) -> Tensor:
        x_reset, x_keep, x_new = self._project(x, f"ih_l{layer}")
        h_reset, h_keep, h_new = self._project(previous, f"hh_l{layer}")
        new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
        return new + torch.sigmoid(x_keep + h_keep) * (previous - new)

    def _project(self, x: Tensor, name: str) -> tuple[Tensor, ...]:
        weight, bias = getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}", None)
        return F.linear(x, weight, bias).chunk(3, dim=-1)
