"""`edgessm export`: from a model to a checked bundle."""

import math
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal

from edgessm.bundle import Manifest, drafting, write_manifest
from edgessm.bundle.manifest import TWIN, Check
from edgessm.data import Columns, Events
from edgessm.errors import CheckError, ExportError
from edgessm.export.cross import cross_compile
from edgessm.export.engine_files import write_native, write_onnx_graphs
from edgessm.graph.windows import Windows, windowed
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import track
from edgessm.quant import Plan, Quantizer
from edgessm.runtime import Engine, start
from edgessm.runtime.engine import width
from edgessm.targets.profiles import find_target
from edgessm.tracing.arguments import Example
from edgessm.workflows.checking import check_backends, plan_check
from edgessm.workflows.sources import Model, load_source, step_graph
from edgessm.workflows.widening import widen

BUDGETS = {"float32": 0.001, "int8": 0.03}
# Back ends round ties differently, so the native engine must leave this much of the budget.
MARGIN = 0.05


@dataclass(frozen=True)
class Exported:
    """The result of `convert`. It can be passed wherever a bundle's path can."""

    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)


def convert(
    model: Model,
    bundle: str | PathLike[str] | None = None,
    *,
    precision: str = "float32",
    target: str | None = None,
    data: str | PathLike[str] | Events | None = None,
    columns: Columns | None = None,
    settings: Mapping[str, object] | None = None,
    prefix: str | None = None,
    weights: str | PathLike[str] | None = None,
    example: Example | None = None,
    window: int | None = None,
    hop: int | None = None,
    budget: float | Literal["default"] | None = "default",
    check_events: int | None = None,
    on_progress: Callable[[str], None] = lambda stage: None,
) -> Exported:
    """Export a checkpoint or a module, and check every back end against the float model.

    Parts that break the error `budget` get more bits; with None, the formats stay as asked. If
    the check fails, `CheckError` is raised and nothing is written. `check_events=0` skips it.

    A module, or `my_file.py:build`, takes its `weights` from a file if one is named; `example`
    inputs settle what its code leaves open. With `window`, the engine runs the model afresh on
    that many events, every `hop` events.
    """
    limit = _limit(precision, budget)
    if check_events is not None and check_events < 0:
        raise ExportError("--check-events must not be negative.")
    device = find_target(target)
    windows = Windows.from_options(window, hop)
    on_progress("reading the model")
    loaded, events = load_source(model, settings, prefix, data, columns, weights, example)
    path = Path(bundle or f"{loaded.name}.edgessm")
    name = path.resolve().name.removesuffix(".edgessm")
    with drafting(path) as draft:
        on_progress("tracing")
        graph = step_graph(loaded, events)
        quantizer = Quantizer(graph := windowed(graph, windows) if windows else graph)
        reference, stream = plan_check(loaded.model, graph, events, check_events, windows)

        on_progress("compiling")
        asked = plan = quantizer.plan(precision)
        exact = manifest = _write_float32(
            quantizer, name, draft if precision == "float32" else draft / TWIN
        )
        if precision != "float32":
            twin = start(draft / TWIN, write_manifest(draft / TWIN, exact), "native")
            plan, manifest = _write_narrow(
                quantizer, asked, twin, stream, limit, draft, on_progress
            )
        if device:
            on_progress(f"compiling for {device.name}")
            cross_compile(draft, manifest, device)

        check = None
        if stream:
            on_progress(f"checking {stream.length:,} events")
            check = check_backends(draft, manifest, reference, stream, events, limit)
            _enforce(check)
        facts = {
            "family": loaded.family,
            "precision": precision,
            "target": device and device.name,
            "formats": {part: str(format) for part, format in plan.items()},
            "widened": tuple(part for part in plan if plan[part] != asked[part]),
            "assumed": {key: str(value) for key, value in loaded.assumed.items()},
            **({"window": windows.length, "hop": windows.hop} if windows else {}),
            "float32_state_bytes": exact.state_bytes,
            "check": check,
        }
        manifest = write_manifest(draft, manifest.model_copy(update=facts))
    return Exported(path, manifest)


def _limit(precision: str, budget: float | Literal["default"] | None) -> float | None:
    if precision not in BUDGETS:
        raise ExportError(f"There is no precision {precision!r}. Use {', '.join(BUDGETS)}.")
    if budget == "default":
        return BUDGETS[precision]
    if budget is not None and not (isinstance(budget, int | float) and 0 < budget < 1):
        raise ExportError(f"--budget {budget}: pass a fraction such as 0.03, or none.")
    return budget


def _write_float32(quantizer: Quantizer, name: str, folder: Path) -> Manifest:
    graph = quantizer.apply(quantizer.plan("float32"))
    manifest = write_native(graph, name, folder)
    write_onnx_graphs(graph, folder)
    return manifest


def _write_narrow(
    quantizer: Quantizer,
    plan: Plan,
    twin: Engine,
    stream: Stream | None,
    limit: float | None,
    folder: Path,
    on_progress: Callable[[str], None],
) -> tuple[Plan, Manifest]:
    """Write the engine of `plan`, or of a wider one if it would break the budget."""
    name = twin.manifest.name
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, "asked")
        manifest = write_native(graph := quantizer.apply(plan), name, built)
        if stream and limit:
            session, target = start(built, manifest, "native").session(), limit * (1 - MARGIN)
            (errors,) = track(twin.session(), [session], stream, width(twin.outputs))
            if max(errors.worst().values()) > target:
                on_progress("finding the parts that need more bits")
                plan = widen(
                    quantizer, plan, twin, stream, target * (1 - MARGIN), Path(scratch, "search")
                )
                built = Path(scratch, "widened")
                manifest = write_native(graph := quantizer.apply(plan), name, built)
        for part in list(built.iterdir()):
            shutil.move(part, folder)
    write_onnx_graphs(graph, folder)
    return plan, manifest


def _enforce(check: Check) -> None:
    for result in check.results:
        if not math.isfinite(result.worst_error):
            raise CheckError(
                f"On {check.source}, the model or its {result.backend} engine gave values that are "
                "not finite, so nothing was written. Is the model stable over "
                f"{result.events:,} events? Try real ones with --data, or a lower --check-events."
            )
        if check.budget is not None and result.worst_error > check.budget:
            raise CheckError(
                f"Over {result.events:,} events of {check.source}, the {result.backend} engine is "
                f"{result.worst_error:.2%} off the float model, and the budget is "
                f"{check.budget:.2%}. Nothing was written. Raise --budget, or pass --budget none."
            )
