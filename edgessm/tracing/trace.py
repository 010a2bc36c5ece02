"""A model's step graph is its forward pass at batch 1 and length 1, with slots as state."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from edgessm import nn
from edgessm.errors import ExportError
from edgessm.graph import Entry, Graph, Node, Slot
from edgessm.graph.node import as_float, expand, leaf
from edgessm.models.base import StreamModel
from edgessm.signature import Signature
from edgessm.tracing.operators import UnsupportedError
from edgessm.tracing.recorder import Recorder


def trace(model: StreamModel) -> Graph:
    """The graph of `forward` as the entry `step`, and of `peek` if the model has one."""
    slots: dict[str, Slot] = {}
    entries = {"step": _trace_entry(model, model, _example_event(model.signature), slots)}
    if peek := getattr(model, "peek", None):
        entry = _trace_entry(model, peek, {"gap": torch.ones(1, 1)}, slots)
        entries["peek"] = replace(entry, writes={})
    return Graph(model.signature, slots, entries)


def _example_event(signature: Signature) -> dict[str, Tensor]:
    event = {}
    if signature.ids:
        event[signature.ids.name] = torch.zeros(1, 1, dtype=torch.int64)
    if signature.features:
        event["x"] = torch.zeros(1, 1, signature.features.count)
    if signature.timing:
        event["gap"] = torch.ones(1, 1)
    if signature.timing and signature.timing.max_time is not None:
        event["elapsed"] = torch.ones(1, 1)
    return {str(name): tensor for name, tensor in event.items()}


class _TracedState(nn.State):
    """Turns each slot that the model touches into a slot of the graph."""

    def __init__(self, model: StreamModel, recorder: Recorder, slots: dict[str, Slot]) -> None:
        super().__init__()
        self.names = {module: name for name, module in model.named_modules()}
        self.recorder = recorder
        self.slots = slots
        self.writes: dict[str, Node] = {}

    def _name(self, slot: nn.Slot) -> str:
        if slot not in self.names:
            raise ExportError("A Slot is not an attribute of any module; create it in __init__.")
        return self.names[slot] + (f".{self.uses[slot]}" if self.uses[slot] else "")

    def read(self, slot: nn.Slot, initial: Tensor) -> Tensor:
        name, start = self._name(slot), self.recorder.node(initial)
        if start.op != "const":
            raise ExportError(f"The initial value of {name} must not depend on the event.")
        self.slots.setdefault(name, Slot(name, slot.role, start.arg.copy()))
        return self.recorder.bind(initial.clone(), self.slots[name].read())

    def write(self, slot: nn.Slot, value: Tensor) -> None:
        name = self._name(slot)
        self.writes[name] = expand(as_float(self.recorder.node(value)), value.shape)
        self.uses[slot] += 1


def _trace_entry(
    model: StreamModel,
    function: Callable[..., dict[str, Tensor]],
    event: dict[str, Tensor],
    slots: dict[str, Slot],
) -> Entry:
    recorder = Recorder()
    state = _TracedState(model, recorder, slots)
    inputs = {}
    for name, tensor in event.items():
        floating = tensor.is_floating_point()
        inputs[name] = leaf("input", name, tensor.shape, "float32" if floating else "int32")
        recorder.bind(tensor, inputs[name])
    with torch.no_grad(), _naming_layers(model, recorder.layers), nn.carry(state), recorder:
        results = function(**event)
    try:
        outputs = {name: as_float(recorder.node(tensor)) for name, tensor in results.items()}
    except UnsupportedError as reason:
        raise ExportError(f"An output cannot be exported: {reason}.") from None
    shapes = {name: tuple(tensor.shape[2:]) for name, tensor in results.items()}
    writes = {name: node for name, node in state.writes.items() if name in slots}
    return Entry(inputs, outputs, shapes, writes).rewrite()


@contextmanager
def _naming_layers(model: StreamModel, running: list[str]) -> Iterator[None]:
    """Keep the names of the modules that are running in `running`."""
    names = {module: name for name, module in model.named_modules()}

    def enter(module: torch.nn.Module, *_: object) -> None:
        running.append(names[module])

    def leave(*_: object) -> None:
        running.pop()

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        yield
