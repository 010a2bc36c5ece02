"""The ATen operators that combine many values: sums, norms and products."""

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from edgessm.graph import node as ops
from edgessm.graph.node import Node, apply, reshape
from edgessm.tracing.operators import RULES, Traced, UnsupportedError, real, rule


def _axes(x: Traced, dim: int | Sequence[int] | None) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return sorted(x.axis(d) for d in dims)


def _reduced(op: Literal["sum", "amax"], x: Node, axes: Sequence[int]) -> Node:
    return fold(lambda partial, axis: ops.reduce(op, partial, axis), axes, x)


def _average(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    return _reduced("sum", x, axes) * (1 / (math.prod(map(x.extent, axes)) - correction))


RULES.update(
    sum=lambda x, dim=None, keepdim=False, dtype=None: _reduced("sum", real(x), _axes(x, dim)),
    mean=lambda x, dim=None, keepdim=False, dtype=None: _average(real(x), _axes(x, dim)),
    amax=lambda x, dim=None, keepdim=False: _reduced("amax", real(x), _axes(x, dim)),
    amin=lambda x, dim=None, keepdim=False: -_reduced("amax", -real(x), _axes(x, dim)),
)


def _extreme(sign: int) -> Callable[..., Node | list[Node]]:
    """`max` or `min`: along one axis they also give the first position, as a float."""

    def build(x: Traced, dim: int | None = None, keepdim: bool = False) -> Node | list[Node]:
        signed = real(x) * sign
        best = _reduced("amax", signed, _axes(x, dim))
        if dim is None:
            return best * sign
        axis = x.axis(dim)
        count = signed.extent(axis)
        positions = np.arange(count).reshape(count, *[1] * (-axis - 1))
        first = -ops.reduce("amax", apply("if_equal", signed, best, -positions, -count), axis)
        return [best * sign, first]

    return build


def _position(sign: int) -> Callable[..., Node]:
    def build(x: Traced, dim: int | None = None, keepdim: bool = False) -> Node:
        if dim is None:
            x, dim = Traced(reshape(x.node, [x.node.size]), (x.node.size,)), 0
        found = _extreme(sign)(x, dim)
        assert isinstance(found, list)
        return found[1]

    return build


RULES.update(max=_extreme(1), min=_extreme(-1), argmax=_position(1), argmin=_position(-1))


@rule("cumsum")
def cumulative_sum(x: Traced, dim: int, dtype: Any = None) -> Node:
    axis = x.axis(dim)
    terms = [ops.take(real(x), axis, at, at + 1) for at in range(x.node.extent(axis))]
    return ops.concat(list(accumulate(terms)), axis)


@rule("var")
def variance(x: Traced, dim: Any = None, correction: float | None = None, **_: Any) -> Node:
    centred = real(x) - _average(real(x), _axes(x, dim))
    return _average(centred * centred, _axes(x, dim), 1 if correction is None else correction)


@rule("linalg_vector_norm")
def vector_norm(x: Traced, order: float = 2, dim: Any = None, *_: Any, **__: Any) -> Node:
    if order == 1:
        return _reduced("sum", abs(real(x)), _axes(x, dim))
    if order != 2:
        raise UnsupportedError("only the norms of order 1 and 2 are supported")
    return apply("sqrt", _reduced("sum", real(x) * real(x), _axes(x, dim)))


@rule("native_layer_norm")
def layer_norm(
    x: Traced, shape: Sequence[int], weight: Traced | None, bias: Traced | None, eps: float
) -> list[Node]:
    axes = range(-len(shape), 0)
    mean = _average(real(x), axes)
    centred = real(x) - mean
    inverse = 1 / apply("sqrt", _average(centred * centred, axes) + eps)
    return [centred * inverse * real(weight or 1) + real(bias or 0), mean, inverse]


@rule("native_group_norm")
def group_norm(x: Traced, weight: Traced | None, bias: Traced | None, *sizes: Any) -> list[Node]:
    batch, channels, rest, groups, eps = sizes
    shape = (batch, groups, channels // groups * rest)
    grouped = Traced(reshape(real(x), shape), shape)
    normed, *statistics = layer_norm(grouped, shape[-1:], None, None, eps)
    scale, shift = (reshape(y, [y.size, 1]) for y in (real(weight or 1), real(bias or 0)))
    return [reshape(normed, [batch, channels, rest]) * scale + shift, *statistics]


@rule("addmm")
def add_product(bias: Traced, a: Traced, b: Traced, beta: float = 1, alpha: float = 1) -> Node:
    return product(a, b) * alpha + real(bias) * beta


@rule("mm", "bmm", "mv", "dot")
def product(a: Traced, b: Traced) -> Node:
    inner = a.shape[-1]
    *batch, _, columns = b.shape if len(b.shape) > 1 else (inner, 1)
    if math.prod(batch) == 1 and b.node.op == "const":
        return ops.linear(real(a), real(b).arg.reshape(inner, columns).T)
    if math.prod(batch) == columns == 1 and a.node.op == "const":
        return ops.linear(reshape(real(b), [inner]), real(a).arg.reshape(-1, inner))
    if columns == 1:
        return ops.reduce("sum", real(a) * reshape(real(b), [*batch, 1, inner]), -1)
    left = reshape(real(a), [*a.shape, 1])
    return ops.reduce("sum", left * reshape(real(b), [*batch, 1, inner, columns]), -2)


@rule("convolution")
def convolution(x: Traced, weight: Traced, bias: Traced | None, *options: Any) -> Node:
    stride, padding, dilation, transposed, _, groups = options
    if transposed or len(x.shape) != 3:
        raise UnsupportedError("only plain one-dimensional convolutions are supported")
    kernel = weight.constant("kernel")
    outputs, inputs, taps = kernel.shape
    margin = ops.const(np.zeros((x.shape[0], padding[0], x.shape[1])))
    padded = ops.concat([margin, ops.transpose(real(x), [-3, -1, -2]), margin], -2)
    starts = padded.extent(-2) - dilation[0] * (taps - 1)
    total = real(bias or 0)
    for tap in range(taps):
        rows = ops.take(padded, -2, tap * dilation[0], tap * dilation[0] + starts, stride[0])
        if inputs == 1 and outputs == groups:
            total += rows * kernel[:, 0, tap]
            continue
        parts = [
            ops.linear(ops.take(rows, -1, group * inputs, (group + 1) * inputs), block)
            for group, block in enumerate(np.split(kernel[:, :, tap], groups))
        ]
        total += ops.concat(parts, -1)
    return ops.transpose(total, [-3, -1, -2])
