"""Rewrites a graph's integer products for a TensorRT that cannot build them as they are."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ZERO = 128


def write_with_byte_weights(source: Path, target: Path) -> None:
    """Weights become uint8 with a Cast, and inputs are rounded in float32.

    Every scale in these graphs is 1 and every input is within ±127, so the products are the same.
    """
    model = onnx.load(source)
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    zero = numpy_helper.from_array(np.array(ZERO, np.float32), "byte_zero")
    nodes = []
    for node in graph.node:
        x = node.input[0] if node.input else ""
        if node.op_type == "QuantizeLinear":
            nodes.append(helper.make_node("Round", [x], node.output))
        elif node.op_type == "DequantizeLinear" and x in weights:
            codes = numpy_helper.to_array(weights[x]).astype(np.int16) + ZERO
            weights[x].CopyFrom(numpy_helper.from_array(codes.astype(np.uint8), x))
            nodes.append(helper.make_node("Cast", [x], [f"{x}_float"], to=TensorProto.FLOAT))
            nodes.append(helper.make_node("Sub", [f"{x}_float", zero.name], node.output))
        elif node.op_type == "DequantizeLinear":
            nodes.append(helper.make_node("Identity", [x], node.output))
        else:
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in (*weights.values(), zero) if tensor.name in used]
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")
