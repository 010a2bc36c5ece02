"""Records a forward pass as graph nodes, one ATen operator at a time.

The pass runs on real tensors. Whatever does not depend on the event or on the state is simply
computed, and enters the graph as a constant.
"""

import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from edgessm.errors import ExportError
from edgessm.graph.node import Node, as_float, const, origin, reshape
from edgessm.tracing import views as views  # registers its rules
from edgessm.tracing.operators import RULES, Traced, UnsupportedError

_SHAPE_ONLY = {f"new_{kind}" for kind in ("zeros", "ones", "full", "empty")} | {
    f"{kind}_like" for kind in ("zeros", "ones", "full", "empty")
}
_ON_BOOLEANS = {f"bitwise_{kind}": f"logical_{kind}" for kind in ("and", "or", "not")}
_INTERNAL = (Path(torch.__file__).parent, Path(__file__).parent)


class Recorder(TorchDispatchMode):
    """Follows the tensors that `bind` names through every operator that uses them."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = [""]  # the names of the modules now running, outermost first
        self._nodes: dict[int, tuple[Tensor, Node, int]] = {}  # by id: tensor, node, writes seen
        self._writes: dict[int, list[tuple[Tensor, Node]]] = {}  # in-place results, by storage
        self._decomposing = False

    def bind(self, tensor: Tensor, node: Node) -> Tensor:
        if tensor.is_floating_point():
            node = as_float(node)
        self._nodes[id(tensor)] = (tensor, reshape(node, tensor.shape), len(self._written(tensor)))
        return tensor

    def node(self, tensor: Tensor) -> Node:
        """The node of any tensor: a constant, unless it depends on a bound one."""
        _, node, seen = self._nodes.get(id(tensor), (tensor, None, 0))
        if writes := self._written(tensor)[seen:]:
            target, node = writes[-1]
            if _span(target) is None or _span(target) != _span(tensor):
                raise UnsupportedError("part of its input was overwritten; use torch.cat instead")
            return reshape(node, tensor.shape)
        if node is not None:
            return node
        if tensor.is_complex():
            raise UnsupportedError("it is complex; write it with real pairs")
        whole = not tensor.is_floating_point() and tensor.dtype is not torch.bool
        return const(tensor.detach().numpy(), "int32" if whole else "float32")

    def _written(self, tensor: Tensor) -> list[tuple[Tensor, Node]]:
        return self._writes.get(tensor.untyped_storage().data_ptr(), [])

    def _follows(self, value: object) -> bool:
        return isinstance(value, Tensor) and bool(id(value) in self._nodes or self._written(value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name in _SHAPE_ONLY or not any(map(self._follows, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        try:
            with origin(self.layers[-1]):
                return self._record(func, name, args, kwargs)
        except UnsupportedError as reason:
            if self._decomposing:
                raise
            raise ExportError(
                f"The operator {name} in {self.layers[-1] or 'the model'} cannot be exported: "
                f"{reason}.\n  {_source_line()}"
            ) from None

    def _record(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("_local_scalar_dense", "is_nonzero"):
            raise UnsupportedError("Python code reads a value of the event; use torch.where")
        if name in _ON_BOOLEANS and args[0].dtype is torch.bool:
            name = _ON_BOOLEANS[name]
        rule = RULES.get(name.removesuffix("_"))
        if rule is None:
            return self._decompose(func, args, kwargs)
        traced_args, traced_kwargs = tree_map_only(
            Tensor, lambda tensor: Traced(self.node(tensor), tuple(tensor.shape)), (args, kwargs)
        )
        target = traced_kwargs.pop("out", None)
        nodes = rule(*traced_args, **traced_kwargs)
        result = func(*args, **kwargs)
        if isinstance(nodes, Node):
            if target or name.endswith("_"):
                storage = result.untyped_storage().data_ptr()
                self._writes.setdefault(storage, []).append((result, nodes))
            return self.bind(result, nodes)
        for tensor, node in zip(result, nodes, strict=True):
            self.bind(tensor, node)
        return result

    def _decompose(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Fall back on torch's own definition of an operator in terms of simpler ones."""
        if func not in decomposition_table:
            raise UnsupportedError("there is no rule for it")
        outer, self._decomposing = self._decomposing, True
        try:
            with self:
                return decomposition_table[func](*args, **kwargs)
        finally:
            self._decomposing = outer


def _span(tensor: Tensor) -> tuple[Any, int] | None:
    return (tensor.storage_offset(), tensor.numel()) if tensor.is_contiguous() else None


def _source_line() -> str:
    frame = next(
        frame
        for frame in reversed(traceback.extract_stack())
        if not any(map(Path(frame.filename).is_relative_to, _INTERNAL))
    )
    return f"{frame.filename}:{frame.lineno}: {frame.line}"
