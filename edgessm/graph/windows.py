"""Runs a step graph on windows of a stream, each from a fresh state."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from edgessm.errors import ExportError
from edgessm.graph.graph import Entry, Graph, GraphSlot
from edgessm.graph.node import Node, apply, mark

READY = "ready"
MAX_WINDOW_EVENTS = 100_000
MAX_LANES = 32
FORGETTING_LOG_DECAY = -80.0


@dataclass(frozen=True)
class Windows:
    """Runs of `length` events. The first starts with the stream, and the next `hop` events on."""

    length: int
    hop: int

    def __post_init__(self) -> None:
        for option, count in (("--window", self.length), ("--hop", self.hop)):
            if not isinstance(count, int) or not 1 <= count <= MAX_WINDOW_EVENTS:
                raise ExportError(f"{option} {count}: pass from 1 to {MAX_WINDOW_EVENTS:,} events.")
        if self.lanes > MAX_LANES:
            raise ExportError(
                f"--window {self.length} --hop {self.hop} keeps {self.lanes} windows open at once, "
                f"each with its own state and work. The limit is {MAX_LANES}: pass --hop "
                f"{-(-self.length // MAX_LANES)} or more."
            )

    @staticmethod
    def from_options(window: int | None, hop: int | None) -> "Windows | None":
        if window is None and hop is not None:
            raise ExportError("--hop needs --window, the number of events in a window.")
        return None if window is None else Windows(window, window if hop is None else hop)

    @property
    def lanes(self) -> int:
        """How many windows are open at once. Lane k takes windows k, k + lanes, and so on."""
        return -(-self.length // self.hop)


def windowed(graph: Graph, windows: Windows) -> Graph:
    """A graph whose outputs are those of `graph` at the end of the latest whole window.

    They are zero until one is whole. The output `ready` is 1 at each event that completes one.
    """
    step = graph.entries["step"]
    _check(graph)
    position = GraphSlot("(window position)", "exact", np.zeros((), np.float32))
    held = {
        name: GraphSlot(f"(latest {name})", "exact", np.zeros(node.shape, np.float32))
        for name, node in step.outputs.items()
    }
    slots, writes = [position, *held.values()], {}
    outputs = {name: slot.read() for name, slot in held.items()}

    # The position counts up to the first window's end, and from there on goes round in a cycle.
    now, first_end, period = position.read(), windows.length - 1, windows.lanes * windows.hop
    writes[position.name] = apply("if_less", now + 1, first_end + period, now + 1, first_end)
    in_period = apply("if_less", now, period, now, now - period)
    ready: Node | float = 0.0
    for lane in range(windows.lanes):
        start = lane * windows.hop
        own = {
            name: GraphSlot(f"{name}[{lane}]", slot.role, slot.initial, path=slot.path)
            for name, slot in graph.slots.items()
        }
        entry = _restarting(graph, own, in_period, start)
        slots += own.values()
        writes |= {own[name].name: value for name, value in entry.writes.items()}
        ready = apply("if_equal", now, first_end + start, 1, ready)
        for name, value in entry.outputs.items():
            outputs[name] = apply("if_equal", now, first_end + start, value, outputs[name])

    assert isinstance(ready, Node)
    writes |= {held[name].name: value for name, value in outputs.items()}
    entry = Entry(step.inputs, outputs | {READY: ready}, step.output_shapes | {READY: ()}, writes)
    # Rewriting merges the lanes' equal nodes, so what reads no state is computed once.
    entries, meaning = {"step": entry.rewrite()}, graph.meaning.with_roles({READY: "ready"})
    return Graph(graph.signature, {slot.name: slot for slot in slots}, entries, meaning=meaning)


def _restarting(graph: Graph, own: dict[str, GraphSlot], position: Node, start: int) -> Entry:
    """The step on a lane's `own` slots. At `start`, it sees what a new session would."""

    def fresh_at_start(node: Node) -> Node:
        if node.op == "slot":
            slot = own[node.arg]
            return apply("if_equal", position, start, slot.initial, slot.read())
        if node.op == "mark":  # angles stay in float32, since a window is short
            kind, name = node.arg
            return mark(kind, own[name].name, *node.inputs) if kind == "decay" else node.inputs[0]
        if node.op == "input" and node.arg == "gap" and graph.signature.timing:
            return apply("if_equal", position, start, graph.signature.timing.first_gap, node)
        return node

    return graph.entries["step"].rewrite(fresh_at_start)


def clip_by_clip(graph: Graph, length: int) -> Graph:
    """A graph that is `graph` for `length` events, and then starts afresh once in that many.

    From there on, its predictions are those at the end of the latest whole clip.
    """
    position = GraphSlot("(clip position)", "exact", np.zeros((), np.float32))
    now, last = position.read(), 2 * length - 1  # after the first clip, it cycles from `length`
    step = graph.entries["step"].rewrite(partial(_cleared, graph, now, length))
    slots, outputs = graph.slots | {position.name: position}, dict(step.outputs)
    writes = step.writes | {position.name: apply("if_less", now, last, now + 1, length)}
    for name in graph.meaning.predictions(step.outputs):
        value = outputs[name]
        held = GraphSlot(f"(latest {name})", "exact", np.zeros(value.shape, np.float32))
        latest = apply("if_less", now, last, held.read(), value)
        outputs[name] = writes[held.name] = apply("if_less", now, length, value, latest)
        slots[held.name] = held
    step = replace(step, outputs=outputs, writes=writes).rewrite()
    return replace(graph, slots=slots, entries=graph.entries | {"step": step})


def _cleared(graph: Graph, position: Node, start: int, node: Node) -> Node:
    """What `node` would be in a new session, if the position is `start`."""
    if node.op == "slot":
        initial = graph.slots[node.arg].initial
        if initial.any() or initial.dtype.kind != "f":
            return apply("if_equal", position, start, initial, node)
        # A select would become a branch, which splits the scan's fused loop.
        return node * apply("if_equal", position, start, 0, 1)
    if node.op == "mark" and node.arg[0] == "phase":  # an accumulator would not be cleared
        return node.inputs[0]
    if node.op == "mark" and node.arg[0] == "decay":  # writes that wait to be rounded must go too
        value, log_decay, *factors = node.inputs
        log_decay = apply("if_equal", position, start, FORGETTING_LOG_DECAY, log_decay)
        return mark("decay", node.arg[1], value, log_decay, *factors)
    if node.op == "input" and node.arg == "gap" and graph.signature.timing:
        return apply("if_equal", position, start, graph.signature.timing.first_gap, node)
    return node


def has_fixed_origin(graph: Graph) -> bool:
    timing = graph.signature.timing
    return bool(timing and (timing.max_time is not None or timing.origin is not None))


def _check(graph: Graph) -> None:
    if has_fixed_origin(graph):
        raise ExportError(
            "This model counts time from a fixed origin, so its windows cannot start afresh. "
            "Export it without --window, or let it read only the gaps between events."
        )
    if READY in graph.entries["step"].outputs:
        raise ExportError(f"Rename the output {READY!r}: --window adds one of that name.")
