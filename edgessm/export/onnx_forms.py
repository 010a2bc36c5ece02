"""Rewrites a graph into fewer nodes for a runtime that pays for each one it dispatches."""

import numpy as np

from edgessm.graph import Entry, Node
from edgessm.quant.matrices import LARGEST_CODE


def with_fewer_nodes(entry: Entry) -> Entry:
    """The result may hold `rms_norm` and `linear_scaled`, which only the ONNX writer knows."""
    return entry.unmarked().rewrite(lambda node: _without_reciprocal(_with_scales_inside(node)))


def _with_scales_inside(node: Node) -> Node:
    """Constant factors on both sides of an integer product become the scales of its Q and DQ."""
    if node.op != "mul" or node.inputs[0].op != "linear_int8":
        return node
    product, scales = node.inputs
    steps, codes = product.inputs
    if scales.op != "const" or scales.shape != product.shape[-1:] or steps.op != "mul":
        return node
    x, ratio = steps.inputs
    if ratio.op != "div" or not ratio.inputs[0].equals(LARGEST_CODE):
        return node
    inputs = (x / ratio.inputs[1], codes, scales * LARGEST_CODE)
    return Node("linear_scaled", inputs, node.shape, node.dtype, product.arg)


def _without_reciprocal(node: Node) -> Node:
    if node.op != "mul" or node.inputs[1].op != "div" or not node.inputs[1].inputs[0].equals(1):
        return node
    x, divisor = node.inputs[0], node.inputs[1].inputs[1]
    if (eps := _rms_epsilon(x, divisor)) is not None:
        return Node("rms_norm", (x,), x.shape, x.dtype, eps)
    return x / divisor


def _rms_epsilon(x: Node, divisor: Node) -> float | None:
    """ε, if the divisor is sqrt(mean(x²) + ε) along the last axis."""
    chain = [divisor]
    for op in ("sqrt", "add", "mul", "sum"):
        if chain[-1].op != op:
            return None
        chain.append(chain[-1].inputs[0])
    _, shifted, mean, total, square = chain
    eps, share = shifted.inputs[1], mean.inputs[1]
    is_mean = total.arg == -1 and share.equals(float(np.float32(1 / x.extent(-1))))
    if is_mean and square.op == "mul" and square.inputs == (x, x) and eps.op == "const":
        return None if eps.shape else float(eps.arg)
    return None
