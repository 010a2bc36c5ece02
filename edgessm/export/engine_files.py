"""Writes all the files of one engine."""

from pathlib import Path

from edgessm.bundle.manifest import C_PROJECT, INITIAL_STATE, Manifest
from edgessm.bundle.policy import Policy
from edgessm.export.c_project import write_c_project
from edgessm.export.cuda_project import write_cuda_project
from edgessm.export.layout import describe, initial_state, with_policy
from edgessm.export.onnx_graph import OnnxWriter, write_onnx
from edgessm.export.scan_plugin import write_scan_plugin
from edgessm.export.vectors import write_vectors
from edgessm.graph import Graph
from edgessm.runtime.native import NativeEngine
from edgessm.targets.compiler import build_library, library_name


def write_native(graph: Graph, name: str, folder: Path, policy: Policy | None = None) -> Manifest:
    """The C and CUDA projects, the library for this machine, and its test vectors.

    CUDA cannot run a `policy`, so an engine with one has no such project.
    """
    manifest = with_policy(describe(graph, name), policy) if policy else describe(graph, name)
    program = write_c_project(graph, manifest, folder / C_PROJECT)
    if not policy:
        write_cuda_project(graph, manifest, program, folder)
    (folder / INITIAL_STATE).write_bytes(initial_state(graph, manifest))
    build_library(folder / C_PROJECT, folder / library_name(manifest))
    if policy:
        NativeEngine(folder, manifest).fresh_state().tofile(folder / INITIAL_STATE)
    write_vectors(graph, manifest, folder)
    return manifest


def write_onnx_graphs(graph: Graph, folder: Path) -> None:
    """The plain graphs, and the step around the scan plugin, which shares their weights."""
    write_scan_plugin(graph, _write_plain_graphs(graph, folder)["step"])


def write_onnx_engine(graph: Graph, folder: Path) -> Manifest:
    """Only what the `onnx` back end needs."""
    folder.mkdir(exist_ok=True)
    manifest = describe(graph, "model")
    (folder / INITIAL_STATE).write_bytes(initial_state(graph, manifest))
    _write_plain_graphs(graph, folder)
    return manifest


def _write_plain_graphs(graph: Graph, folder: Path) -> dict[str, OnnxWriter]:
    return {
        name: write_onnx(entry, graph.slots, folder / f"{name}.onnx")
        for name, entry in graph.entries.items()
    }
