"""One file per model family, and the tasks that any of them can be trained for."""

from edgessm.models.base import BackboneConfig
from edgessm.models.hybrid import HybridConfig
from edgessm.models.mamba import Mamba1Config, Mamba2Config, Mamba3Config
from edgessm.models.mhp import AMHPConfig, MHPConfig
from edgessm.models.s2p2 import S2P2Config
from edgessm.models.s5 import S5Config
from edgessm.models.thp import THPConfig
from edgessm.models.tides import TIDESConfig

# Every family that can be trained, by the name that users give it.
FAMILIES: dict[str, type[BackboneConfig]] = {
    "mhp": MHPConfig,
    "amhp": AMHPConfig,
    "mamba1": Mamba1Config,
    "mamba2": Mamba2Config,
    "mamba3": Mamba3Config,
    "tides": TIDESConfig,
    "s5": S5Config,
    "s2p2": S2P2Config,
    "thp": THPConfig,
    "hybrid": HybridConfig,
}
