"""A model's step graph is its forward pass at batch 1 and length 1, with slots as state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from edgessm import nn
from edgessm.errors import ExportError
from edgessm.graph import Entry, Graph, Node, Slot
from edgessm.graph.node import as_float, const, expand, leaf, mark
from edgessm.models.base import StreamModel
from edgessm.nn.state import Mark
from edgessm.signature import Signature
from edgessm.tracing.integers import check_integers
from edgessm.tracing.layers import Whereabouts
from edgessm.tracing.recorder import Escapes, Recorder

REMEDY = (
    "An engine sees one event at a time: build whatever spans several from edgessm.nn blocks, "
    "such as CausalConv1d, Delay, RunningSum or Slot."
)


def trace(model: StreamModel) -> Graph:
    """The graph of `forward` as the entry `step`, and of `peek` if the model has one."""
    slots: dict[str, Slot] = {}
    entries = {"step": _trace_entry(model, model, _example_event(model.signature), slots)}
    if peek := getattr(model, "peek", None):
        entry = _trace_entry(model, peek, {"gap": torch.ones(1, 1)}, slots)
        entries["peek"] = replace(entry, writes={})
    if ids := model.signature.ids:
        check_integers(entries["step"], ids.count)
    graph = _without_idle_slots(Graph(model.signature, slots, entries))
    return replace(graph, meaning=model.meaning)


def _without_idle_slots(graph: Graph) -> Graph:
    """A slot is state only if some entry reads it and `step` writes it."""
    step = graph.entries["step"]
    writes = {name: node for name, node in step.writes.items() if name in graph.slots}

    def fixed(node: Node) -> Node:
        idle = node.op == "slot" and node.arg not in writes
        return const(graph.slots[node.arg].initial) if idle else node

    entries = graph.entries | {"step": replace(step, writes=writes)}
    slots = {name: slot for name, slot in graph.slots.items() if name in writes}
    return Graph(graph.signature, slots, {name: e.rewrite(fixed) for name, e in entries.items()})


def _example_event(signature: Signature) -> dict[str, Tensor]:
    event: dict[str, Tensor] = {}
    if signature.ids:
        event[signature.ids.name] = torch.zeros(1, 1, dtype=torch.int64)
    if signature.features:
        event["x"] = torch.zeros(1, 1, signature.features.count)
    if signature.timing:
        event["gap"] = torch.ones(1, 1)
    if signature.timing and signature.timing.max_time is not None:
        event["elapsed"] = torch.ones(1, 1)
    return event


class _TracedState(nn.State):
    """Turns each slot that the model touches into a slot of the graph."""

    def __init__(self, recorder: Recorder, slots: dict[str, Slot]) -> None:
        super().__init__()
        self.names = recorder.where.names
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
        frame = self.names.get(slot.frame) if slot.frame else None
        self.slots.setdefault(name, Slot(name, slot.role, start.arg.copy(), frame=frame))
        return self.recorder.bind(initial.clone(), self.slots[name].read())

    def mark(self, slot: nn.Slot, kind: Mark, value: Tensor, *facts: Tensor) -> Tensor:
        nodes = map(self.recorder.node, (value, *facts))
        return self.recorder.bind(value.clone(), mark(kind, self._name(slot), *nodes))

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
    where = Whereabouts(model)
    recorder = Recorder(where)
    state = _TracedState(recorder, slots)
    inputs = {}
    for name, tensor in event.items():
        floating = tensor.is_floating_point()
        inputs[name] = leaf("input", name, tensor.shape, "float32" if floating else "int32")
        recorder.bind(tensor, inputs[name])
    with (
        where.explaining("On a single event", REMEDY),
        torch.no_grad(),
        _without_fused_kernels(),
        nn.carry(state),
    ):
        with Escapes(recorder), recorder:
            results = function(**event)
        _check_outputs(results)
        outputs = {name: as_float(recorder.node(tensor)) for name, tensor in results.items()}
    shapes = {name: tuple(tensor.shape[2:]) for name, tensor in results.items()}
    return Entry(inputs, outputs, shapes, state.writes).rewrite()


def _check_outputs(results: object) -> None:
    if not isinstance(results, dict) or not all(map(torch.is_tensor, results.values())):
        raise ExportError("A StreamModel must return a dict of tensors [batch, length, ...].")
    for name, tensor in results.items():
        if tensor.shape[:2] != (1, 1):
            raise ExportError(
                f"One event gives {name} the shape {list(tensor.shape)}, not [1, 1, ...]. {REMEDY}"
            )


@contextmanager
def _without_fused_kernels() -> Iterator[None]:
    """oneDNN would run a whole LSTM as one operator."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)
