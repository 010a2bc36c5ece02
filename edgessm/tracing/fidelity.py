"""A trace at length 1 drops whatever works across time. This is the check that nothing did."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from edgessm.clock import Clock, advance
from edgessm.data import Events, simulate
from edgessm.errors import ExportError
from edgessm.graph import Graph
from edgessm.graph.interpreter import Interpreter
from edgessm.models.base import StreamModel
from edgessm.nn import CausalConv1d, State, carry
from edgessm.signature import Signature
from edgessm.tracing.adapter import UserModel, as_batch, as_written
from edgessm.tracing.arguments import TRIAL_EVENTS
from edgessm.tracing.blame import blame
from edgessm.tracing.layers import Whereabouts
from edgessm.tracing.trace import REMEDY

FEWEST_EVENTS, MOST_EVENTS = 16, 128
MOST_WORK = 2e9  # weights times events
PREFIX_EVENTS = 3  # a mean over the whole sequence would dilute an error at its edges
SHARE_OF_SPREAD, SHARE_OF_SIZE = 1e-3, 1e-5  # what float32's rounding may account for


@torch.no_grad()
def check_fidelity(graph: Graph, model: StreamModel, events: Events | None = None) -> None:
    """Refuse a graph whose steps do not give what the module gives for the whole sequence."""
    inputs = _finite_sample(model, _telling_length(model), events)
    if isinstance(model, UserModel):
        _check_rows_are_independent(model, inputs)
    stepped = _step_through(graph, inputs)
    length = len(next(iter(stepped.values())))
    for count in sorted({min(PREFIX_EVENTS, length), length}):
        prefix = {name: x[:, :count].clone() for name, x in inputs.items()}
        for name, expected in _whole_outputs(model, prefix).items():
            if not _agrees(stepped[name], count, expected):
                raise ExportError(
                    f"Event by event, the model does not give the {name} that it gives for a "
                    f"whole sequence. {blame(as_written(model), model, prefix)}"
                )
    if isinstance(model, UserModel):
        _question_unused_arguments(graph, model, inputs)


def _check_rows_are_independent(model: UserModel, inputs: Mapping[str, Tensor]) -> None:
    """A module that reads time along its first axis takes one sequence for a batch of events."""
    call = partial(model.original.arguments.call, model.original.module)
    try:
        pair = call({name: torch.cat([x.flip(1), x]) for name, x in inputs.items()})
    except Exception:  # it takes no batch
        return
    for alone, again, both in zip(
        *map(tree_leaves, (call(inputs), call(inputs), pair)), strict=False
    ):
        if not torch.is_tensor(alone) or alone.ndim != both.ndim or not torch.equal(alone, again):
            continue
        for axis in np.flatnonzero(np.not_equal(alone.shape, both.shape))[:1]:
            second = both.chunk(2, int(axis))[1].double().numpy()
            if second.shape == alone.shape and not _agrees(second, len(second), alone.numpy()):
                raise ExportError(
                    "The rows of a batch affect each other, so the module seems to take "
                    "[length, batch, features]. It must take the batch first: build recurrent "
                    "layers with batch_first=True, or transpose the input and the outputs."
                )


def _question_unused_arguments(
    graph: Graph, model: UserModel, inputs: Mapping[str, Tensor]
) -> None:
    """One step of a recurrence runs without its state too, and then forgets every event."""
    arguments = model.original.arguments
    if graph.slots:
        unused = [name for name in arguments.unused if _is_fed_back(model, name, inputs)]
        doubt = "The model returns a state that its engine would not keep"
    else:
        unused, doubt = list(arguments.unused), "The model keeps no state"
    if unused:
        passed = ",".join(f"{name}:{role}" for name, role in arguments.roles.items())
        raise ExportError(
            f"{doubt}, and forward also takes {', '.join(unused)}. If the caller "
            "feeds that back, keep it in an edgessm.nn.Slot. If it is not needed, pass "
            f"--set inputs={passed}."
        )


def _is_fed_back(model: UserModel, argument: str, inputs: Mapping[str, Tensor]) -> bool:
    """Whether it takes a part of the result, and two such steps then differ from a sequence."""
    call, state = partial(model.original.arguments.call, model.original.module), State()
    first, second, both = (
        {name: x[:, rows] for name, x in inputs.items()}
        for rows in (slice(0, 1), slice(1, 2), slice(0, 2))
    )
    with carry(state):
        result = call(first)
    parts = list(result.values()) if isinstance(result, Mapping) else result
    if not isinstance(parts, list | tuple):
        return False
    output, agreed = model.original.outputs[0], []
    expected = output.rows(tree_leaves(call(both))[0])[0, -1].double().numpy()
    for part in (*parts[1:], tuple(parts[1:])):
        with suppress(Exception), carry(state.copy()):  # most parts do not fit the argument
            actual = output.rows(tree_leaves(call(second, **{argument: part}))[0])[0, -1]
            agreed.append(_rms(actual.numpy() - expected) <= SHARE_OF_SPREAD * _rms(expected))
    return bool(agreed) and not any(agreed) and output.time_axis is not None


class _Extensions(TorchFunctionMode):
    """The shapes that padding and concatenation give, in the user's own layers."""

    def __init__(self, where: Whereabouts) -> None:
        super().__init__()
        self.where = where
        self.shapes: list[torch.Size] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_block = type(self.where.running[-1]).__module__.startswith("edgessm.")
        if func in (F.pad, torch.cat, torch.concat, torch.concatenate) and not is_block:
            self.shapes.append(result.shape)
        return result


def _longest_padding(model: UserModel) -> int:
    """How many events the module puts before or after a sequence. A shift by as many may follow."""
    module, arguments = model.original.module, model.original.arguments
    where = Whereabouts(module)
    short, long = _Extensions(where), _Extensions(where)
    for length, mode in zip(TRIAL_EVENTS, (short, long), strict=True):
        with where.following(), mode:
            arguments.call(module, arguments.trial(length))
    paddings = (
        before - TRIAL_EVENTS[0]
        for shapes in zip(short.shapes, long.shapes, strict=False)
        for before, after in zip(*shapes, strict=False)
        if after - before == TRIAL_EVENTS[1] - TRIAL_EVENTS[0]
    )
    return max(paddings, default=0)


def _telling_length(model: StreamModel) -> int:
    """As many events as are cheap, and more than any padding or torch's convolutions span."""
    weights = sum(parameter.numel() for parameter in model.parameters())
    spans = [
        layer.dilation[0] * (layer.kernel_size[0] - 1) + FEWEST_EVENTS
        for layer in model.modules()
        if isinstance(layer, torch.nn.Conv1d) and not isinstance(layer, CausalConv1d)
    ]
    if isinstance(model, UserModel):
        spans.append(_longest_padding(model) + FEWEST_EVENTS)
    return max([int(np.clip(MOST_WORK / max(weights, 1), FEWEST_EVENTS, MOST_EVENTS)), *spans])


def _finite_sample(model: StreamModel, length: int, events: Events | None) -> dict[str, Tensor]:
    """Simulated events vary most. Real ones serve a model that is not defined on those."""
    for source in (simulate(model.signature, length), events):
        if source is not None:
            inputs = _first_inputs(source, model.signature, length)
            if all(np.isfinite(x).all() for x in _whole_outputs(model, inputs).values()):
                return inputs
    raise ExportError(
        "The model's outputs are not finite, so its engine cannot be compared with it. Check its "
        "weights; if it is defined only on real events, pass some with --data."
    )


def _first_inputs(events: Events, signature: Signature, length: int) -> dict[str, Tensor]:
    length = min(length, int(events.bounds[1]))
    columns = {name: x[:length] for name, x in events.inputs(signature).items()}
    if timing := signature.timing:
        times = {name: columns.pop(name) for name in ("time", "gap") if name in columns}
        ticks = advance(timing, Clock(), **times)
        columns["gap"] = ticks.gap
        if timing.max_time is not None:
            columns["elapsed"] = ticks.elapsed
    return as_batch(columns)


def _whole_outputs(model: StreamModel, inputs: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    whole = as_written(model)
    with Whereabouts(whole).explaining("On a whole sequence", REMEDY):
        outputs = whole(**{name: x.clone() for name, x in inputs.items()})
    return {name: x[0].float().numpy() for name, x in outputs.items()}


def _step_through(graph: Graph, inputs: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    interpreter = Interpreter(graph)
    events = zip(*(x[0].numpy() for x in inputs.values()), strict=True)
    rows = [interpreter.call("step", dict(zip(inputs, event, strict=True))) for event in events]
    return {name: np.stack([row[name] for row in rows]).astype(np.float64) for name in rows[0]}


def _agrees(stepped: np.ndarray, count: int, expected: np.ndarray) -> bool:
    """`expected` is for the first `count` events: a row for each, or one row if it pools them."""
    actual = stepped[count - 1 : count] if len(expected) == 1 else stepped[:count]
    if actual.shape != expected.shape:
        return False
    allowed = SHARE_OF_SPREAD * _rms(stepped - stepped.mean(axis=0)) + SHARE_OF_SIZE * _rms(stepped)
    return _rms(actual - expected) <= allowed


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.square(x).mean()))
