"""Where TensorRT 10's reading of an ONNX graph departs from the standard."""

import onnx
from onnx import TensorProto, helper, numpy_helper


def as_tensorrt_reads(model):
    """A missing DequantizeLinear axis is 0, and integers are divided in float32.

    The first is in onnx-tensorrt's parser. NVIDIA/TensorRT#4702 shows the second for Mod, and Div
    is assumed to be no better.
    """
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        second = constants.get(node.input[1]) if len(node.input) > 1 else None
        if node.op_type == "DequantizeLinear":
            assert (numpy_helper.to_array(second) > 0).all()
            if all(attribute.name != "axis" for attribute in node.attribute):
                node.attribute.append(helper.make_attribute("axis", 0))
        divides = node.op_type in ("Mod", "Div") and second is not None
        nodes += _in_floats(node) if divides and second.data_type == TensorProto.INT32 else [node]
    read = onnx.ModelProto()
    read.CopyFrom(model)
    read.graph.ClearField("node")
    read.graph.node.extend(nodes)
    return read


def _in_floats(node):
    (x, divisor), (result,), nodes = node.input, node.output, []

    def add(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{result}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    quotient = add("Div", *(add("Cast", name, to=TensorProto.FLOAT) for name in (x, divisor)))
    if node.op_type == "Div":
        add("Cast", quotient, to=TensorProto.INT32)
    else:
        add(
            "Sub", x, add("Mul", add("Cast", add("Floor", quotient), to=TensorProto.INT32), divisor)
        )
    nodes[-1].output[0] = result
    return nodes
