"""From graph nodes to statements, each in loops of its own. Views become strides."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from edgessm.graph import Entry, Node, Slot
from edgessm.graph.semantics import VIEWS, Shape
from edgessm.kernels.branches import Branch, branches
from edgessm.kernels.loops import Access, Buffer, Operand, Routine, Space, Statement, padded

FOLD_START = {"sum": np.float32(0), "amax": np.float32(-np.inf)}


@dataclass(frozen=True)
class View:
    """A tensor in a buffer. Like a node's, its axes count from the end."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(buffer: Buffer, shape: Shape) -> "View":
        return View(buffer, shape, tuple(math.prod(shape[at + 1 :]) for at in range(len(shape))))

    def stride(self, axis: int) -> int:
        return self.strides[axis] if -axis <= len(self.shape) and self.shape[axis] > 1 else 0

    def broadcast(self, shape: Shape) -> "View":
        return replace(self, shape=shape, strides=tuple(map(self.stride, range(-len(shape), 0))))

    def sliced(self, axis: int, start: int, shape: Shape, step: int = 1) -> "View":
        strides = [self.stride(at) * (step if at == axis else 1) for at in range(-len(shape), 0)]
        return View(self.buffer, shape, tuple(strides), self.offset + start * self.stride(axis))

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in another shape, if strides can say so."""
        runs = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] > 1]
        strides: list[int] = []
        left, stride = 1, 0  # what remains of the innermost evenly spaced run
        for extent in reversed(shape):
            while left % extent:
                run_extent, run_stride = runs.pop()
                if left == 1:
                    stride = run_stride
                elif run_stride != stride * left:
                    return None
                left *= run_extent
            strides.insert(0, stride)
            left, stride = left // extent, stride * extent
        return replace(self, shape=shape, strides=tuple(strides))


def lower(entry: Entry, slots: dict[str, Slot]) -> list[Statement | Routine]:
    return _Lowering(entry, slots).steps


class _Lowering:
    def __init__(self, entry: Entry, slots: dict[str, Slot]) -> None:
        self.steps: list[Statement | Routine] = []
        self.views: dict[Node, View] = {}
        self.state = {
            name: Buffer("state", slot.storage, slot.initial.size, name)
            for name, slot in slots.items()
        }
        nodes = entry.nodes()
        results = [*entry.outputs.values(), *entry.writes.values()]
        self.uses = Counter([*results, *(x for node in nodes for x in node.inputs)])
        self.absorbed = {product for node in nodes if (product := self._product_in(node))}
        self.flags: dict[Branch, Buffer] = {}
        branch_of = branches(entry)
        for node in nodes:
            self.origin = node.origin
            if node not in self.absorbed:
                self._lower_in(branch_of.get(node), node)
        for name, node in entry.outputs.items():
            self.origin = node.origin
            view = self.views[node]
            if node.op == "concat" and self.uses[node] == 1:  # its parts go straight there
                view.buffer.space, view.buffer.name = "output", name
            else:
                self._copy(view, Buffer("output", "float32", node.size, name))
        self._write_slots(entry.writes)

    def _lower_in(self, branch: Branch | None, node: Node) -> None:
        if branch and branch not in self.flags:
            taken = branch.taken()
            self.views |= {x: self._view_of(x) for x in taken.inputs[2:]}
            self.flags[branch] = self._view_of(taken).buffer
        first = len(self.steps)
        self.views[node] = self._view_of(node)
        for step in self.steps[first:]:
            step.guard = branch and self.flags[branch]

    def _write_slots(self, writes: dict[str, Node]) -> None:
        """State is overwritten in place, so nothing may read it after the first write."""
        sources = {name: self.views[node] for name, node in writes.items()}
        for name, source in sources.items():
            if source.buffer.space == "state":
                sources[name] = self._copy(source, _buffer_for(writes[name]))
        for name, source in sources.items():
            self.origin = name
            self._copy(source, self.state[name])

    def _product_in(self, node: Node) -> Node | None:
        """A product that only this addition uses: the two become one fused multiply-add."""
        if node.op not in ("add", "sum") or node.dtype != "float32":
            return None
        candidates = (x for x in reversed(node.inputs) if x.op == "mul" and self.uses[x] == 1)
        return next((x for x in candidates if x.size >= node.size), None)

    def _view_of(self, node: Node) -> View:
        if node.op in VIEWS:
            return self._restrided(node, self.views[node.inputs[0]])
        match node.op:
            case "slot":
                return View.dense(self.state[node.arg], node.shape)
            case "input":
                return View.dense(_buffer_for(node, "input", name=node.arg), node.shape)
            case "const":
                return View.dense(_buffer_for(node, "weights", data=node.arg), node.shape)
            case "linear" | "linear_int8":
                return self._linear(node)
        result = View.dense(_buffer_for(node), node.shape)
        match node.op:
            case "lookup":
                index, table = (self.views[x] for x in node.inputs)
                self._call(node.op, result.buffer, [index, table], (node.arg, node.size))
            case "gather":
                source, positions = node.inputs
                inner = math.prod(source.shape[len(source.shape) + node.arg + 1 :])
                extent = source.extent(node.arg)
                sizes = (source.size // extent // inner, extent, positions.size, inner)
                self._call(
                    node.op, result.buffer, [self._dense(source), self.views[positions]], sizes
                )
            case "concat":
                start = 0
                for part in node.inputs:
                    self._emit("copy", result.sliced(node.arg, start, part.shape), self.views[part])
                    start += part.extent(node.arg)
            case "sum" | "amax":
                self._reduce(node.op, node, result)
            case _:
                op, operands = self._operands(node)
                self._emit(op, result, *operands)
        return result

    def _operands(self, node: Node) -> tuple[str, list[View]]:
        product = self._product_in(node)
        if product is None:
            return node.op, [self.views[x] for x in node.inputs]
        addend = [x for x in node.inputs if x is not product]
        return "fma", [self.views[x] for x in (*product.inputs, *addend)]

    def _restrided(self, node: Node, source: View) -> View:
        match node.op:
            case "expand":
                return source.broadcast(node.shape)
            case "transpose":
                strides = tuple(source.strides[axis] for axis in node.arg)
                return replace(source, shape=node.shape, strides=strides)
            case "slice":
                axis, start, _, step = node.arg
                return source.sliced(axis, start, node.shape, step)
        return source.reshaped(node.shape) or View.dense(
            self._copy(source, _buffer_for(node)).buffer, node.shape
        )

    def _reduce(self, kind: Literal["sum", "amax"], node: Node, result: View) -> None:
        op, operands = self._operands(node)
        op = {"sum": "add", "amax": "max"}.get(op, op)
        running = result.broadcast(node.inputs[0].shape)
        if node.arg == _loop_axes(running.shape)[0]:
            self._emit(op, running, *operands).fold = kind
        else:
            self._emit("copy", result).operands.append(FOLD_START[kind])
            self._emit(op, running, *operands, running)

    def _linear(self, node: Node) -> View:
        (x, weight), (outputs, inputs) = node.inputs, node.arg
        rows = x.size // inputs
        op = node.op
        source = (
            self._dense(x) if op == "linear" else self._rounded_rows(self.views[x], rows, inputs)
        )
        if op == "linear_int8" and weight.arg.min() >= -7 and weight.arg.max() <= 7:
            op = "linear_int4"
        result = Buffer("scratch", "float32", rows * padded(outputs))
        self._call(op, result, [source, self.views[weight]], (rows, outputs, inputs))
        view = View(result, (rows, outputs), (padded(outputs), 1)).reshaped(node.shape)
        assert view is not None
        return view

    def _dense(self, node: Node) -> View:
        view = self.views[node]
        ready = view.buffer.storage == "float32" and _is_dense(view)
        return view if ready else self._copy(view, _buffer_for(node))

    def _rounded_rows(self, source: View, rows: int, width: int) -> View:
        """The rows as int8, each padded with zeros to a whole tile."""
        codes = Buffer("scratch", "int8", rows * padded(width))
        if padded(width) != width:
            self._emit("copy", View.dense(codes, (codes.size,))).operands.append(np.float32(0))
        target = View(codes, (rows, width), (padded(width), 1)).reshaped(source.shape)
        assert target is not None
        self._emit("copy", target, source)
        return target

    def _copy(self, source: View, buffer: Buffer) -> View:
        target = View.dense(buffer, source.shape)
        self._emit("copy", target, source)
        return target

    def _emit(self, op: str, target: View, *sources: View) -> Statement:
        axes = _loop_axes(target.shape)

        def access(view: View) -> Access:
            return Access(view.buffer, view.offset, tuple(map(view.stride, axes)))

        def operand(view: View) -> Operand:
            data = view.buffer.data
            return data.flat[0] if data is not None and not data.shape else access(view)

        loops = tuple(target.shape[axis] if target.shape else 1 for axis in axes)
        statement = Statement(op, access(target), list(map(operand, sources)), loops, self.origin)
        self.steps.append(statement)
        return statement

    def _call(self, op: str, target: Buffer, sources: list[View], sizes: Shape) -> None:
        operands = [Access(view.buffer, view.offset) for view in sources]
        self.steps.append(Routine(op, Access(target), operands, sizes, self.origin))


def _buffer_for(
    node: Node, space: Space = "scratch", name: str = "", data: np.ndarray | None = None
) -> Buffer:
    return Buffer(space, node.dtype, node.size, name, data)


def _is_dense(view: View) -> bool:
    flat = view.reshaped((math.prod(view.shape),))
    return flat is not None and (flat.shape == (1,) or flat.strides == (1,))


def _loop_axes(shape: Shape) -> list[int]:
    """The last axis that has more than one element, for the lanes, then the rest in order."""
    *rows, lanes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1] or [-1]
    return [lanes, *rows]
