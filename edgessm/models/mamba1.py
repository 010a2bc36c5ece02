"""Mamba-1 (arXiv 2312.00752)."""

from pydantic import PositiveFloat, PositiveInt

from edgessm.models.stack import StackConfig
from edgessm.nn import Mamba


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
