"""What goes into the scan plugin, and what stays in the graph around it."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from edgessm.bundle.launches import SCAN_GRAPH, SCAN_PLUGIN
from edgessm.export import onnx as onnx_graph
from edgessm.export import write_onnx_graphs
from edgessm.export.cuda.scan_plugin import MAX_COPIED_BYTES
from edgessm.graph import GraphSlot
from edgessm.graph import node as ops
from edgessm.graph.scans import cut_scans
from tests.engines import graph_of
from tests.gpu.graphs import CASES, graph_for


@pytest.mark.parametrize(("family", "precision"), CASES)
def test_a_quantized_state_is_in_a_scan_and_the_matrices_are_not(family, precision):
    graph = graph_for(family, precision)
    rest, scans = cut_scans(graph)
    outside = [graph.slots[node.arg] for node in rest.nodes() if node.op == "slot"]
    left = [x.name for x in outside if x.role == "recurrent" and x.storage == "uint8"]
    assert all(".gru." in name for name in left)  # it feeds back through a matrix
    assert bool(scans) == (precision != "float32" and family != "thp")  # which has only windows
    assert not [x for scan in scans.values() for x in scan.entry.nodes() if "linear" in x.op]


def test_only_narrow_vectors_cross():
    (scan,) = cut_scans(graph_for("mhp", "int8"))[1].values()
    channels, rows, count = 32, 4, 2
    assert scan.entry.inputs["x"].size <= 2 * channels + 2 * rows + count
    assert scan.entry.outputs["y"].size == channels


def test_a_state_that_feeds_back_through_a_matrix_is_no_scan():
    codes = GraphSlot("h.codes", "recurrent", np.zeros(3, np.float32), "uint8", original="h")

    def scans_with(update):
        graph = graph_of(lambda x: {"y": codes.read(), codes.name: update + x}, 3, [codes])
        return cut_scans(replace(graph, originals={"h": replace(codes, name="h")}))[1]

    assert scans_with(codes.read() * 0.5)
    assert not scans_with(ops.linear(codes.read(), np.eye(3, dtype=np.float32)))


@pytest.mark.parametrize("inline_bytes", [onnx_graph.MAX_INLINE_BYTES, 1000])
def test_its_graph_reads_the_weights_of_the_plain_one(inline_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "MAX_INLINE_BYTES", inline_bytes)
    write_onnx_graphs(graph_for("mamba2", "int8"), tmp_path)
    onnx.checker.check_model(tmp_path / SCAN_GRAPH)
    graph = onnx.load(tmp_path / SCAN_GRAPH, load_external_data=False).graph
    (plugin,) = (node for node in graph.node if node.op_type == SCAN_PLUGIN)
    others = [x for x in graph.initializer if x.name != plugin.input[0]]
    assert max(len(x.raw_data) for x in others) <= MAX_COPIED_BYTES
    files = {x.external_data[0].value for x in others if x.external_data}
    assert files == {"step.onnx"} | ({"step.onnx.data"} if inline_bytes == 1000 else set())
    plain = {x.raw_data for x in onnx.load(tmp_path / "step.onnx").graph.initializer}
    shared = {x.name for x in others if x.external_data}
    loaded = onnx.load(tmp_path / SCAN_GRAPH).graph.initializer
    assert {x.raw_data for x in loaded if x.name in shared} <= plain
