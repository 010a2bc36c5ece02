"""The stages of an export, from a traced model to the files of a checked engine."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from edgessm.bundle import Manifest, write_manifest
from edgessm.bundle.manifest import TWIN
from edgessm.data import Events
from edgessm.export.engine_files import write_native, write_onnx_graphs
from edgessm.graph import Graph
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import Runner
from edgessm.models.base import StreamModel
from edgessm.models.saved import origin_of
from edgessm.quant import Plan, Precision, Quantizer
from edgessm.runtime.native import NativeEngine
from edgessm.workflows import checking
from edgessm.workflows.narrowing import first_plan, write_within_budget
from edgessm.workflows.notes import ORIGIN, write_note
from edgessm.workflows.outlook import foresee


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

    def run(self) -> Built:
        with ThreadPoolExecutor(1) as background:  # the compiler works while this calibrates
            exact = background.submit(self._write_float32)
            quantizer, plan = first_plan(
                self.graph,
                self.module,
                self.asked,
                self.budget,
                self.stream,
                self.events,
                self.scratch,
            )
        twin, twin_error = exact.result(), None
        if self.stream and self.module:  # while little else is in memory
            twin_error = checking.float64_error(self.module, twin, self.stream)
        plan, manifest = self._write_narrow(quantizer, plan, twin)

        if self.stream:
            self.on_progress(f"checking {self.stream.length:,} events")
            engine = twin if self.asked.is_exact else NativeEngine(self.folder, manifest)
            outlook = foresee(quantizer, plan, engine, twin, self.stream, self.events, self.horizon)
            del engine, twin, exact  # their weights make room for those of every back end
            check = checking.check_backends(
                self.folder, manifest, self.reference, self.stream, self.events, twin_error
            )
            checking.enforce(check, self.budget, outlook, self.asked.is_exact)
            manifest = manifest.model_copy(update={"check": check, "outlook": outlook})
        if origin := origin_of(self.module):
            write_note(self.folder / ORIGIN, origin)
        return Built(manifest, quantizer, plan)

    def _write_float32(self) -> NativeEngine:
        folder = self.folder if self.asked.is_exact else self.folder / TWIN
        quantizer = Quantizer(self.graph)
        exact = quantizer.apply(quantizer.plan("float32"))
        manifest = write_native(exact, self.name, folder)
        write_onnx_graphs(exact, folder)
        return NativeEngine(folder, manifest)

    def _write_narrow(
        self, quantizer: Quantizer, plan: Plan, twin: NativeEngine
    ) -> tuple[Plan, Manifest]:
        """The plan that holds the budget, and a manifest that tells its formats."""
        self.on_progress("compiling")
        manifest = twin.manifest
        if not self.asked.is_exact:
            write_manifest(twin.folder, manifest)
            plan, manifest = write_within_budget(
                quantizer,
                plan,
                twin,
                [self.stream, *self.harder] if self.stream else [],
                self.budget,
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
