"""Fitting a backbone and a task to events."""

from edgessm.training.describe import describe
from edgessm.training.loop import Outcome, Progress, Trainer
from edgessm.training.passes import Pass
from edgessm.training.settings import Recipe, split_settings, tuning_recipe

__all__ = [
    "Outcome",
    "Pass",
    "Progress",
    "Recipe",
    "Trainer",
    "describe",
    "split_settings",
    "tuning_recipe",
]
