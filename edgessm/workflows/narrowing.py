"""Writes the engine of a plan, or of a wider one if that would break the budget."""

import shutil
from collections.abc import Callable
from pathlib import Path

from edgessm.bundle import Manifest
from edgessm.export.engine_files import write_native, write_onnx_graphs
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import track
from edgessm.quant import Plan, Quantizer
from edgessm.runtime import Engine, start
from edgessm.runtime.engine import width
from edgessm.workflows.widening import widen

# Other back ends round ties differently, and other stretches of a stream are a little harder, so
# the native engine must leave this much of the budget.
MARGIN = 0.2


def write_within_budget(
    quantizer: Quantizer,
    plan: Plan,
    twin: Engine,
    stream: Stream | None,
    budget: float | None,
    folder: Path,
    scratch: Path,
    on_progress: Callable[[str], None],
) -> tuple[Plan, Manifest]:
    name, built = twin.manifest.name, scratch / "asked"
    manifest = write_native(graph := quantizer.apply(plan), name, built)
    if stream and budget:
        session, target = start(built, manifest, "native").session(), budget * (1 - MARGIN)
        (errors,) = track(twin.session(), [session], stream, width(twin.outputs))
        if max(errors.worst().values()) > target:
            on_progress("finding the parts that need more bits")
            plan = widen(quantizer, plan, twin, stream, target, scratch / "search")
            built = scratch / "widened"
            manifest = write_native(graph := quantizer.apply(plan), name, built)
    for part in list(built.iterdir()):
        shutil.move(part, folder)
    write_onnx_graphs(graph, folder)
    return plan, manifest
