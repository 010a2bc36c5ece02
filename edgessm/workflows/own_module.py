"""Loading a user's own module. It is copied first, so theirs never changes."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import nn

from edgessm.errors import CheckpointError, EdgessmError, ExportError
from edgessm.importers import LoadedModel, swap_mixers
from edgessm.importers.user_file import load_weights
from edgessm.models.base import StreamModel
from edgessm.tracing.adapter import UserModel, adapt
from edgessm.tracing.arguments import LATEST_TIME, Example, Options
from edgessm.tracing.modules import copy_module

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
