"""Mamba-1 (arXiv 2312.00752), Mamba-2 (arXiv 2405.21060) and Mamba-3."""

import math
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from edgessm.models.stack import StackConfig
from edgessm.nn import Mamba, Mamba2
from edgessm.nn.mamba import Activation, Damping, Mamba3

Limits = tuple[NonNegativeFloat, PositiveFloat | None]


class MambaCoreConfig(StackConfig):
    """The settings that Mamba-1 shares with Mamba-2 and the Mamba Hawkes processes."""

    d_state: PositiveInt = 16
    d_conv: PositiveInt = 4
    expand: PositiveFloat = 2
    bias: bool = False
    conv_bias: bool = True


class Mamba1Config(MambaCoreConfig):
    dt_rank: PositiveInt | None = None  # ⌈d_model / 16⌉ unless set
    inner_norm_eps: PositiveFloat | None = None  # if set, Δ, B and C pass RMS norms

    def build_mixer(self) -> Mamba:
        return Mamba(**self.arguments_of(Mamba))


def _split_text(value: Any) -> Any:
    return (
        [part.strip() for part in value.strip("()[]").split(",")]
        if isinstance(value, str)
        else value
    )


def _drop_infinity(limits: Limits | None) -> Limits | None:
    """No limit is written as None, since JSON has no infinity."""
    if limits is None or limits[1] not in (None, math.inf):
        return limits
    return (limits[0], None) if limits[0] else None


StepLimits = Annotated[Limits | None, BeforeValidator(_split_text), AfterValidator(_drop_infinity)]


class Mamba2Config(MambaCoreConfig):
    headdim: PositiveInt | None = None  # up to 32 unless set
    ngroups: PositiveInt = 1
    d_ssm: PositiveInt | None = None  # the channels that pass the scan; all unless set
    D_has_hdim: bool = False
    rmsnorm: bool = True
    norm_before_gate: bool = False
    grouped_norm: bool = True
    dt_limit: StepLimits = None

    def build_mixer(self) -> Mamba2:
        channels = self.d_ssm or round(self.expand * self.d_model)
        headdim = self.headdim or fitting_headdim(channels, self.ngroups)
        return Mamba2(**self.arguments_of(Mamba2, headdim=headdim))


def fitting_headdim(channels: int, ngroups: int) -> int:
    return max(size for size in range(1, 33) if channels // ngroups % size == 0)


class Mamba3Config(StackConfig):
    d_state: PositiveInt = 16
    expand: PositiveFloat = 2
    headdim: PositiveInt | None = None  # up to 32 unless set
    ngroups: PositiveInt = 1
    rope_fraction: PositiveFloat = 0.5  # the share of the state that rotates
    a_activation: Activation = "heavy_tail"
    A_floor: NonNegativeFloat = 1e-4
    is_outproj_norm: bool = False
    is_mimo: bool = False
    mimo_rank: PositiveInt = 4
    damping: Damping = "underdamped"

    def build_mixer(self) -> Mamba3:
        headdim = self.headdim or fitting_headdim(round(self.expand * self.d_model), self.ngroups)
        return Mamba3(**self.arguments_of(Mamba3, headdim=headdim))
