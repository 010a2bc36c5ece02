"""The stages of an export, from a traced model to the files of a checked engine."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgessm.bundle import Manifest, launches, write_manifest
from edgessm.bundle.manifest import C_PROJECT, CUDA_PROJECT, TWIN
from edgessm.bundle.policy import Policy
from edgessm.data import Events
from edgessm.errors import ExportError
from edgessm.export import write_native, write_onnx_graphs
from edgessm.graph import Graph
from edgessm.measure.error import Runner, root
from edgessm.measure.policies import calibrated
from edgessm.measure.records import ORIGIN, write_note
from edgessm.measure.silence import Silence
from edgessm.measure.stream import Stream
from edgessm.models.base import StreamModel
from edgessm.models.saved import origin_of
from edgessm.pipeline import check as checking
from edgessm.pipeline.calibration import Division, calibrate, divide
from edgessm.pipeline.long_run_checks import foresee
from edgessm.pipeline.precision_search import Demand, Quiet, WithinBudget, widen
from edgessm.quant import Plan, Precision, Quantizer
from edgessm.quant.quantizer import allocate, drop_costly_angle_formats
from edgessm.runtime import start
from edgessm.runtime.native import NativeEngine
from edgessm.targets.compiler import library_name

# Chooses the formats of an export, and writes its engine.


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
        if (wider := drop_costly_angle_formats(quantizer, wider)) != plan:
            plan, built = wider, scratch / f"widened{at}"
            manifest = write_native(graph := quantizer.apply(plan), name, built)
    for part in list(built.iterdir()):
        shutil.move(part, folder)
    write_onnx_graphs(graph, folder)
    return plan, manifest


class Built(NamedTuple):
    manifest: Manifest
    quantizer: Quantizer
    plan: Plan  # the final formats


@dataclass(frozen=True)
class Build:
    """Writes an engine into `folder`. Without a `stream`, nothing is calibrated or checked."""

    name: str
    graph: Graph
    module: StreamModel | None  # if `graph` is its trace and nothing more
    reference: Runner
    events: Events | None  # what the stream loops, unless it is simulated
    stream: Stream | None
    asked: Precision
    budget: float | None
    horizon: int
    folder: Path
    scratch: Path
    on_progress: Callable[[str], None]
    harder: Sequence[Stream] = ()  # the formats must hold the budget on these too

    @np.errstate(all="ignore")  # values that are not finite are for the check to report
    def run(self) -> Built:
        division = self._divided()
        stream = division and division.check
        with ThreadPoolExecutor(1) as background:  # the compiler works while this calibrates
            exact = background.submit(self._write_float32)
            quantizer, plan = first_plan(
                self.graph,
                self.module,
                self.asked,
                self.budget,
                division,
                self.events,
                self.scratch,
            )
        twin, twin_error = exact.result(), None
        if stream and self.module:  # while little else is in memory
            twin_error = checking.float64_error(self.module, twin, stream)
        silence = Silence.of(twin, stream) if stream and not self.asked.is_exact else None
        demands = self._demands(twin, stream, silence)
        plan, manifest = self._write_narrow(quantizer, plan, twin, demands)

        if division and stream:
            self.on_progress(f"checking {stream.length:,} events")
            engine = twin if self.asked.is_exact else NativeEngine(self.folder, manifest)
            outlook = foresee(quantizer, plan, engine, twin, stream, self.events, self.horizon)
            hum = root(silence.hums(engine.session())) if silence else None
            del engine, twin, exact, demands  # their weights make room for those of every back end
            check = checking.check_backends(
                self.folder, manifest, self.reference, stream, self.events, twin_error
            )
            check = check.model_copy(update={"hum": hum, **self._calibration_facts(division)})
            checking.enforce(check, self.budget, outlook, self.asked.is_exact)
            manifest = manifest.model_copy(update={"check": check, "outlook": outlook})
        if origin := origin_of(self.module):
            write_note(self.folder / ORIGIN, origin)
        return Built(manifest, quantizer, plan)

    def _demands(
        self, twin: NativeEngine, stream: Stream | None, silence: Silence | None
    ) -> list[Demand]:
        """Silence comes first, as its remedy lowers the error too. It is tried again last."""
        if stream is None or self.budget is None:
            return []
        quiet = [Quiet(silence)] if silence else []
        within = [WithinBudget(twin, x, self.budget) for x in (stream, *self.harder)]
        return [*quiet, *within, *quiet]

    @property
    def _fits_real_events(self) -> bool:
        return self.events is not None and not self.asked.is_exact

    def _divided(self) -> Division | None:
        if self.stream is None:
            return None
        if self._fits_real_events:
            return divide(self.stream)
        return Division(self.stream, self.stream, held_out=False)

    def _calibration_facts(self, division: Division) -> dict[str, object]:
        facts = {
            "calibration_events": division.calibration.lap_events,
            "held_out": division.held_out,
        }
        return {**facts} if self._fits_real_events else {}

    def _write_float32(self) -> NativeEngine:
        folder = self.folder if self.asked.is_exact else self.folder / TWIN
        quantizer = Quantizer(self.graph)
        exact = quantizer.apply(quantizer.plan("float32"))
        manifest = write_native(exact, self.name, folder)
        write_onnx_graphs(exact, folder)
        return NativeEngine(folder, manifest)

    def _write_narrow(
        self, quantizer: Quantizer, plan: Plan, twin: NativeEngine, demands: list[Demand]
    ) -> tuple[Plan, Manifest]:
        """The plan that holds the budget, and a manifest that tells its formats."""
        self.on_progress("compiling")
        manifest = twin.manifest
        if not self.asked.is_exact:
            write_manifest(twin.folder, manifest)
            plan, manifest = write_within_budget(
                quantizer,
                plan,
                manifest.name,
                demands,
                self.folder,
                self.scratch,
                self.on_progress,
            )
        facts = {
            "precision": self.asked.name,
            "formats": plan,
            "widened": tuple(part for part in plan if quantizer.parts[part].is_widened(plan[part])),
            "float32_state_bytes": twin.state_bytes,
            "budget": self.budget,
            "default_budget": self.asked.budget,
        }
        return plan, manifest.model_copy(update=facts)


# Puts a reset policy inside an engine that has passed its check.


def check_can_reset(policy: Policy, starts_afresh: bool) -> None:
    if starts_afresh and policy.kind != "never":
        raise ExportError(
            "This model starts afresh at each sequence or window, so a reset in the middle of one "
            "would change its answer. Leave out --reset."
        )


def add_policy(
    policy: Policy, graph: Graph, manifest: Manifest, events: Events | None, folder: Path
) -> Manifest:
    """Calibrate on the engine in `folder`, and write it anew. Simulated events set no limits."""
    clean = Stream.looping(events, graph.signature, len(events)) if events else None
    policy = calibrated(policy, NativeEngine(folder, manifest), clean)
    (folder / library_name(manifest)).unlink()
    for project in (C_PROJECT, CUDA_PROJECT):
        shutil.rmtree(folder / project)
    for name in (launches.SCAN_GRAPH, *map(launches.plugin_graph, manifest.outputs)):
        (folder / name).unlink(missing_ok=True)
    guarded = write_native(graph, manifest.name, folder, policy)
    return manifest.model_copy(update={f: getattr(guarded, f) for f in guarded.model_fields_set})
