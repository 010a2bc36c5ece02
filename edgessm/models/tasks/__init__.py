"""What a backbone can be trained for. Any family takes any task."""

from edgessm.models.tasks.base import Batch, Losses, Spec, Task, TaskModel
from edgessm.models.tasks.point_process import PointProcess
from edgessm.models.tasks.supervised import (
    Classifier,
    Forecaster,
    Tagger,
    TimedForecaster,
    TokenModel,
)

__all__ = ["TASKS", "Batch", "Losses", "Spec", "Task", "TaskModel", "build"]

TASKS: dict[Task, type[TaskModel]] = {
    "point-process": PointProcess,
    "classifier": Classifier,
    "tagger": Tagger,
    "forecaster": Forecaster,
    "tokens": TokenModel,
}


def build(spec: Spec) -> TaskModel:
    """An untrained model."""
    peeks = spec.task == "forecaster" and spec.signature.timing
    model = TimedForecaster(spec) if peeks else TASKS[spec.task](spec)
    if not spec.settings.get("gap_input", True):
        model.encoder.drop_gap_input()
    return model
