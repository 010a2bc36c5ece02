"""Blocks that run over a sequence in training and one event at a time in an engine."""

from edgessm.nn.conv import CausalConv1d
from edgessm.nn.delay import Delay
from edgessm.nn.gru import GRU
from edgessm.nn.mamba import Mamba
from edgessm.nn.mamba2 import Mamba2
from edgessm.nn.mamba3 import Mamba3
from edgessm.nn.rotating_scan import RotatingScan
from edgessm.nn.running import Phase, RunningMean, RunningSum
from edgessm.nn.scan import Scan
from edgessm.nn.state import Slot, State, carry

__all__ = [
    "GRU",
    "CausalConv1d",
    "Delay",
    "Mamba",
    "Mamba2",
    "Mamba3",
    "Phase",
    "RotatingScan",
    "RunningMean",
    "RunningSum",
    "Scan",
    "Slot",
    "State",
    "carry",
]
