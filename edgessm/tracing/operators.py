"""ATen operators as graph nodes.

A rule takes the operator's own arguments, with each tensor as a `Traced`, and returns a node in
any shape of the right size. Booleans are the floats 0 and 1.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold
from typing import Any, Literal, NamedTuple

import numpy as np

from edgessm.graph import node as ops
from edgessm.graph.node import Node, apply, as_float, reshape


class UnsupportedError(Exception):
    """An operator is used in a way that has no rule."""


class Traced(NamedTuple):
    """A tensor of the running module: its node, and the shape that the module sees."""

    node: Node
    shape: tuple[int, ...]

    def axis(self, dim: int) -> int:
        return dim - max(len(self.shape), 1) if dim >= 0 else dim

    def constant(self, what: str) -> np.ndarray:
        if self.node.op != "const":
            raise UnsupportedError(f"its {what} depends on the event")
        return self.node.arg.reshape(self.shape)


Value = Traced | float
RULES: dict[str, Callable[..., Node | Sequence[Node]]] = {}


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def real(x: Value) -> Node:
    return as_float(x.node) if isinstance(x, Traced) else ops.const(x)


def _elementwise(op: str) -> Callable[..., Node]:
    return lambda *operands: apply(op, *map(real, operands))


def _arithmetic(op: str) -> Callable[..., Node]:
    """Ids stay integers through sums and products, so that they can still index a table."""

    def build(a: Value, b: Value, alpha: float = 1) -> Node:
        nodes = [x.node if isinstance(x, Traced) else x for x in (a, b)]
        if not all(x.dtype == "int32" if isinstance(x, Node) else type(x) is int for x in nodes):
            nodes = [real(a), real(b)]
        return apply(op, nodes[0], nodes[1] * alpha)

    return build


def _comparison(op: str, swap: bool, holds: float) -> Callable[..., Node]:
    return lambda a, b: apply(op, *map(real, (b, a) if swap else (a, b)), holds, 1 - holds)


for _name in ("abs", "sqrt", "round", "floor", "exp", "expm1", "log", "log1p", "sin", "cos"):
    RULES[_name] = _elementwise(_name)
RULES.update(
    add=_arithmetic("add"),
    sub=_arithmetic("sub"),
    mul=_arithmetic("mul"),
    tanh=_elementwise("tanh"),
    erf=_elementwise("erf"),
    sigmoid=_elementwise("sigmoid"),
    maximum=_elementwise("max"),
    minimum=_elementwise("min"),
    clamp_min=_elementwise("max"),
    clamp_max=_elementwise("min"),
    logical_or=lambda a, b: apply("if_equal", abs(real(a)) + abs(real(b)), 0, 0, 1),
    logical_and=lambda a, b: apply("if_equal", apply("min", abs(real(a)), abs(real(b))), 0, 0, 1),
    logical_not=lambda x: apply("if_equal", real(x), 0, 1, 0),
    lt=_comparison("if_less", swap=False, holds=1),
    gt=_comparison("if_less", swap=True, holds=1),
    ge=_comparison("if_less", swap=False, holds=0),
    le=_comparison("if_less", swap=True, holds=0),
    eq=_comparison("if_equal", swap=False, holds=1),
    ne=_comparison("if_equal", swap=False, holds=0),
    rsub=lambda a, b, alpha=1: real(b) - real(a) * alpha,
    neg=lambda x: -x.node,
    reciprocal=lambda x: 1 / real(x),
    rsqrt=lambda x: 1 / apply("sqrt", real(x)),
    exp2=lambda x: apply("exp", real(x) * math.log(2)),
    log2=lambda x: apply("log", real(x)) * (1 / math.log(2)),
    log10=lambda x: apply("log", real(x)) * (1 / math.log(10)),
    ceil=lambda x: -apply("floor", -real(x)),
    sign=lambda x: apply("if_less", 0, real(x), 1, apply("if_less", real(x), 0, -1, 0)),
    relu=lambda x: apply("max", real(x), 0),
    leaky_relu=lambda x, slope=0.01: apply("if_less", real(x), 0, real(x) * slope, real(x)),
    silu=lambda x: real(x) * apply("sigmoid", real(x)),
    masked_fill=lambda x, mask, value: where(mask, value, x),
    lerp=lambda a, b, weight: real(a) + real(weight) * (real(b) - real(a)),
    remainder=lambda a, b: real(a) - real(b) * apply("floor", real(a) / real(b)),
    addcmul=lambda x, a, b, value=1: real(x) + real(a) * real(b) * value,
)


@rule("div")
def divide(a: Value, b: Value, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc":
        raise UnsupportedError("it rounds towards zero")
    quotient = real(a) / real(b)
    return apply("floor", quotient) if rounding_mode else quotient


@rule("pow")
def power(base: Value, exponent: Value) -> Node:
    x = real(base)
    if isinstance(exponent, Traced) or exponent * 2 % 1 or abs(exponent) > 8:
        return apply("exp", apply("log", x) * real(exponent))
    factors = [x] * int(abs(exponent)) + [apply("sqrt", x)] * (exponent % 1 != 0)
    product = fold(Node.__mul__, factors, ops.const(1))
    return 1 / product if exponent < 0 else ops.expand(product, x.shape)


@rule("clamp", "hardtanh")
def clamp(x: Traced, min: Value | None = None, max: Value | None = None) -> Node:
    raised = real(x) if min is None else apply("max", real(x), real(min))
    return raised if max is None else apply("min", raised, real(max))


@rule("where")
def where(condition: Traced, yes: Value, no: Value) -> Node:
    test = real(condition)
    if test.op in ("if_less", "if_equal"):
        a, b, when_true, when_false = test.inputs
        if when_true.equals(1) and when_false.equals(0):
            return apply(test.op, a, b, real(yes), real(no))
    return apply("if_equal", test, 0, real(no), real(yes))


@rule("softplus")
def softplus(x: Traced, beta: float = 1, threshold: float = 20) -> Node:
    smooth = apply("softplus", real(x) * beta) / beta
    if threshold >= 17:  # from here on, float32 cannot tell softplus from its argument
        return smooth
    return apply("if_less", threshold, real(x) * beta, real(x), smooth)


@rule("gelu")
def gelu(value: Traced, approximate: str = "none") -> Node:
    x = real(value)
    if approximate == "tanh":
        gate = apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = apply("erf", x * math.sqrt(0.5))
    return x * (gate * 0.5 + 0.5)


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


@rule("var")
def variance(x: Traced, dim: Any = None, correction: float | None = None, **_: Any) -> Node:
    centred = real(x) - _average(real(x), _axes(x, dim))
    return _average(centred * centred, _axes(x, dim), 1 if correction is None else correction)


@rule("linalg_vector_norm")
def vector_norm(x: Traced, order: float = 2, dim: Any = None, *_: Any, **__: Any) -> Node:
    if order != 2:
        raise UnsupportedError("only the Euclidean norm is supported")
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
