"""A user's own module as a stream model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from edgessm.errors import ExportError
from edgessm.models.base import StreamModel
from edgessm.nn.state import State, carried, carry
from edgessm.signature import Signature
from edgessm.tracing.arguments import (
    TRIAL_EVENTS,
    Arguments,
    Example,
    Options,
    find_arguments,
    signature_of,
)
from edgessm.tracing.carrying import Means, carry_recurrent_layers, means_over_time
from edgessm.tracing.layers import Whereabouts

MAX_PASS_VALUES = 2**26  # in one tensor


@dataclass(frozen=True)
class Output:
    """One of the tensors that a module returns."""

    name: str
    shape: tuple[int, ...]  # for one event
    time_axis: int | None  # None if it is pooled over time

    def rows(self, value: Tensor) -> Tensor:
        """As [1, length, ...], with a length of 1 if it is pooled."""
        if self.time_axis is not None and value.numel() != torch.Size(self.shape).numel():
            value = value.movedim(self.time_axis, 0)
        return value.reshape(1, -1, *self.shape).float()


class Named(nn.Module):
    """A module under a stream model's names, for one sequence at a time."""

    def __init__(self, module: nn.Module, arguments: Arguments, outputs: list[Output]) -> None:
        super().__init__()
        self.module, self.arguments, self.outputs = module, arguments, outputs

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self.run(self.module, inputs)

    def run(self, module: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same for a `module` that takes and returns what this one does."""
        values = _tensors(self.arguments.call(module, inputs)).values()
        return {out.name: out.rows(x) for out, x in zip(self.outputs, values, strict=True)}


class UserModel(StreamModel):
    """What `adapt` makes. At each event, a pooled output is that of the sequence so far."""

    def __init__(
        self, signature: Signature, module: nn.Module, original: Named, means: nn.ModuleDict
    ) -> None:
        super().__init__(signature)
        self.module, self.mean_over_time = module, means
        self.pools = bool(means) or any(out.time_axis is None for out in original.outputs)
        self.original: Named
        vars(self)["original"] = original  # not as a submodule: its layers never run in a step

    @property
    def max_pass_events(self) -> int:
        """The longest sequence that one pass can hold in memory."""
        values = sum(torch.Size(output.shape).numel() for output in self.original.outputs)
        return max(MAX_PASS_VALUES // values, TRIAL_EVENTS[-1])

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        if not self.pools:
            return self.original.run(self.module, inputs)
        state, rows = carried() or State(), []
        for event in zip(*(x.split(1, dim=1) for x in inputs.values()), strict=True):
            with carry(state), Means(self.mean_over_time):
                rows.append(self.original.run(self.module, dict(zip(inputs, event, strict=True))))
        return {name: torch.cat([row[name] for row in rows], dim=1) for name in rows[0]}


def as_written(model: StreamModel) -> nn.Module:
    """What computes `model`'s outputs for a whole sequence with none of our changes."""
    return model.original if isinstance(model, UserModel) else model


def as_batch(columns: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    """One sequence's inputs, as a stream model takes them."""
    return {
        name: torch.tensor(x[None], dtype=torch.long if name in ("type", "token") else torch.float)
        for name, x in columns.items()
    }


@torch.no_grad()
def adapt(
    module: nn.Module, original: nn.Module, options: Options, example: Example | None = None
) -> UserModel:
    """Change `module` to carry its state. `original` is a copy that stays as it was written."""
    arguments = find_arguments(module, options, example)
    signature = signature_of(module, arguments, options)
    means, results = [Means({}) for _ in TRIAL_EVENTS], []
    for length, mode in zip(TRIAL_EVENTS, means, strict=True):
        remedy = "It must take sequences of any length."
        with Whereabouts(module).explaining(f"On {length} events", remedy), mode:
            results.append(_tensors(arguments.call(module, arguments.trial(length))))
    outputs = _describe_outputs(results[0], results[1], signature, options.outputs)
    carry_recurrent_layers(module)
    named = Named(original, arguments, outputs)
    return UserModel(signature, module, named, means_over_time(*means)).eval()


def _tensors(result: Any) -> dict[str, Tensor]:
    """The tensors in a result: by their keys or, if they have none, by their positions."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        return {str(name): x for name, x in result.items() if torch.is_tensor(x)}
    return {str(at): x for at, x in enumerate(filter(torch.is_tensor, tree_leaves(result)))}


def _describe_outputs(
    short: dict[str, Tensor], long: dict[str, Tensor], signature: Signature, stated: str | None
) -> list[Output]:
    if not short or short.keys() != long.keys():
        raise ExportError("forward must return a tensor, or a fixed tuple or dict of tensors.")
    layouts = [_layout(key, short[key].shape, long[key].shape) for key in short]
    names = [f"y{key}" if key.isdigit() else key for key in short]
    if list(short) == ["0"]:
        tokens = signature.ids and signature.ids.name == "token"
        names = ["logits" if tokens or layouts[0][1] is None else "y"]
    if stated is not None:
        names = [name.strip() for name in stated.split(",")]
        if not len(names) == len(set(names)) == len(short):
            raise ExportError(f"--set outputs={stated}: give {len(short)} different names.")
    return [Output(name, *layout) for name, layout in zip(names, layouts, strict=True)]


def _layout(key: str, short: torch.Size, long: torch.Size) -> tuple[tuple[int, ...], int | None]:
    """An output's shape for one event, and the axis that grows with the sequence."""
    grown = [axis for axis, (a, b) in enumerate(zip(short, long, strict=False)) if a != b]
    if len(grown) > 1 or not short.numel():
        raise ExportError(
            f"Output {key} has the shape {list(short)} for {TRIAL_EVENTS[0]} events. "
            "Return a fixed number of values for each event, or for the sequence."
        )
    shape = [extent for axis, extent in enumerate(short) if axis not in grown]
    return tuple(shape[1:] if shape[:1] == [1] else shape), next(iter(grown), None)
