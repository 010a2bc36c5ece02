"""Writes an engine as CUDA: kernels for NVRTC, and a CMake project for the TensorRT plugin.

Both read the C project's weights file, so the loops must be the ones that it was printed from.
"""

import math
import re
import shutil
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgessm import kernels
from edgessm.bundle import launches
from edgessm.bundle.launches import RESTART, EntryLaunches, Launch, Launches
from edgessm.bundle.manifest import CUDA_PROJECT, WEIGHTS, Manifest, Shape
from edgessm.export.layout import initial_state
from edgessm.export.plugin_graph import write_plugin_graphs
from edgessm.export.rendering import templates
from edgessm.graph import Graph, Node
from edgessm.graph.node import leaf
from edgessm.kernels.c_printer import C_TYPES
from edgessm.kernels.cuda_printer import CudaPrinter, Places
from edgessm.kernels.loops import Kernel, Routine, padded
from edgessm.kernels.memory import CACHE_LINE_BYTES
from edgessm.kernels.phases import Grid, Phase, Span, grids_of, size_bytes, stages_of, without_folds
from edgessm.kernels.program import Program

BLOCK_THREADS = 256
SHARED_BYTES = 48 * 1024  # what a block may declare on every GPU
# One block does a whole step unless its matrices are larger than this: it reads them at about the
# speed of one multiprocessor's link to the cache, while a launch in a graph costs a microsecond.
MOST_BLOCK_WEIGHT_BYTES = 2 << 20
MOST_BLOCK_OPERATIONS = 1 << 16  # in a stage; fewer would not pay for a launch of their own
SHARED_HEADERS = ("storage.h", "elementary.h")


class _Function(NamedTuple):
    grids: list[Grid]
    scratch_bytes: int
    sizes: EntryLaunches


def write_cuda_project(graph: Graph, manifest: Manifest, program: Program, bundle: Path) -> None:
    folder, sources = bundle / CUDA_PROJECT, Path(kernels.__file__).parent
    shutil.copytree(sources / "cuda", folder)
    for header in SHARED_HEADERS:
        (folder / header).write_text(_as_cpp((sources / "c" / header).read_text()))

    writer = _Writer(graph, manifest, program)
    functions = {entry: writer.function(entry) for entry in manifest.outputs}
    plan = Launches(
        block_threads=BLOCK_THREADS,
        weights_at=CACHE_LINE_BYTES,
        state_words=padded(max(manifest.state_bytes, 1), CACHE_LINE_BYTES) // 4,
        entries={entry: function.sizes for entry, function in functions.items()},
    )
    context = {
        "name": manifest.name,
        "plan": plan,
        "functions": functions,
        "definitions": writer.printer.definitions(),
        "inputs": {entry: writer.inputs(entry) for entry in functions},
        "c_types": C_TYPES,
        "weights_words": (bundle / WEIGHTS).stat().st_size // 4,
        "plugin": launches.PLUGIN,
        "plugin_version": launches.PLUGIN_VERSION,
        "plugin_namespace": launches.plugin_namespace(manifest),
    }
    for file in ("kernels.cu", "launch.cu", "launch.h"):
        (folder / file).write_text(templates.get_template(f"{file}.jinja").render(context))
    (bundle / launches.LAUNCHES).write_text(plan.model_dump_json(indent=1) + "\n")
    write_plugin_graphs(manifest, plan, bundle)


def _as_cpp(c_text: str) -> str:
    """NVRTC knows no compound literals, `(type){...}`."""
    return re.sub(r"\(([a-z][a-z ]*(?:\[\])?)\)\{", r"Literal<\1>::type{", c_text)


class _Writer:
    def __init__(self, graph: Graph, manifest: Manifest, program: Program) -> None:
        self.graph, self.manifest, self.program = graph, manifest, program
        self.printer = CudaPrinter()

    def inputs(self, entry: str) -> dict[str, Node]:
        restart = {RESTART: leaf("input", RESTART, (), "float32")} if entry == "step" else {}
        return self.graph.entries[entry].inputs | restart

    def function(self, entry: str) -> _Function:
        """Scratch holds the loops' temporaries, then the event, then the terms of folds."""
        loops = self.program.functions[entry]
        shapes = {name: node.shape for name, node in self.inputs(entry).items()}
        inputs = _side_by_side("scratch", shapes, loops.scratch_bytes)
        event = Span("scratch", loops.scratch_bytes, max(x.stop for x in inputs.values()))
        places = self._places(entry, inputs)
        phases = self._prologue(entry, event, places)
        phases += [self.printer.phase(k, places) for k in without_folds(loops.kernels, event.stop)]

        stages = stages_of(phases)
        spans = [span for phase in phases for span in phase.writes if span.space == "scratch"]
        scratch_bytes = padded(max(span.stop for span in spans), CACHE_LINE_BYTES)
        grids = [Grid(1, stages)]
        if _matrix_bytes(loops.kernels) > MOST_BLOCK_WEIGHT_BYTES:
            grids = grids_of(stages, BLOCK_THREADS, MOST_BLOCK_OPERATIONS)
        shared = len(grids) == 1 and scratch_bytes <= SHARED_BYTES
        sizes = EntryLaunches(
            launches=tuple(
                Launch(kernel=f"{entry}_{at}", blocks=grid.blocks) for at, grid in enumerate(grids)
            ),
            inputs={name: (span.start - event.start) // 4 for name, span in inputs.items()},
            event_words=(event.stop - event.start) // 4,
            output_words=sum(map(math.prod, self.manifest.outputs[entry].values())),
            scratch_bytes=0 if shared else scratch_bytes,
        )
        return _Function(grids, scratch_bytes, sizes)

    def _places(self, entry: str, inputs: Mapping[str, Span]) -> Places:
        outputs = _side_by_side("output", self.manifest.outputs[entry], 0)
        return {
            **{("input", name): span for name, span in inputs.items()},
            **{("output", name): span for name, span in outputs.items()},
            **{
                ("state", f.name): Span("state", f.offset_bytes, f.offset_bytes + f.size_bytes)
                for f in self.manifest.state
            },
        }

    def _prologue(self, entry: str, event: Span, places: Places) -> list[Phase]:
        """Fetch the event once, since it may lie in host memory, and restart if it says so."""
        words = (event.stop - event.start) // 4
        fetch = f"copy_words(SCRATCH(uint32_t, {event.start}), event, {words});"
        phases = [Phase(fetch, [], [event])]
        if restart := places.get(("input", RESTART)):
            flag, words = f"SCRATCH(float, {restart.start})", -(-self.manifest.state_bytes // 4)
            start = np.frombuffer(initial_state(self.graph, self.manifest), np.uint8)
            source = f"WEIGHTS(uint32_t, {self.program.weights.add(start).offset_bytes})"
            reset = f"if (at({flag}, 0) != 0) copy_words(state, {source}, {words});"
            phases.append(Phase(reset, [restart], [Span("state", 0, 4 * words)]))
            if restarted := places.get(("output", "restarted")):
                report = f"copy_words(OUTPUT(float, {restarted.start}), {flag}, 1);"
                phases.append(Phase(report, [restart], [restarted]))
        return phases


def _side_by_side(space: str, shapes: Mapping[str, Shape], start: int) -> dict[str, Span]:
    edges = list(accumulate((4 * math.prod(shape) for shape in shapes.values()), initial=start))
    return {name: Span(space, *edges[at : at + 2]) for at, name in enumerate(shapes)}


def _matrix_bytes(steps: list[Kernel]) -> int:
    products = [k for k in steps if isinstance(k, Routine) and k.op.startswith("linear")]
    return sum(size_bytes(product.operands[1].buffer) for product in products)
