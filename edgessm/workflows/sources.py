"""What an export starts from: a model, and perhaps events to check it on."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from edgessm.data import Columns, Events, fit_to, read_events
from edgessm.errors import ExportError
from edgessm.importers import LoadedModel, load_model
from edgessm.models.base import StreamModel

Model = str | PathLike[str] | torch.nn.Module


def load_source(
    model: Model,
    settings: Mapping[str, object] | None,
    prefix: str | None,
    data: str | PathLike[str] | Events | None,
    columns: Columns | None,
) -> tuple[LoadedModel, Events | None]:
    settings, columns = dict(settings or {}), columns or Columns()
    loaded = _load(model, settings, prefix)
    if columns.time_scale is not None and "time_scale" in loaded.settings:
        # An imported model takes the factor in, so that its bundle reads the user's own times.
        settings["time_scale"] = 1 / columns.time_scale
        loaded, columns = _load(model, settings, prefix), replace(columns, time_scale=1.0)
    if data is None:
        return loaded, None

    signature = loaded.model.signature
    if not isinstance(data, Events):
        data = read_events(data, columns.only_for(signature), split="train")
    events = fit_to(data, signature)
    timing = signature.timing
    if timing and timing.max_time is not None and not timing.restarts:
        loaded = _load(model, settings | {"max_time": _span(events)}, prefix)
    return loaded, events


def _load(model: Model, settings: Mapping[str, object], prefix: str | None) -> LoadedModel:
    if isinstance(model, StreamModel):
        return LoadedModel(model.eval(), "custom", "module", {}, {}, type(model).__name__.lower())
    if isinstance(model, torch.nn.Module):
        raise ExportError("The module must be a StreamModel.")
    return load_model(model if isinstance(model, str) else Path(model), settings, prefix=prefix)


def _span(events: Events) -> float:
    """The latest time in any sequence."""
    if "time" in events.columns:
        return float(events.columns["time"].max())
    return float(np.add.reduceat(events.columns["gap"], events.bounds[:-1]).max())
