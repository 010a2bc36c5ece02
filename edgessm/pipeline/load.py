"""What an export starts from: a model, and perhaps events to check it on."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from torch import nn

from edgessm.data import Columns, Events, fit_to, read_events
from edgessm.data.summary import with_summary
from edgessm.errors import CheckpointError, EdgessmError, ExportError
from edgessm.graph import Graph
from edgessm.importers import LoadedModel, load_model, swap_mixers
from edgessm.importers.user_file import build_module, load_weights, split_reference
from edgessm.models.base import StreamModel
from edgessm.models.tasks import TaskModel
from edgessm.tracing import trace
from edgessm.tracing.adapter import UserModel, adapt
from edgessm.tracing.arguments import LATEST_TIME, Example, Options
from edgessm.tracing.fidelity import check_fidelity
from edgessm.tracing.modules import copy_module

# Loading a user's own module. It is copied first, so theirs never changes.


LAYOUT = "module"


def load_module(
    module: nn.Module,
    name: str,
    settings: Mapping[str, object],
    weights: str | PathLike[str] | None,
    prefix: str | None,
    example: Example | None,
) -> LoadedModel:
    module = copy_module(_bare(module)).cpu().float().eval()
    if weights is not None:
        load_weights(module, weights if isinstance(weights, str) else Path(weights), prefix)
    elif prefix:
        raise ExportError("--prefix selects keys of a checkpoint. Name one with --weights.")
    own = {key: value for key, value in settings.items() if key in Options.model_fields}
    others = {key: value for key, value in settings.items() if key not in own}
    streaming, original = _swapped(module, others)
    if isinstance(streaming, StreamModel):
        if own or example is not None:
            raise ExportError("A StreamModel has its own signature: pass no settings or example.")
        return LoadedModel(streaming, "custom", LAYOUT, {}, {}, name)
    options = _options(own)
    model = adapt(streaming, original, options, example)
    return LoadedModel(model, "custom", LAYOUT, _in_effect(model), _assumed(model, options), name)


def _bare(module: nn.Module) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise ExportError("TorchScript hides a module's layers. Pass it as it was before.")
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = getattr(module, "module" if parallel else "_orig_mod", None)
    return module if inner is None else _bare(inner)


def _swapped(module: nn.Module, settings: Mapping[str, object]) -> tuple[nn.Module, nn.Module]:
    """A copy with our mixers in it, and the module to compare that with."""
    streaming = copy_module(module, share_weights=True)
    try:
        streaming = swap_mixers(streaming, settings)
    except CheckpointError:
        raise
    except EdgessmError:  # it has none
        if settings:
            raise ExportError(
                f"--set {next(iter(settings))} does not apply to this module. "
                f"Its settings are: {', '.join(Options.model_fields)}."
            ) from None
    needs_cuda = any(type(layer).__module__.startswith("mamba_ssm") for layer in module.modules())
    return streaming, copy_module(streaming, share_weights=True) if needs_cuda else module


def _options(settings: Mapping[str, object]) -> Options:
    try:
        return Options.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].replace("Input", "It")
        raise ExportError(f"--set {problem['loc'][0]}={problem['input']}. {reason}.") from None


def _in_effect(model: UserModel) -> dict[str, object]:
    roles, outputs = model.recording.arguments.roles, model.outputs
    return {
        "inputs": ",".join(f"{name}:{role}" for name, role in roles.items()),
        "outputs": ",".join(outputs),
    }


def _assumed(model: UserModel, options: Options) -> dict[str, object]:
    timing = model.signature.timing
    if timing is None:
        return {}
    defaults = (
        {"first_gap": timing.first_gap} if timing.origin is None else {"max_time": LATEST_TIME}
    )
    return {key: value for key, value in defaults.items() if key not in options.model_fields_set}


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
