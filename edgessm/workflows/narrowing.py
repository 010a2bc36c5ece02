"""Chooses the formats of an export, and writes its engine."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from edgessm.bundle import Manifest
from edgessm.data import Events
from edgessm.export.engine_files import write_native, write_onnx_graphs
from edgessm.graph import Graph
from edgessm.models.base import StreamModel
from edgessm.quant import Plan, Precision, Quantizer
from edgessm.quant.allocation import allocate, without_dear_angles
from edgessm.runtime import start
from edgessm.workflows.calibration import Division, calibrate
from edgessm.workflows.widening import Demand, widen


def first_plan(
    graph: Graph,
    module: StreamModel | None,
    asked: Precision,
    budget: float | None,
    division: Division | None,
    events: Events | None,
    scratch: Path,
) -> tuple[Quantizer, Plan]:
    """The formats that calibration suggests. `graph` is the trace of `module`, if there is one."""
    if division is None:
        quantizer = Quantizer(graph)
        return quantizer, quantizer.plan(asked)
    narrow, stream = not asked.is_exact, division.calibration
    statistics = calibrate(
        graph, module if narrow else None, stream, narrow and events is not None, scratch / "probe"
    )
    statistics.allows_gptq = division.held_out
    quantizer = Quantizer(graph, statistics)
    plan = quantizer.plan(asked, by_memory=budget is not None)
    return quantizer, allocate(quantizer, plan, asked.preset, budget) if budget else plan


def write_within_budget(
    quantizer: Quantizer,
    plan: Plan,
    name: str,
    demands: Sequence[Demand],
    folder: Path,
    scratch: Path,
    on_progress: Callable[[str], None],
) -> tuple[Plan, Manifest]:
    """Write the engine of `plan`, or of a wider one if that would not meet the `demands`."""
    built = scratch / "asked"
    manifest = write_native(graph := quantizer.apply(plan), name, built)
    for at, demand in enumerate(demands):
        if demand.shares(start(built, manifest, "native").session()).max() <= 1:
            continue
        on_progress("finding the parts that need more bits")
        wider = widen(quantizer, plan, demand, scratch / f"search{at}")
        if (wider := without_dear_angles(quantizer, wider)) != plan:
            plan, built = wider, scratch / f"widened{at}"
            manifest = write_native(graph := quantizer.apply(plan), name, built)
    for part in list(built.iterdir()):
        shutil.move(part, folder)
    write_onnx_graphs(graph, folder)
    return plan, manifest
