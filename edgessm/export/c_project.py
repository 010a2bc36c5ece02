"""Writes an engine as a C project that builds with no Python."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from edgessm import kernels
from edgessm.bundle.manifest import Manifest
from edgessm.bundle.policy import Action, Reason
from edgessm.bundle.seal import SEAL, SESSION_TAG, WEIGHTS_TAG, seal
from edgessm.export.guard import stack_bytes, write_guard
from edgessm.export.layout import initial_state
from edgessm.export.rendering import FAILURES, templates
from edgessm.graph import Graph
from edgessm.health.anatomy import Anatomy
from edgessm.health.finite import float_runs
from edgessm.kernels.blocks import BLOCK_EVENTS, FEWEST_WEIGHT_BYTES, Stage, stages
from edgessm.kernels.c_printer import C_TYPES, Printer, identifier
from edgessm.kernels.memory import CACHE_LINE_BYTES
from edgessm.kernels.program import Program, schedule
from edgessm.runtime.engine import width
from edgessm.targets.compiler import C_FLAGS

_RESULTS = {"step": "outputs", "peek": "forecast", "view": "values"}


def write_c_project(graph: Graph, manifest: Manifest, folder: Path) -> Program:
    """Returns the loops that it printed, whose weights are those of the file."""
    shutil.copytree(Path(kernels.__file__).with_name("c"), folder / "src")
    if manifest.policy:
        write_guard(Anatomy(manifest), [manifest.policy], folder / "src")
    program = schedule(graph)
    start = program.weights.add(np.frombuffer(initial_state(graph, manifest), np.uint8))
    context = _context(graph, manifest, program) | {
        "initial_state_at": start.offset_bytes,
        "model_bytes": Anatomy(manifest).model_bytes,
        "sources": ["src/engine.c", *sorted(f"src/{p.name}" for p in folder.glob("src/path_*.c"))],
    }
    (folder / "bench").mkdir()
    for template, file in {
        "header.h": f"{manifest.name}.h",
        "example.c": "example.c",
        "CMakeLists.txt": "CMakeLists.txt",
        "engine.h": "src/engine.h",
        "engine.c": "src/engine.c",
        "step.inc": "src/step.inc",
        "stopwatch.c": "bench/stopwatch.c",
    }.items():
        (folder / file).write_text(templates.get_template(f"{template}.jinja").render(context))

    contents = [np.zeros(CACHE_LINE_BYTES - SEAL.size, np.uint8), *program.weights.chunks()]
    with (folder / "weights.bin").open("wb") as weights:
        weights.write(seal(WEIGHTS_TAG, manifest.fingerprint, contents))
        weights.writelines(chunk.data for chunk in contents)
    return program


def _block_stages(manifest: Manifest, program: Program) -> list[Stage]:
    """No stages if blocks would not pay, or if an event may reset the state under the others."""
    timing = manifest.signature.timing
    resets = manifest.policy or (timing and timing.restarts)
    if program.weights.size_bytes < FEWEST_WEIGHT_BYTES or resets:
        return []
    return stages(program.functions["step"].kernels)


def _context(graph: Graph, manifest: Manifest, program: Program) -> dict[str, Any]:
    name = manifest.name
    members = {
        field.name: "clock" if field.role == "clock" else f"s{at}_{identifier(field.name)}"
        for at, field in enumerate(manifest.state)
    }
    printer = Printer(members)
    functions = program.functions | ({"view": program.view} if program.view else {})
    calls = {entry: list(printer.lines(f.kernels)) for entry, f in functions.items()}
    block = [
        {
            "product": stage.product and printer.block_call(stage.product),
            "lines": [] if stage.product else list(printer.lines(stage.kernels)),
            "floats": float_runs((f for f in manifest.state if f.name in stage.slots), "before"),
        }
        for stage in _block_stages(manifest, program)
    ]
    scratch_bytes = max(f.scratch_bytes for f in functions.values()) * (
        BLOCK_EVENTS if block else 1
    )
    policy_stack = stack_bytes(Anatomy(manifest)) if manifest.policy else 0
    return {
        "block": block,
        "block_events": BLOCK_EVENTS,
        "name": name,
        "NAME": name.upper(),
        "manifest": manifest,
        "signature": graph.signature,
        "functions": functions,
        "members": members,
        "calls": calls,
        "definitions": printer.definitions(),
        "entry_inputs": {entry: body.inputs for entry, body in graph.entries.items()},
        "parameters": {
            entry: f"const unsigned char *weights, {'' if entry == 'step' else 'const '}"
            f"{name}_state *state,\n    const {entry}_inputs *in, {name}_{_RESULTS[entry]} *out"
            for entry in functions
        },
        "results": _RESULTS,
        "failures": FAILURES,
        "codes": {"action": Action, "reason": Reason},
        "floats_before": float_runs(manifest.state, "before"),
        "floats_after": float_runs(manifest.state, "before", "after"),
        "output_floats": {
            entry: width(body.output_shapes) for entry, body in graph.entries.items()
        },
        "c_types": C_TYPES,
        "flags": C_FLAGS,
        "stack_kib": (scratch_bytes + policy_stack) // 1024 + 16,
        "weights_at": CACHE_LINE_BYTES,
        "weights_bytes": CACHE_LINE_BYTES + program.weights.size_bytes,
        "saved_bytes": SEAL.size + manifest.state_bytes,
        "weights_seal": seal(WEIGHTS_TAG, manifest.fingerprint, [])[:-4],
        "session_seal": seal(SESSION_TAG, manifest.fingerprint, [])[:-4],
    }
