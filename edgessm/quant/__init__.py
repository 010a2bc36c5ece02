"""Passes that store a graph's weights, state and angles in fewer bits."""

from edgessm.bundle.formats import Format, Plan
from edgessm.quant.precision import Precision
from edgessm.quant.quantizer import Quantizer

__all__ = ["Format", "Plan", "Precision", "Quantizer"]
