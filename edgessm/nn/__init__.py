"""Blocks that run over a sequence in training and one event at a time in an engine."""

from edgessm.nn.blocks import GRU, CausalConv1d, Delay, Phase, RunningMean, RunningSum
from edgessm.nn.mamba import Mamba, Mamba2, Mamba3
from edgessm.nn.pair_scans import RotatingScan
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
