"""From other people's checkpoints to modules."""

from edgessm.importers.load import LoadedModel, load_model
from edgessm.importers.mixers import swap_mixers

__all__ = ["LoadedModel", "load_model", "swap_mixers"]
