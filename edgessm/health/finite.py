"""Where an engine must look for values that are not finite.

Clamps, maxima and byte codes can turn a NaN into a plausible number, so the outputs alone prove
little. But a large float32 state is slow to read twice, and need not be if its NaNs always show
in the outputs and are still in the state afterwards.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from edgessm.bundle.manifest import FiniteCheck, StateField
from edgessm.graph import Entry, Graph, Node

# If any element of an input is not finite, neither is some element of the result.
_PASSING = frozenset(
    {"add", "sub", "mul", "sum", "linear", "rms_norm", "reshape", "expand", "transpose", "concat"}
)


class FloatRun(NamedTuple):
    """Neighbouring fields of one storage."""

    storage: str
    offset_bytes: int
    size_bytes: int


def finite_checks(graph: Graph) -> dict[str, FiniteCheck]:
    """When to check each float slot. One that starts at −∞, as a maximum may, is never checked."""
    step = graph.entries["step"].unmarked()
    checked = {
        name: slot.storage
        for name, slot in graph.slots.items()
        if slot.storage in ("float32", "bfloat16") and np.isfinite(slot.initial).all()
    }
    kept = [node for name, node in step.writes.items() if checked.get(name) == "float32"]
    showing = _passing_into(step, step.outputs.values()) & _passing_into(step, kept)
    return {name: "after" if name in showing else "before" for name in checked}


def _passing_into(step: Entry, results: Iterable[Node]) -> set[str]:
    """The slots that cannot hold a NaN without one of `results` holding one."""
    reaching = set(results)
    sliced: dict[tuple[Node, int], set[int]] = defaultdict(set)  # the positions along an axis
    for node in reversed(step.nodes()):
        if node not in reaching:
            continue
        if node.op in _PASSING or node.op == "div":
            reaching.update(node.inputs[:1] if node.op == "div" else node.inputs)
        elif node.op == "slice":
            (whole,), (axis, *bounds) = node.inputs, node.arg
            sliced[whole, axis].update(range(*bounds))
            if len(sliced[whole, axis]) == whole.extent(axis):
                reaching.add(whole)
    return {node.arg for node in reaching if node.op == "slot"}


def float_runs(fields: Iterable[StateField], *checks: FiniteCheck) -> list[FloatRun]:
    runs: list[FloatRun] = []
    for field in (field for field in fields if field.finite_check in checks):
        start, size = field.offset_bytes, field.size_bytes
        if runs and runs[-1].storage == field.storage and sum(runs[-1][1:]) == start:
            _, start, earlier_size = runs.pop()
            size += earlier_size
        runs.append(FloatRun(field.storage, start, size))
    return runs
