"""What an export starts from: a model, and perhaps events to check it on."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from edgessm.data import Columns, Events, fit_to, read_events
from edgessm.data.summary import with_summary
from edgessm.errors import ExportError
from edgessm.graph import Graph
from edgessm.importers import LoadedModel, load_model
from edgessm.importers.user_file import build_module, split_reference
from edgessm.models.tasks import TaskModel
from edgessm.tracing import trace
from edgessm.tracing.arguments import Example
from edgessm.tracing.fidelity import check_fidelity
from edgessm.workflows.own_module import LAYOUT, load_module

Model = str | PathLike[str] | torch.nn.Module


def load_source(
    model: Model,
    settings: Mapping[str, object] | None,
    prefix: str | None,
    data: str | PathLike[str] | Events | None,
    columns: Columns | None,
    weights: str | PathLike[str] | None = None,
    example: Example | None = None,
) -> tuple[LoadedModel, Events | None]:
    settings, columns = dict(settings or {}), columns or Columns()
    load = partial(_load, model, prefix=prefix, weights=weights, example=example)
    loaded = load(settings)
    if columns.time_scale is not None and "time_scale" in loaded.settings:
        # An imported model takes the factor in, so that its bundle reads the user's own times.
        if settings.get("time_scale") and loaded.settings["time_scale"] != columns.time_scale:
            raise ExportError("--time-scale and --set time_scale are the same option. Give one.")
        settings["time_scale"] = columns.time_scale
        loaded, columns = load(settings), replace(columns, time_scale=None)
    if data is None:
        return _remembering(loaded, columns), None

    signature = loaded.model.signature
    if not isinstance(data, Events):
        data = read_events(data, columns.only_for(signature), split="train")
    events = fit_to(data, signature)
    timing = signature.timing
    has_open_span = timing and timing.max_time is not None and not timing.restarts
    if has_open_span and (loaded.layout != LAYOUT or "max_time" in loaded.assumed):
        loaded = load(settings | {"max_time": _span(events)})
    loaded.model.signature = with_summary(loaded.model.signature, events)
    return _remembering(loaded, columns), events


def _remembering(loaded: LoadedModel, columns: Columns) -> LoadedModel:
    """A model trained elsewhere has no file options of its own, and keeps those of its export."""
    if not isinstance(loaded.model, TaskModel):
        update = {"file_options": columns.to_remember()}
        loaded.model.signature = loaded.model.signature.model_copy(update=update)
    return loaded


def step_graph(loaded: LoadedModel, events: Events | None = None) -> Graph:
    """Trace a model. One that the user wrote must show that it runs event by event."""
    graph = trace(loaded.model)
    if loaded.layout == LAYOUT:
        check_fidelity(graph, loaded.model, events)
    return graph


def _load(
    model: Model,
    settings: Mapping[str, object],
    prefix: str | None,
    weights: str | PathLike[str] | None,
    example: Example | None,
) -> LoadedModel:
    if isinstance(model, torch.nn.Module):
        return load_module(model, type(model).__name__.lower(), settings, weights, prefix, example)
    if not isinstance(model, str | PathLike):
        raise ExportError(f"The model must be a path or a torch module, not {type(model)}.")
    if reference := split_reference(str(model)):
        module, name = build_module(*reference), reference[0].stem
        loaded = load_module(module, name, settings, weights, prefix, example)
        if weights is None:
            loaded.assumed["weights"] = f"those that {reference[1]} gives"
        return loaded
    if weights is not None or example is not None:
        raise ExportError("--weights and example= go with a module, such as my_file.py:build.")
    return load_model(model if isinstance(model, str) else Path(model), settings, prefix=prefix)


def _span(events: Events) -> float:
    """The latest time in any sequence."""
    if "time" in events.columns:
        return float(events.columns["time"].max())
    return float(np.add.reduceat(events.columns["gap"], events.bounds[:-1]).max())
