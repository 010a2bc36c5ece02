"""Chooses the formats of an export, and writes its engine."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from edgessm.bundle import Manifest
from edgessm.data import Events
from edgessm.export.engine_files import write_native, write_onnx_graphs
from edgessm.graph import Graph
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import track
from edgessm.models.base import StreamModel
from edgessm.quant import Plan, Precision, Quantizer
from edgessm.quant.allocation import allocate, without_dear_angles
from edgessm.runtime import Engine, start
from edgessm.workflows.calibration import calibrate
from edgessm.workflows.widening import widen

# Other back ends round ties differently, and other stretches of a stream are a little harder, so
# the native engine must leave this much of the budget.
MARGIN = 0.2


def first_plan(
    graph: Graph,
    module: StreamModel | None,
    asked: Precision,
    budget: float | None,
    stream: Stream | None,
    events: Events | None,
    scratch: Path,
) -> tuple[Quantizer, Plan]:
    """The formats that calibration suggests. `graph` is the trace of `module`, if there is one."""
    if stream is None:
        quantizer = Quantizer(graph)
        return quantizer, quantizer.plan(asked)
    narrow = not asked.is_exact
    statistics = calibrate(
        graph, module if narrow else None, stream, narrow and events is not None, scratch / "probe"
    )
    quantizer = Quantizer(graph, statistics)
    plan = quantizer.plan(asked, by_memory=budget is not None)
    return quantizer, allocate(quantizer, plan, asked.preset, budget) if budget else plan


def write_within_budget(
    quantizer: Quantizer,
    plan: Plan,
    twin: Engine,
    streams: Sequence[Stream],
    budget: float | None,
    folder: Path,
    scratch: Path,
    on_progress: Callable[[str], None],
) -> tuple[Plan, Manifest]:
    """Write the engine of `plan`, or of a wider one if that would break the budget on a stream."""
    name, built = twin.manifest.name, scratch / "asked"
    manifest = write_native(graph := quantizer.apply(plan), name, built)
    target = budget * (1 - MARGIN) if budget else 0
    for at, stream in enumerate(streams if budget else ()):
        if _error(start(built, manifest, "native"), twin, stream) > target:
            on_progress("finding the parts that need more bits")
            plan = widen(quantizer, plan, twin, stream, target, scratch / f"search{at}")
            plan, built = without_dear_angles(quantizer, plan), scratch / f"widened{at}"
            manifest = write_native(graph := quantizer.apply(plan), name, built)
    for part in list(built.iterdir()):
        shutil.move(part, folder)
    write_onnx_graphs(graph, folder)
    return plan, manifest


def _error(engine: Engine, twin: Engine, stream: Stream) -> float:
    (errors,) = track(twin.session(), [engine.session()], stream, twin.manifest)
    return max(errors.worst().values())
