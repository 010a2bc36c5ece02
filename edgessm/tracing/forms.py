"""What each operator does with a time axis: it leaves it alone, or has a form for streams.

A form takes an `Operation` and the operator's own arguments, of which at least one is `Timed`. It
returns a `Timed`, a node with no time axis, or a list of them. Most hand one event's steps to the
operator's ordinary rule. Whatever has no form is refused, so nothing across time can be dropped.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch.utils._pytree import tree_map

from edgessm.graph import node as ops
from edgessm.graph.node import Node, apply, reshape
from edgessm.graph.semantics import Shape
from edgessm.tracing import recurrent, sliding
from edgessm.tracing.blocks import Blocks
from edgessm.tracing.loops import moment
from edgessm.tracing.operators import ELEMENTWISE, Traced, UnsupportedError, permuted
from edgessm.tracing.recorder import apply_rule
from edgessm.tracing.reductions import CUMULATIVE
from edgessm.tracing.timeline import LOWEST, AcrossTimeError, Timed, Timeline

_COPIES = ("clone", "alias", "detach", "lift_fresh", "_to_copy", "copy", "fill", "zero")
_ATTENDS = "every step reads all the others, as in attention, which no state of fixed size holds"
_POOLS = (
    "its result is known only when the sequence ends, but earlier steps use it. LayerNorm, "
    "RMSNorm, BatchNorm and cumsum need no later step"
)


class Operation(NamedTuple):
    """One call of an operator."""

    name: str
    schema: Any
    shapes: list[Shape]  # of its results
    line: Timeline
    blocks: Blocks
    is_fixed: Callable[[int], bool]  # whether a slice of this many steps has them at any length

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def rule(self, *args: Any, **kwargs: Any) -> Any:
        """The ordinary rule, on one event's steps."""
        rows = tree_map(lambda x: x.rows if isinstance(x, Timed) else x, args, is_leaf=_is_tensor)
        return apply_rule(self.name, *rows, **kwargs)

    def moment(self, x: Timed, at: int) -> Node:
        reason = (
            _POOLS if at == x.count - 1 else "it picks a step that is not a fixed distance back"
        )
        return moment(x, at, self.blocks.recorder.fault(AcrossTimeError(reason)))


FORMS: dict[str, Callable[..., Any]] = {}
# For operators with a `dim`, where that is time. They take the operation, x, then all but `dim`.
_ACROSS_TIME: dict[str, Callable[..., Any]] = {}


def form(*names: str, table: dict[str, Any] = FORMS) -> Callable[[Any], Any]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def apply_form(op: Operation, *args: Any, **kwargs: Any) -> Any:
    if op.name in FORMS:
        return FORMS[op.name](op, *args, **kwargs)
    if op.name in ELEMENTWISE or op.name in _COPIES:
        return elementwise(op, *args, **kwargs)
    return _along_dims(op, *args, **kwargs)


def _is_tensor(x: object) -> bool:
    return isinstance(x, Traced | Timed)


def plain(line: Timeline, x: Timed) -> Timed:
    """`x` with time alone along its `dim`, as an operator across time needs it."""
    x = line.refined(x)
    if x.step_shape[x.dim] > 1:
        raise AcrossTimeError("it works along an axis in which time is mixed with another")
    return x


def met(line: Timeline, operands: Sequence[Any]) -> tuple[list[Any], Timed]:
    """Operands that broadcast, on one time axis: each as an event's steps, and that axis."""
    timed = [x for x in operands if isinstance(x, Timed)]
    if len({x.dim - len(x.shape) for x in timed}) > 1:
        raise AcrossTimeError(_ATTENDS)
    if len({x.count for x in timed}) > 1:
        operands = [line.refined(x) if isinstance(x, Timed) else x for x in operands]
    first = next(x for x in operands if isinstance(x, Timed))
    axis, rank = first.dim - len(first.shape), max(len(x.shape) for x in operands if _is_tensor(x))
    spans = [isinstance(x, Traced) and x.node.extent(axis) > 1 for x in operands]
    operands = [
        line.spread(x.constant("operand"), first) if spanning else x
        for x, spanning in zip(operands, spans, strict=True)
    ]
    timed = [x for x in operands if isinstance(x, Timed)]
    aligned = dict(zip(timed, line.aligned(timed), strict=True))

    def rows(x: Timed) -> Traced:
        shape = (x.steps, *[1] * (rank - len(x.shape)), *x.step_shape)
        return Traced(reshape(x.node, shape), shape, x.dtype)

    return [rows(aligned[x]) if isinstance(x, Timed) else x for x in operands], aligned[timed[0]]


def _broadcast(x: Timed, node: Node, shape: Shape) -> Timed:
    dim = x.dim + len(shape) - len(x.shape)
    step_shape = ops.resized(shape, dim - len(shape), shape[dim] // x.count)
    return x.like(ops.expand(node, (x.steps, *step_shape)), shape, dim=dim)


def elementwise(op: Operation, *args: Any, **kwargs: Any) -> Timed:
    operands, x = met(op.line, [*args, *kwargs.values()])
    given, named = operands[: len(args)], dict(zip(kwargs, operands[len(args) :], strict=True))
    if op.name == "copy":  # its target may be a constant, with no axis for the steps
        given[0] = given[0]._replace(shape=np.broadcast_shapes(given[0].shape, given[1].shape))
    return _broadcast(x, op.rule(*given, **named), op.shape)


@form("expand")
def _expand(op: Operation, x: Timed, *_: Any, **__: Any) -> Timed:
    rows = reshape(x.node, (x.steps, *[1] * (len(op.shape) - len(x.shape)), *x.step_shape))
    return _broadcast(x, rows, op.shape)


@form("repeat")
def _repeat(op: Operation, x: Timed, repeats: Sequence[int]) -> Timed:
    x = _reshape(op._replace(shapes=[(*[1] * (len(repeats) - len(x.shape)), *x.shape)]), x)
    return x.like(op.rule(x, [1, *repeats]), op.shape)


@form("view", "_unsafe_view", "squeeze", "unsqueeze")
def _reshape(op: Operation, x: Timed, *options: Any) -> Timed:
    """Time stays where it is in row-major order. A cut within it changes the rate."""
    op.rule(x, *options) if options else None
    span, shape = x.stride * x.count, op.shape
    dim = max(at for at in range(len(shape)) if math.prod(shape[at:]) >= span)
    stride = math.prod(shape[dim + 1 :])
    if math.prod(shape[dim:]) % span or span % stride:
        raise AcrossTimeError("it mixes time with another axis")
    if x.stride % stride == 0:
        y = x.like(x.node, shape, dim=dim, inner=x.stride // stride)
        return y if x.head is None else y.like(y.node, head=x.head.reshape(-1, *y.step_shape))
    return op.line.regrouped(x, shape, dim, span // stride)


@form("permute")
def _permute(op: Operation, x: Timed, dims: Sequence[int]) -> Timed:
    order = [dim % len(x.shape) for dim in dims]
    node = permuted(x.node, x.rows.shape, [0, *(dim + 1 for dim in order)])
    return x.like(node, op.shape, dim=order.index(x.dim))


@form("transpose", "t")
def _transpose(op: Operation, x: Timed, first: int = 0, second: int = -1) -> Timed:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return _permute(op, x, order)


def _along_dims(op: Operation, *args: Any, **kwargs: Any) -> Any:
    """An operator with a `dim` or `dims`. Without one, `sum` and its like take every axis."""
    x, parameters = args[0], op.schema.arguments if op.schema else []
    at = next((at for at, p in enumerate(parameters) if p.name in ("dim", "dims")), None)
    if not isinstance(x, Timed) or (at is None and op.name not in _ACROSS_TIME):
        raise UnsupportedError("there is no rule for it")
    at = at or 1
    given = [*args, *(p.default_value for p in parameters[len(args) : at + 1]), None][
        : max(len(args), at + 1)
    ]
    listed = [given[at]] if isinstance(given[at], int) else given[at] or range(len(x.shape))
    dims = [dim % len(x.shape) - len(x.shape) for dim in listed]
    if (time := x.dim - len(x.shape)) in dims:
        if op.name not in _ACROSS_TIME:
            raise AcrossTimeError("along time, its result at a step depends on later steps")
        x = plain(op.line, x)
        if others := [dim for dim in dims if dim != time]:
            shape = [1 if at - len(x.shape) in others else n for at, n in enumerate(x.shape)]
            x = x.like(apply_rule(_REDUCED_BY.get(op.name, op.name), x.rows, others), shape)
        return _ACROSS_TIME[op.name](op, x, *given[1:at], *given[at + 1 :])
    given[at] = dims[0] if isinstance(given[at], int) else dims
    nodes = op.rule(*given, **kwargs)
    dim = x.dim - (len(op.shape) < len(x.shape)) * sum(dim < time for dim in dims)
    pairs = zip([nodes] if isinstance(nodes, Node) else nodes, op.shapes, strict=True)
    return [x.like(node, shape, dim=dim) for node, shape in pairs]


_REDUCED_BY = {"max": "amax", "min": "amin"}


@form("sum", "mean", "amax", "amin", "max", "min", table=_ACROSS_TIME)
def _pool(op: Operation, x: Timed, *_: Any) -> list[Node | None]:
    earlier = set(op.line.slots)
    if op.name == "mean":
        course = op.blocks.running_mean(x)
    elif op.name == "sum":
        course = op.line.running(x, Node.__add__, 0)
    else:
        extreme = op.name.removeprefix("a")
        course = op.line.running(
            x, partial(apply, extreme), LOWEST if extreme == "max" else -LOWEST
        )
    op.line.pools |= op.line.slots.keys() - earlier
    return [op.moment(course, x.count - 1), None][: len(op.shapes)]


@form(*CUMULATIVE, table=_ACROSS_TIME)
def _cumulate(op: Operation, x: Timed) -> Timed:
    start = {"cumsum": 0, "cumprod": 1, "logcumsumexp": LOWEST}[op.name]
    return op.line.running(x, CUMULATIVE[op.name], start)


@form("select", table=_ACROSS_TIME)
def _select(op: Operation, x: Timed, index: int) -> Node:
    return op.moment(x, index % x.count)


@form("slice", table=_ACROSS_TIME)
def _slice(
    op: Operation, x: Timed, start: int | None = None, stop: int | None = None, step: int = 1
) -> Timed | Node:
    op.line.require_steps(x, max(abs(start or 0), -(stop or 0)))
    kept = range(x.count)[start:stop]
    if len(kept) == x.count and step == 1:
        return x
    if len(kept) == 1 or (len(kept) < x.steps * op.line.events and op.is_fixed(len(kept))):
        moments = [reshape(op.moment(x, at), x.step_shape) for at in kept[::step]]
        return ops.concat(moments, x.dim - len(x.shape)) if kept else ops.const(np.zeros(op.shape))
    op.line.require_steps(x, x.count - len(kept) + 2)
    x = op.line.cut(x, kept.start, len(kept))
    if step == 1:
        return x
    rows, axis = op.line.windows(op.line.extended(x), 1, step)
    return axis.like(ops.take(rows.node, x.axis, 0, None, step))


@form(
    "split",
    "split_with_sizes",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "unbind",
    table=_ACROSS_TIME,
)
def _split(op: Operation, x: Timed, *_: Any) -> list[Timed | Node]:
    sizes = [math.prod(shape) // math.prod(x.step_shape) for shape in op.shapes]
    parts = zip(op.shapes, pairwise(accumulate(sizes, initial=0)), strict=True)
    return [_slice(op._replace(shapes=[shape]), x, *bounds) for shape, bounds in parts]


@form("unfold")
def _unfold(op: Operation, x: Timed, dim: int, size: int, step: int) -> Timed:
    if dim % len(x.shape) != x.dim:
        return x.like(op.rule(x, dim % len(x.shape) + 1, size, step), op.shape)
    x = plain(op.line, x)
    rows, axis = op.line.windows(op.line.extended(x) if size > 1 else x, size, step)
    return axis.like(op.rule(rows, 0, size, step), op.shape)


@form("constant_pad_nd")
def _pad(op: Operation, x: Timed, widths: Sequence[int], value: float = 0) -> Timed:
    at, widths = 2 * (len(x.shape) - 1 - x.dim), list(widths)
    before, after = widths[at : at + 2] or (0, 0)
    if not (before or after):
        return x.like(op.rule(x, widths, value), op.shape)
    x, widths[at : at + 2] = plain(op.line, x), (0, 0)
    x = op.line.cut(x, max(-before, 0), x.count + min(before, 0) + min(after, 0))
    x = op.line.padded(x, max(before, 0), max(after, 0), value)
    return x.like(op.rule(x, widths, value), op.shape)


@form("cat")
def _cat(op: Operation, parts: Sequence[Timed | Traced], dim: int = 0) -> Timed:
    parts, dim = [part for part in parts if math.prod(part.shape)], dim % len(op.shape)
    at, x = next((at, x) for at, x in enumerate(parts) if isinstance(x, Timed))
    if dim != x.dim:
        operands, x = met(op.line, parts)
        shapes = [(x.steps, *part.shape[-len(op.shape) :]) for part in operands]
        rows = [Traced(ops.expand(y.node, n), n) for y, n in zip(operands, shapes, strict=True)]
        return x.like(apply_rule("cat", rows, dim + 1), op.shape)
    if sum(isinstance(part, Timed) for part in parts) > 1:
        raise AcrossTimeError("it puts one sequence after another")
    x = plain(op.line, x)
    margins = [
        np.concatenate([np.zeros((0, *x.step_shape)), *(_by_step(part, x) for part in side)])
        for side in (parts[:at], parts[at + 1 :])
    ]
    return op.line.extended(x, *margins)


def _by_step(part: Any, x: Timed) -> np.ndarray:
    return np.moveaxis(part.constant("padding"), x.dim, 0).reshape(-1, *x.step_shape)


@form("stack")
def _stack(op: Operation, parts: Sequence[Timed | Traced], dim: int = 0) -> Timed:
    shape = ops.resized(op.shape, dim % len(op.shape) - len(op.shape), 1)
    single = op._replace(shapes=[shape])
    wider = [
        _reshape(single, x) if isinstance(x, Timed) else Traced(reshape(x.node, shape), shape)
        for x in parts
    ]
    return _cat(op, wider, dim)


@form("index")
def _index(op: Operation, x: Timed | Traced, indices: Sequence[Any]) -> Timed:
    if isinstance(x, Traced):
        return _embedding(op, x, indices[-1]) if len(indices) == 1 else op.rule(x, indices)
    if x.dim < len(indices) and indices[x.dim] is not None:
        raise AcrossTimeError("it picks steps by their positions")
    dim = x.dim + (x.dim >= len(indices)) * (len(op.shape) - len(x.shape))
    return x.like(op.rule(x, [None, *indices]), op.shape, dim=dim)


@form("index_select")
def _index_select(op: Operation, x: Timed | Traced, dim: int, positions: Any) -> Any:
    if isinstance(x, Traced) and dim == 0:
        return _embedding(op, x, positions)
    return _along_dims(op, x, dim, positions)


@form("embedding")
def _embedding(op: Operation, table: Any, ids: Any, *_: Any) -> Timed:
    if not isinstance(ids, Timed):
        raise AcrossTimeError("it picks steps by their positions")
    return ids.like(op._replace(name="embedding").rule(table, ids), op.shape)


@form("native_layer_norm")
def _layer_norm(op: Operation, x: Timed, shape: Sequence[int], *options: Any) -> list[Timed]:
    if not isinstance(x, Timed) or x.dim >= len(x.shape) - len(shape):
        raise AcrossTimeError(_POOLS)
    return [x.like(*pair) for pair in zip(op.rule(x, shape, *options), op.shapes, strict=True)]


def _as_batch(x: Timed) -> Traced:
    """Where time is within the first axis, an event's steps are further rows of the batch."""
    shape = (x.steps * x.step_shape[0], *x.shape[1:])
    return Traced(reshape(x.node, shape), shape, x.dtype)


@form("native_group_norm")
def _group_norm(
    op: Operation, x: Timed, weight: Any, bias: Any, _: int, *sizes: Any
) -> list[Timed]:
    if not isinstance(x, Timed) or x.dim:
        raise AcrossTimeError(_POOLS)
    nodes = op.rule(_as_batch(x), weight, bias, _as_batch(x).shape[0], *sizes)
    return [x.like(*pair) for pair in zip(nodes, op.shapes, strict=True)]


@form("convolution")
def _convolution(op: Operation, x: Timed, weight: Any, bias: Any, *options: Any) -> Timed:
    if isinstance(weight, Timed) or isinstance(bias, Timed):
        raise UnsupportedError("its kernel depends on the event")
    if x.dim == 1:
        raise AcrossTimeError("it takes the steps of the sequence for channels")
    if x.dim == 0:
        return x.like(op.rule(_as_batch(x), weight, bias, *options), op.shape)
    return sliding.convolution_over_time(
        op.line, plain(op.line, x), op.shape, weight, bias, *options
    )


@form("mm", "bmm", "mv", "dot")
def _product(op: Operation, a: Timed | Traced, b: Timed | Traced) -> Timed:
    from_end = [x.dim - len(x.shape) if isinstance(x, Timed) else None for x in (a, b)]
    if from_end[0] == -1 or from_end[1] == -min(len(b.shape), 2) or from_end == [-2, -1]:
        raise AcrossTimeError(_ATTENDS)
    if -3 in from_end:  # time is within the batch of matrices
        (left, right), x = met(op.line, [a, b])
        left, right = (y._replace(shape=(1, *y.shape)[-4:]) for y in (left, right))
        return _broadcast(x, op.rule(left, right), op.shape)
    x = a if isinstance(a, Timed) else b
    assert isinstance(x, Timed)
    return x.like(op.rule(a, b), op.shape)


@form("addmm")
def _add_product(
    op: Operation, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1
) -> Timed:
    if isinstance(a, Timed) or isinstance(b, Timed):
        product = _product(op._replace(name="mm"), a, b)
    else:
        product = Traced(apply_rule("mm", a, b), op.shape)
    (left, right), x = met(op.line, [product, bias])
    return _broadcast(x, left.node * alpha + ops.as_float(right.node) * beta, op.shape)


@form(*recurrent.CELLS)
def _recurrent(op: Operation, x: Timed | Traced, *options: Any) -> list[Timed | Node]:
    stack = recurrent.Stack(*options)
    if not isinstance(x, Timed) or x.dim == 2:
        raise AcrossTimeError("it takes the steps of the sequence for features or for state")
    if x.dim == stack.batch_first:
        y, *courses = recurrent.over_time(op.line, op.name, plain(op.line, x), stack)
        return [y, *(op.moment(course, y.count - 1) for course in courses)]
    # Each step is a further row of the batch, and the layer runs along another axis.
    x = (
        _permute(op._replace(shapes=[(x.shape[1], x.shape[0], x.shape[2])]), x, (1, 0, 2))
        if x.dim
        else x
    )
    state = [_batch_of_states(op.line, h, x) for h in stack.initial]
    stack = stack._replace(hx=state, batch_first=True)
    y, *finals = apply_rule(op.name, _as_batch(x), *stack)
    result = x.like(y, (*x.shape[:2], y.extent(-1)))
    results: list[Timed | Node] = [result if options[-1] else _permute(op, result, (1, 0, 2))]
    for final, shape in zip(finals, op.shapes[1:], strict=True):
        by_step = permuted(final, (shape[0], x.steps, final.size // shape[0] // x.steps), (1, 0, 2))
        results.append(x.like(by_step, shape, dim=1))
    return results


def _batch_of_states(line: Timeline, h: Timed | Traced, x: Timed) -> Traced:
    """Initial states [layers, batch, size] for `_as_batch(x)`."""
    like = x.like(
        ops.const(np.zeros((x.steps, h.shape[0], x.step_shape[0], h.shape[2]))), h.shape, dim=1
    )
    (rows, _), axis = met(line, [h, like])
    if axis.lag != x.lag:
        raise UnsupportedError("its initial state looks further ahead than its input")
    node = permuted(ops.expand(rows.node, like.rows.shape), like.rows.shape, (1, 0, 2, 3))
    shape = (h.shape[0], x.steps * x.step_shape[0], h.shape[2])
    return Traced(reshape(node, shape), shape)
