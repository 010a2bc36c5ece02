"""A convolution over time that sees only the past."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.nn.delay import Delay


class CausalConv1d(nn.Conv1d):
    """`torch.nn.Conv1d` with its keys, padded on the left, over [batch, length, channels]."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, dilation=dilation, groups=groups, bias=bias
        )
        self.window = Delay((kernel_size - 1) * dilation)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] == 1 < self.kernel_size[0] and self._is_depthwise:  # in fewer operators
            recent = self.window.joined(x)[:, :: self.dilation[0]]
            y = (recent * self.weight[:, 0].T).sum(dim=1, keepdim=True)
        else:
            inputs = [*self.window(x), x][:: self.dilation[0]]
            first, *others = map(self._apply_tap, inputs, self.weight.unbind(dim=-1))
            y = sum(others, first)
        return y if self.bias is None else y + self.bias

    @property
    def _is_depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels

    def _apply_tap(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._is_depthwise:
            return x * weight[:, 0]
        return F.linear(x, torch.block_diag(*weight.chunk(self.groups)))


def depthwise(channels: int, kernel_size: int, bias: bool = True) -> CausalConv1d:
    """A causal convolution of each channel on its own."""
    return CausalConv1d(channels, channels, kernel_size, groups=channels, bias=bias)
