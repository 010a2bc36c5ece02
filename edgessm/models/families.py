"""Every family that can be trained, by the name that users give it."""

from edgessm.models.base import BackboneConfig
from edgessm.models.mamba1 import Mamba1Config
from edgessm.models.mhp import MHPConfig

FAMILIES: dict[str, type[BackboneConfig]] = {
    "mhp": MHPConfig,
    "mamba1": Mamba1Config,
}
