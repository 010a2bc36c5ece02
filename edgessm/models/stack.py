"""The pre-norm residual stack that all Mamba families put their mixers in."""

import inspect
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.models.base import Backbone, BackboneConfig


class StackConfig(BackboneConfig):
    n_layers: PositiveInt = 4
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: PositiveFloat = 1e-5
    final_norm: bool = True
    d_mlp: NonNegativeInt = 0  # the width of a gated MLP after each mixer; 0 for none

    def arguments_of(self, block: type[nn.Module], **more: Any) -> dict[str, Any]:
        """The settings that a block's constructor takes under the same names."""
        return self.model_dump(include=set(inspect.signature(block).parameters)) | more

    def build_mixer(self) -> nn.Module:
        raise NotImplementedError

    def build_norm(self) -> nn.Module:
        return (nn.RMSNorm if self.norm == "rms" else nn.LayerNorm)(self.d_model, self.norm_eps)

    def build_layer(self) -> "Layer":
        return Layer(self)

    def build(self) -> "Stack":
        return Stack(self)


class GatedMLP(nn.Module):
    def __init__(self, d_model: int, d_mlp: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(d_model, 2 * d_mlp, bias=False)
        self.fc2 = nn.Linear(d_mlp, d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(value * F.silu(gate))


class SquaredReluMLP(nn.Module):
    """NemotronH's feed-forward layer, which takes a mixer's place."""

    def __init__(self, d_model: int, d_mlp: int, bias: bool) -> None:
        super().__init__()
        self.up_proj = nn.Linear(d_model, d_mlp, bias=bias)
        self.down_proj = nn.Linear(d_mlp, d_model, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.relu(self.up_proj(x)).square())


class Layer(nn.Module):
    def __init__(self, config: StackConfig, mixer: nn.Module | None = None) -> None:
        super().__init__()
        self.norm = config.build_norm()
        self.mixer = config.build_mixer() if mixer is None else mixer
        self.norm2 = config.build_norm() if config.d_mlp else nn.Identity()
        self.mlp = GatedMLP(config.d_model, config.d_mlp) if config.d_mlp else None

    def forward(self, x: Tensor, *timing: Tensor) -> Tensor:
        return self.feed_forward(x + self.mixer(self.norm(x), *timing))

    def feed_forward(self, x: Tensor) -> Tensor:
        return x if self.mlp is None else x + self.mlp(self.norm2(x))


class Stack(Backbone):
    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(config.build_layer() for _ in range(config.n_layers))
        self.norm_f = config.build_norm() if config.final_norm else nn.Identity()

    def forward(self, x: Tensor, gap: Tensor | None = None) -> Tensor:
        timing = [gap] if self.timed else []
        for layer in self.layers:
            x = layer(x, *timing)
        return self.norm_f(x)
