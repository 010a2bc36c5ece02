"""What `edgessm train --init` starts from: a trained model, and data in that model's terms."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from edgessm.data import Events, fit_to
from edgessm.errors import CheckpointError, DataError, EdgessmError
from edgessm.importers import load_model
from edgessm.models.families import FAMILIES
from edgessm.models.tasks import Spec, TaskModel, build
from edgessm.training import split_settings
from edgessm.training.describe import choose_task
from edgessm.workflows.evaluate import number_classes


def load_initial(init: str | PathLike[str], family: str | None, task: str | None) -> TaskModel:
    loaded = load_model(Path(init))
    if not isinstance(loaded.model, TaskModel):
        raise CheckpointError(
            f"{init} is a checkpoint of {loaded.layout}, whose loss edgessm does not know. --init "
            "takes a model from `edgessm train`; fine-tune this one with its own code."
        )
    spec = loaded.model.spec
    for what, given, own in (("family", family, spec.family), ("task", task, spec.task)):
        if given not in (None, own):
            raise EdgessmError(f"the {what} of {init} is {own}, not {given}. Leave the {what} out.")
    return loaded.model


def adjusted(model: TaskModel, settings: Mapping[str, Any]) -> TaskModel:
    """The same weights, under those of `settings` that its family lets a trained model change."""
    spec = model.spec
    changes = {x: settings[x] for x in FAMILIES[spec.family].adjustable if x in settings}
    if not changes:
        return model
    config, _ = split_settings(spec.family, spec.settings | changes, train_events=1)
    changed = build(spec.model_copy(update={"settings": config.model_dump(mode="json")}))
    changed.load_state_dict(model.state_dict())
    return changed


def fit_to_task(events: Events, spec: Spec) -> Events:
    """With the ids, features and classes of a model that may have been trained on other data."""
    events = fit_to(events, spec.signature)
    choose_task([events], spec.task)
    y = events.columns.get("y")
    if spec.targets and (given := 0 if y is None else y.shape[1]) != spec.targets:
        raise DataError(
            f"the model forecasts {spec.targets} values of y, and {events.source} gives {given}. "
            "Give the targets that it was trained on."
        )
    return number_classes(events, spec.classes) if spec.classes else events
