"""Puts a reset policy inside an engine that has passed its check."""

import shutil
from pathlib import Path

from edgessm.bundle import Manifest, launches
from edgessm.bundle.manifest import C_PROJECT, CUDA_PROJECT
from edgessm.bundle.policy import Policy
from edgessm.data import Events
from edgessm.errors import ExportError
from edgessm.export.engine_files import write_native
from edgessm.graph import Graph
from edgessm.harness.limits import calibrated
from edgessm.harness.stream import Stream
from edgessm.runtime.native import NativeEngine
from edgessm.targets.compiler import library_name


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
