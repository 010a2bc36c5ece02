"""The ATen operators that combine many values: sums, norms and products."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from edgessm.graph import node as ops
from edgessm.graph.node import Node, apply, reshape
from edgessm.graph.products import MIN_MATRIX_WEIGHTS, batched_linear
from edgessm.tracing.operators import (
    DEFINITIONS,
    RULES,
    Traced,
    UnsupportedError,
    permuted,
    real,
    rule,
)


def _axes(x: Traced, dim: int | Sequence[int] | None) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return sorted(x.axis(d) for d in dims)


def _reduced(op: Literal["sum", "amax"], x: Node, axes: Sequence[int]) -> Node:
    return fold(lambda partial, axis: ops.reduce(op, partial, axis), axes, x)


def _average(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    count = math.prod(map(x.extent, axes)) - correction
    return _reduced("sum", x, axes) * (1 / count if count else math.nan)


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


def _log_of_sum(a: Node, b: Node) -> Node:
    return apply("max", a, b) + apply("log1p", apply("exp", -abs(a - b)))


# How each cumulative operator joins its total and the next term.
CUMULATIVE: dict[str, Callable[[Node, Node], Node]] = {
    "cumsum": Node.__add__,
    "cumprod": Node.__mul__,
    "logcumsumexp": _log_of_sum,
}


def _cumulative(join: Callable[[Node, Node], Node], x: Traced, dim: int, dtype: Any = None) -> Node:
    axis = x.axis(dim)
    terms = [ops.take(real(x), axis, at, at + 1) for at in range(x.node.extent(axis))]
    return ops.concat(list(accumulate(terms, join)), axis)


RULES.update({name: partial(_cumulative, join) for name, join in CUMULATIVE.items()})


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
    if _is_weight(b):
        return _times_weights(a, b)
    if _is_weight(a):
        left, right = _transposed(b), _transposed(a)
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), columns, a.shape[-2])
        return _transposed(Traced(reshape(_times_weights(left, right), shape), shape)).node
    if columns == 1:
        return ops.reduce("sum", real(a) * reshape(real(b), [*batch, 1, inner]), -1)
    rows = reshape(real(a), [*a.shape, 1])
    return ops.reduce("sum", rows * reshape(real(b), [*batch, 1, inner, columns]), -2)


def _is_weight(x: Traced) -> bool:
    """Whether `x` holds constant matrices, large enough for the quantizer and `linear`."""
    return (
        x.node.op == "const" and len(x.shape) > 1 and math.prod(x.shape[-2:]) >= MIN_MATRIX_WEIGHTS
    )


def _transposed(x: Traced) -> Traced:
    order = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
    return Traced(permuted(real(x), x.shape, order), tuple(x.shape[axis] for axis in order))


def _times_weights(x: Traced, weights: Traced) -> Node:
    """[..., groups, rows, inputs] times constant [groups, inputs, outputs]."""
    matrices = real(weights).arg.reshape(-1, *weights.shape[-2:]).transpose(0, 2, 1)
    if len(matrices) == 1:
        return ops.linear(real(x), matrices[0])
    shape = (math.prod(x.shape[:-3]), *x.shape[-3:])
    y = batched_linear(permuted(real(x), shape, (0, 2, 1, 3)), matrices)
    return permuted(y, (shape[0], shape[2], *matrices.shape[:2]), (0, 2, 1, 3))


def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """By substitution, as the delta rule's chunks need."""
    if not left:
        return _solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if upper:
        flipped = a.flip(-2, -1), b.flip(-2)
        return _solve_triangular(*flipped, upper=False, unitriangular=unitriangular).flip(-2)
    rows = []
    for at in range(a.shape[-1]):
        rows.append(b[..., :1, :] if unitriangular else b[..., :1, :] / a[..., at, at, None, None])
        if at + 1 < a.shape[-1]:
            b = b[..., 1:, :] - a[..., at + 1 :, at, None] * rows[-1]
    return torch.cat(torch.broadcast_tensors(*rows), dim=-2)


DEFINITIONS.update(linalg_solve_triangular=_solve_triangular)
