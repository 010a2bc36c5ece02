"""Blocks that run over a sequence in training and one event at a time in an engine."""

from edgessm.nn.conv import CausalConv1d
from edgessm.nn.delay import Delay
from edgessm.nn.mamba import Mamba
from edgessm.nn.rotating_scan import RotatingScan
from edgessm.nn.scan import Scan
from edgessm.nn.state import Slot, State, carry

__all__ = ["CausalConv1d", "Delay", "Mamba", "RotatingScan", "Scan", "Slot", "State", "carry"]
