"""The stages of an export, from a traced model to the files of a checked engine."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgessm.bundle import Manifest, write_manifest
from edgessm.bundle.manifest import TWIN
from edgessm.data import Events
from edgessm.export.engine_files import write_native, write_onnx_graphs
from edgessm.graph import Graph
from edgessm.harness.error import root
from edgessm.harness.silence import Silence
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import Runner
from edgessm.models.base import StreamModel
from edgessm.models.saved import origin_of
from edgessm.quant import Plan, Precision, Quantizer
from edgessm.runtime.native import NativeEngine
from edgessm.workflows import checking
from edgessm.workflows.calibration import Division, divide
from edgessm.workflows.narrowing import first_plan, write_within_budget
from edgessm.workflows.notes import ORIGIN, write_note
from edgessm.workflows.outlook import foresee
from edgessm.workflows.widening import Demand, Quiet, WithinBudget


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
