"""Writes an engine as CUDA: kernels for NVRTC, and a CMake project for the TensorRT plugin.

Both read the C project's weights file, so the loops must be the ones that it was printed from.
"""

import math
import shutil
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from edgessm.bundle import launches
from edgessm.bundle.launches import RESTART, EntryLaunches, Launch, Launches
from edgessm.bundle.manifest import CUDA_PROJECT, WEIGHTS, Manifest, Shape, onnx_state_names
from edgessm.export.layout import initial_state
from edgessm.export.onnx import serialized
from edgessm.export.rendering import KERNEL_SOURCES, copy_sources, templates
from edgessm.graph import Graph, Node
from edgessm.graph.graph import STORAGE_BYTES
from edgessm.graph.node import leaf
from edgessm.health.finite import FloatRun, float_runs
from edgessm.kernels.cuda.phases import (
    ByteRange,
    Grid,
    ThreadPhase,
    grids_of,
    stages_of,
    without_folds,
)
from edgessm.kernels.cuda.printer import CudaPrinter, Places
from edgessm.kernels.loops import Kernel, is_product, padded, size_bytes
from edgessm.kernels.memory import CACHE_LINE_BYTES
from edgessm.kernels.program import Function, Program
from edgessm.runtime.rows import EventField

BLOCK_THREADS = 256
SHARED_BYTES = 48 * 1024  # what a block may declare on every GPU
# One block does a whole step unless its matrices are larger than this: it reads them at about the
# speed of one multiprocessor's link to the cache, while a launch in a graph costs a microsecond.
MAX_BLOCK_WEIGHT_BYTES = 2 << 20
MAX_BLOCK_OPERATIONS = 1 << 16  # in a stage; fewer would not pay for a launch of their own
SHARED_HEADERS = ("scalar.h", "storage.h", "elementary.h")
ONNX_DOMAIN = "edgessm"


class _Function(NamedTuple):
    grids: list[Grid]
    scratch_bytes: int
    sizes: EntryLaunches


class CudaEntry(NamedTuple):
    """An entry point in loop form, and where its data lie."""

    loops: Function
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Shape]
    state: Mapping[str, ByteRange]
    state_words: int
    start: ByteRange | None = (
        None  # the initial state within the weights, if an event can restart it
    )
    restart_flags: Sequence[str] = ()  # the outputs that say so
    checked: Sequence[FloatRun] = ()  # the stored floats whose NaNs the outputs might not show


def write_cuda_project(graph: Graph, manifest: Manifest, program: Program, bundle: Path) -> None:
    state = {
        f.name: ByteRange("state", f.offset_bytes, f.offset_bytes + f.size_bytes)
        for f in manifest.state
    }
    words = padded(max(manifest.state_bytes, 1), CACHE_LINE_BYTES) // 4
    entries, checked = {}, float_runs(manifest.state, "before")
    for name, outputs in manifest.outputs.items():
        loops, inputs = program.functions[name], graph.entries[name].inputs
        entries[name] = CudaEntry(loops, inputs, outputs, state, words, checked=checked)
    start = program.weights.add(np.frombuffer(initial_state(graph, manifest), np.uint8))
    entries["step"] = entries["step"]._replace(
        inputs={**entries["step"].inputs, RESTART: leaf("input", RESTART, (), "float32")},
        restart_flags=manifest.meaning.having("restarted"),
        start=ByteRange("weights", start.offset_bytes, start.offset_bytes + start.size),
    )
    weights = ByteRange("weights", CACHE_LINE_BYTES, (bundle / WEIGHTS).stat().st_size)
    plan = write_cuda_sources(launches.PLUGIN, entries, weights, manifest, bundle / CUDA_PROJECT)
    write_plugin_graphs(manifest, plan, bundle)


def write_cuda_sources(
    plugin: str,
    entries: Mapping[str, CudaEntry],
    weights: ByteRange,
    manifest: Manifest,
    folder: Path,
) -> Launches:
    """The project of one plugin. The arrays lie at `weights` within its first input."""
    copy_sources("cuda", folder)
    for header in SHARED_HEADERS:
        shutil.copy(KERNEL_SOURCES / "c" / header, folder)
    printer = CudaPrinter()
    functions = {name: _function(name, entry, printer) for name, entry in entries.items()}
    plan = Launches(
        block_threads=BLOCK_THREADS,
        weights_at=weights.start,
        entries={name: function.sizes for name, function in functions.items()},
    )
    context = {
        "name": manifest.name,
        "plan": plan,
        "functions": functions,
        "definitions": printer.definitions(),
        "events": {name: _event_fields(entry) for name, entry in entries.items()},
        "weights_words": weights.stop // 4,
        "scans": plugin == launches.SCAN_PLUGIN,
        "plugin": plugin,
        "plugin_version": launches.PLUGIN_VERSION,
        "plugin_namespace": launches.plugin_namespace(manifest),
    }
    for file in ("kernels.cu", "launch.cu", "launch.h"):
        (folder / file).write_text(templates.get_template(f"{file}.jinja").render(context))
    (folder / launches.PLAN).write_text(plan.model_dump_json(indent=1) + "\n")
    return plan


def _event_fields(entry: CudaEntry) -> list[EventField]:
    inputs = entry.inputs.items()
    return [EventField(name, x.dtype, x.size if x.shape else None) for name, x in inputs]


def _function(name: str, entry: CudaEntry, printer: CudaPrinter) -> _Function:
    """Scratch holds the loops' temporaries, the event, a flag, and the terms of folds."""
    loops, shapes = entry.loops, {key: node.shape for key, node in entry.inputs.items()}
    inputs = _side_by_side("scratch", shapes, loops.scratch_bytes)
    event = ByteRange("scratch", loops.scratch_bytes, max(x.stop for x in inputs.values()))
    outputs = _side_by_side("output", entry.outputs, 0)
    spaces = {"input": inputs, "output": outputs, "state": entry.state}
    places = {(space, key): x for space, spans in spaces.items() for key, x in spans.items()}
    flag = ByteRange("scratch", event.stop, event.stop + 4)
    body = [printer.phase(k, places) for k in without_folds(loops.kernels, flag.stop)]
    fetch, *restart = _prologue(event, entry, places)
    phases = [fetch, *_with_finite_check([*restart, *body], entry, places, flag)]

    stages = stages_of(phases)
    spans = [span for phase in phases for span in phase.writes if span.space == "scratch"]
    scratch_bytes = padded(max(span.stop for span in spans), CACHE_LINE_BYTES)
    grids = [Grid(1, stages)]
    if _matrix_bytes(loops.kernels) > MAX_BLOCK_WEIGHT_BYTES:
        grids = grids_of(stages, BLOCK_THREADS, MAX_BLOCK_OPERATIONS)
    shared = len(grids) == 1 and scratch_bytes <= SHARED_BYTES
    sizes = EntryLaunches(
        launches=tuple(
            Launch(kernel=f"{name}_{at}", blocks=x.blocks) for at, x in enumerate(grids)
        ),
        inputs={key: (span.start - event.start) // 4 for key, span in inputs.items()},
        event_words=(event.stop - event.start) // 4,
        output_words=sum(map(math.prod, entry.outputs.values())),
        state_words=entry.state_words,
        state={key: span.start for key, span in entry.state.items()},
        scratch_bytes=0 if shared else scratch_bytes,
    )
    return _Function(grids, scratch_bytes, sizes)


def _prologue(event: ByteRange, entry: CudaEntry, places: Places) -> list[ThreadPhase]:
    """Fetch the event once, since it may lie in host memory, and restart if it says so."""
    words = (event.stop - event.start) // 4
    phases = [
        ThreadPhase(f"copy_words(SCRATCH(uint32_t, {event.start}), event, {words});", [], [event])
    ]
    if start := entry.start:
        restart, words = places["input", RESTART], -(-(start.stop - start.start) // 4)
        flag, source = f"SCRATCH(float, {restart.start})", f"WEIGHTS(uint32_t, {start.start})"
        reset = f"if (at({flag}, 0) != 0) copy_words(state, {source}, {words});"
        phases.append(ThreadPhase(reset, [restart], [ByteRange("state", 0, 4 * words)]))
        for restarted in (places["output", name] for name in entry.restart_flags):
            report = f"copy_words(OUTPUT(float, {restarted.start}), {flag}, 1);"
            phases.append(ThreadPhase(report, [restart], [restarted]))
    return phases


def _with_finite_check(
    body: list[ThreadPhase], entry: CudaEntry, places: Places, flag: ByteRange
) -> list[ThreadPhase]:
    """See `find_not_finite` in routines.cuh."""
    if not entry.checked:
        return body
    found = f"SCRATCH(uint32_t, {flag.start})"
    runs = [
        ByteRange("state", x.offset_bytes, x.offset_bytes + x.size_bytes) for x in entry.checked
    ]
    calls = []
    for storage, start, size in entry.checked:
        count, halves = size // STORAGE_BYTES[storage], STORAGE_BYTES[storage] // 2
        calls.append(f"find_not_finite({found}, STATE(uint16_t, {start}), {count}, {halves});")
    values, reads = sum(x.size_bytes for x in entry.checked) // 4, list(runs)
    if entry.start:  # a new stream's memory may hold anything
        reads.append(restart := places["input", RESTART])
        calls = [f"if (at(SCRATCH(float, {restart.start}), 0) <= 0) {call}" for call in calls]
    check = ThreadPhase("\n".join(calls), reads, [flag], threads=values, operations=values)
    spoiled = [ByteRange("output", 0, 4 * sum(map(math.prod, entry.outputs.values())))]
    spoiled += [runs[0]._replace(stop=min(runs[0].stop, runs[0].start + 4))] if entry.start else []
    ends = [_spoiling(span, flag) for span in spoiled]
    return [ThreadPhase(f"fill_words({found}, 0, 1);", [], [flag]), check, *body, *ends]


def _spoiling(span: ByteRange, flag: ByteRange) -> ThreadPhase:
    halves = f"{span.space.upper()}(uint16_t, {span.start}), {(span.stop - span.start) // 2}"
    return ThreadPhase(f"spoil_if(SCRATCH(uint32_t, {flag.start}), {halves});", [flag], [span])


def _side_by_side(space: str, shapes: Mapping[str, Shape], start: int) -> dict[str, ByteRange]:
    edges = list(accumulate((4 * math.prod(shape) for shape in shapes.values()), initial=start))
    return {name: ByteRange(space, *edges[at : at + 2]) for at, name in enumerate(shapes)}


def _matrix_bytes(steps: list[Kernel]) -> int:
    products = filter(is_product, steps)
    return sum(size_bytes(product.operands[1].buffer) for product in products)


def plugin_node(
    plugin: str, entry: int, inputs: Sequence[str], outputs: Sequence[str], manifest: Manifest
) -> NodeProto:
    return helper.make_node(
        plugin,
        inputs,
        outputs,
        name=f"{plugin}_{entry}",
        domain=ONNX_DOMAIN,
        entry=entry,
        plugin_version=launches.PLUGIN_VERSION,
        plugin_namespace=launches.plugin_namespace(manifest),  # before 10.10, not the domain
    )


def write_plugin_graphs(manifest: Manifest, plan: Launches, bundle: Path) -> None:
    """For each entry point, an ONNX graph that is one node: the bundle's TensorRT plugin."""
    weights = TensorProto(
        name="weights",
        dims=[(bundle / WEIGHTS).stat().st_size // 4],
        data_type=TensorProto.INT32,
        data_location=TensorProto.EXTERNAL,
        external_data=[{"key": "location", "value": WEIGHTS}],
    )
    tensor = helper.make_tensor_value_info
    state, after = (
        tensor(name, TensorProto.INT32, ["streams", plan.state_words])
        for name in onnx_state_names(launches.PLUGIN_STATE)
    )
    for index, (entry, sizes) in enumerate(plan.entries.items()):
        events = tensor("events", TensorProto.INT32, ["streams", "events", sizes.event_words])
        outputs = tensor("outputs", TensorProto.FLOAT, ["streams", "events", sizes.output_words])
        inputs, results = [weights.name, state.name, events.name], [after.name, outputs.name]
        node = plugin_node(launches.PLUGIN, index, inputs, results, manifest)
        graph = helper.make_graph([node], entry, [state, events], [after, outputs], [weights])
        (bundle / launches.plugin_graph(entry)).write_bytes(serialized(graph))
