"""Fitting a backbone and a task to events."""

from edgessm.training.describe import Recipe, describe, split_settings, tuning_recipe
from edgessm.training.loop import Outcome, Pass, Progress, Trainer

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
