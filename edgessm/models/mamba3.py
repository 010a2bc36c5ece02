"""Mamba-3."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from edgessm.models.mamba2 import fitting_headdim
from edgessm.models.stack import StackConfig
from edgessm.nn.mamba3 import Activation, Damping, Mamba3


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
