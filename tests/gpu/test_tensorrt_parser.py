"""The ONNX graphs mean the same to TensorRT 10 as to the standard."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from edgessm.bundle.formats import MatrixFormat
from edgessm.export.onnx import write_onnx
from edgessm.graph import Entry, GraphSlot
from edgessm.graph import node as ops
from edgessm.quant.matrices import Matrix
from tests.gpu.emulation.parser import as_tensorrt_reads


def both_readings(entry, slots, path, inputs):
    write_onnx(entry, slots, path)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for model in (onnx.load(path), as_tensorrt_reads(onnx.load(path))):
        yield ort.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def test_every_attribute_is_written(int8_bundle):
    for node in onnx.load(int8_bundle / "step.onnx").graph.node:
        specified = onnx.defs.get_schema(node.op_type, 17).attributes
        assert {attribute.name for attribute in node.attribute} == set(specified), node.op_type


@pytest.mark.parametrize("outputs", [16, 5])
def test_each_output_of_a_matrix_gets_its_own_scale(outputs, tmp_path):
    rng = np.random.default_rng(0)
    weights = (rng.standard_normal((outputs, 16)) * 2.0 ** np.c_[:outputs]).astype(np.float32)
    x, values = ops.leaf("input", "x", [16], "float32"), rng.standard_normal((1, 16), np.float32)
    y = Matrix("dense", weights).product(x, MatrixFormat(8, 8))
    entry = Entry({"x": x}, {"y": y}, {"y": (outputs,)}, {})
    for (actual,) in both_readings(entry, {}, tmp_path / "step.onnx", {"x": values}):
        assert (abs(actual - values @ weights.T) < 0.2 * 2.0 ** np.arange(outputs)).all()


@pytest.mark.parametrize("bits", [1, 6, 7, 15, 16, 24, 28, 31])
def test_shifts_are_exact_for_large_integers(bits, tmp_path):
    rng = np.random.default_rng(bits)
    multiples = np.r_[0, 2**31, rng.integers(0, 2**32, 30) >> bits << bits]
    values = (multiples[:, None] + np.arange(-130, 131)).astype(np.int32).reshape(1, -1)
    slot = GraphSlot("count", "counter", np.zeros(values.size, np.int32), "int32")
    entry = Entry({}, {}, {}, {"count": ops.apply("shift_right", slot.read(), bits)})
    inputs = {"state.count": values}
    for (actual,) in both_readings(entry, {"count": slot}, tmp_path / "step.onnx", inputs):
        np.testing.assert_array_equal(actual, values >> bits)
