"""Mamba-2 (arXiv 2405.21060)."""

import math
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from edgessm.models.mamba1 import MambaCoreConfig
from edgessm.nn import Mamba2

Limits = tuple[NonNegativeFloat, PositiveFloat | None]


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
