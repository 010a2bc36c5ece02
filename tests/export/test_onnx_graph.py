"""The ONNX graphs keep to what TensorRT accepts."""

from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from edgessm.export import onnx as onnx_graph
from edgessm.export import write_onnx_graphs
from edgessm.graph.node import linear
from edgessm.models import FAMILIES
from edgessm.quant import Quantizer
from edgessm.tracing import trace
from tests.engines import engines_of, graph_of, point_process

TENSORRT_OPERATORS = set(
    """Abs Add Cast Concat Cos DequantizeLinear Div Equal Erf Exp Expand Floor Gather Identity Less
    LayerNormalization Log MatMul Max Min Mod Mul Pow QuantizeLinear ReduceMax ReduceMean ReduceSum
    Reshape Round Sigmoid Sin Slice Softplus Sqrt Sub Tanh Transpose Where
    """.split()  # noqa: SIM905
)
TENSORRT_IO = {TensorProto.FLOAT, TensorProto.BFLOAT16, TensorProto.UINT8, TensorProto.INT32}


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_graphs_keep_to_the_rules_of_tensorrt(family, tmp_path):
    quantizer = Quantizer(trace(point_process(family, d_model=32)))
    write_onnx_graphs(quantizer.apply(quantizer.plan("int8")), tmp_path)
    for path in (tmp_path / "step.onnx", tmp_path / "peek.onnx"):
        onnx.checker.check_model(path, full_check=True)
        graph = onnx.load(path).graph
        assert {node.op_type for node in graph.node} <= TENSORRT_OPERATORS
        touching = defaultdict(set)
        for node in graph.node:
            for name in (*node.input, *node.output):
                touching[name].add(node.op_type)
        for tensor in (*graph.input, *graph.output):
            assert tensor.type.tensor_type.elem_type in TENSORRT_IO
            if tensor.type.tensor_type.elem_type == TensorProto.UINT8:
                assert touching[tensor.name] <= {"Cast"}


def test_the_state_really_is_stored_in_bytes(int8_bundle):
    graph = onnx.load(int8_bundle / "step.onnx").graph
    sizes = defaultdict(int)
    for tensor in graph.output:
        if tensor.name.startswith("next."):
            kind = tensor.type.tensor_type
            sizes[kind.elem_type] += np.prod([axis.dim_value for axis in kind.shape.dim])
    assert sizes[TensorProto.UINT8] == 2 * 48 * 16  # layers, channels, d_state
    assert sizes[TensorProto.FLOAT] == 1


def test_large_weights_lie_beside_the_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "MAX_INLINE_BYTES", 100)
    first, second = np.random.default_rng(0).standard_normal((2, 30, 30), np.float32)
    graph = graph_of(lambda x: {"y": linear(linear(x, first), second)}, 30)
    (engine,) = engines_of(graph, tmp_path, ["onnx"])
    assert (tmp_path / "step.onnx").stat().st_size < first.nbytes
    expected = second @ first.sum(axis=1)
    np.testing.assert_allclose(engine.session().step(x=np.ones(30))["y"], expected, atol=1e-4)
