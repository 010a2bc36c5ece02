"""Fitting a backbone and a task to events."""

from edgessm.training.describe import describe
from edgessm.training.loop import Outcome, Progress, Trainer
from edgessm.training.settings import Recipe, split_settings

__all__ = ["Outcome", "Progress", "Recipe", "Trainer", "describe", "split_settings"]
