"""Where an engine must look for values that are not finite.

Clamps, maxima and byte codes can turn a NaN into a plausible number, so the outputs alone prove
little. But a large float32 state is slow to read twice, and need not be if its NaNs always show.
"""

from typing import NamedTuple

import numpy as np

from edgessm.bundle.manifest import FiniteCheck, Manifest
from edgessm.graph import Entry, Graph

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
    showing = _showing(graph.entries["step"].unmarked())
    return {
        name: "after" if slot.role == "recurrent" and name in showing else "before"
        for name, slot in graph.slots.items()
        if slot.storage in ("float32", "bfloat16") and np.isfinite(slot.initial).all()
    }


def _showing(step: Entry) -> set[str]:
    """The slots that cannot hold a NaN without an output holding one."""
    reaching = set(step.outputs.values())
    for node in reversed(step.nodes()):
        if node in reaching and (node.op in _PASSING or node.op == "div"):
            reaching.update(node.inputs[:1] if node.op == "div" else node.inputs)
    return {node.arg for node in reaching if node.op == "slot"}


def float_runs(manifest: Manifest, *checks: FiniteCheck) -> list[FloatRun]:
    runs: list[FloatRun] = []
    for field in (field for field in manifest.state if field.finite_check in checks):
        start, size = field.offset_bytes, field.size_bytes
        if runs and runs[-1].storage == field.storage and sum(runs[-1][1:]) == start:
            _, start, earlier_size = runs.pop()
            size += earlier_size
        runs.append(FloatRun(field.storage, start, size))
    return runs
