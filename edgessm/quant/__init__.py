"""Passes that store a graph's weights and state in fewer bits."""

from edgessm.quant.formats import Format, MatrixFormat, Plan, SlotFormat
from edgessm.quant.quantizer import Quantizer

__all__ = ["Format", "MatrixFormat", "Plan", "Quantizer", "SlotFormat"]
