"""Records a forward pass as graph nodes, one ATen operator at a time.

The pass runs on real tensors. Whatever does not depend on the event or on the state is simply
computed, and enters the graph as a constant.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from edgessm.errors import ExportError
from edgessm.graph.node import Node, as_float, const, origin, reshape
from edgessm.tracing import aliasing
from edgessm.tracing import reductions as reductions  # these two register their rules
from edgessm.tracing import views as views
from edgessm.tracing.layers import Whereabouts, current_line
from edgessm.tracing.operators import EXACT_INTEGERS, RULES, Traced, UnsupportedError

_SHAPE_ONLY = {f"new_{kind}" for kind in ("zeros", "ones", "full", "empty")} | {
    f"{kind}_like" for kind in ("zeros", "ones", "full", "empty")
}
_ON_BOOLEANS = {
    "add": "logical_or",
    **{f"bitwise_{kind}": f"logical_{kind}" for kind in ("and", "or", "xor", "not")},
}
_READS_A_VALUE = "Python code reads a value of the event; use torch operators such as torch.where"


class Recorder(TorchDispatchMode):
    """Follows the tensors that `bind` names through every operator that uses them."""

    def __init__(self, where: Whereabouts) -> None:
        super().__init__()
        self.where = where
        self._nodes: dict[int, tuple[Tensor, Node, int]] = {}  # by id: tensor, node, writes seen
        self._writes: dict[int, list[aliasing.Write]] = {}  # by storage
        self._decomposing = False

    def bind(self, tensor: Tensor, node: Node) -> Tensor:
        if tensor.is_floating_point():
            node = as_float(node)
        self._nodes[id(tensor)] = (tensor, reshape(node, tensor.shape), len(self._written(tensor)))
        return tensor

    def node(self, tensor: Tensor) -> Node:
        """The node of any tensor: a constant, unless it depends on a bound one."""
        _, node, seen = self._nodes.get(id(tensor)) or (tensor, _constant(tensor), 0)
        for write in self._written(tensor)[seen:]:
            node = aliasing.after(write, aliasing.places(tensor), node)
        return node

    def follows(self, value: object) -> bool:
        return isinstance(value, Tensor) and bool(id(value) in self._nodes or self._written(value))

    def refusal(self, operator: str, reason: object) -> ExportError:
        return ExportError(
            f"The operator {operator} in {self.where} cannot be exported: {reason}.{current_line()}"
        )

    def _written(self, tensor: Tensor) -> list[aliasing.Write]:
        return self._writes.get(tensor.untyped_storage().data_ptr(), [])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name in _SHAPE_ONLY or not any(map(self.follows, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        try:
            with origin(self.where.layer):
                return self._record(func, name.removesuffix("_"), args, kwargs)
        except UnsupportedError as reason:
            if self._decomposing:
                raise
            raise self.refusal(name, reason) from None

    def _record(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            raise UnsupportedError(_READS_A_VALUE)
        if name in _ON_BOOLEANS and all(getattr(x, "dtype", type(x)) in _BOOLEAN for x in args):
            name = _ON_BOOLEANS[name]
        if name == "as_strided":
            return self._restride(func, args, kwargs)
        if name not in RULES:
            return self._decompose(func, args, kwargs)
        nodes = self._apply_rule(name, args, {k: v for k, v in kwargs.items() if k != "out"})
        result = func(*args, **kwargs)
        if not isinstance(nodes, Node):
            for tensor, node in zip(result, nodes, strict=True):
                self.bind(tensor, node)
            return result
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags and result.numel():
            write = aliasing.Write(result, aliasing.places(result), nodes)
            self._writes.setdefault(result.untyped_storage().data_ptr(), []).append(write)
        return self.bind(result, nodes)

    def _apply_rule(self, name: str, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda x: Traced(self.node(x), tuple(x.shape), x.dtype), (args, kwargs)
        )
        try:
            inspect.signature(RULES[name]).bind(*args, **kwargs)
        except TypeError:
            raise UnsupportedError("there is no rule for it with these options") from None
        return RULES[name](*args, **kwargs)

    def _decompose(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Fall back on torch's own definition of an operator in terms of simpler ones."""
        pure = _out_of_place(func)
        definition = decomposition_table.get(pure)
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            pure, definition = func, func.decompose
        if definition is None:
            raise UnsupportedError("there is no rule for it")
        outer, self._decomposing = self._decomposing, True
        try:
            with self:
                result = definition(*args, **kwargs)
                return result if pure is func else args[0].copy_(result)
        finally:
            self._decomposing = outer

    def _restride(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """`as_strided` names places in memory, which only the recorder knows."""
        source = aliasing.Write(args[0], aliasing.places(args[0]), self.node(args[0]))
        result = func(*args, **kwargs)
        view = aliasing.places(result)
        if not np.isin(view, source.places).all():
            raise UnsupportedError("it reaches outside its input")
        return self.bind(result, aliasing.after(source, view, const(np.zeros(result.shape))))


class Escapes(TorchFunctionMode):
    """Watches the calls that reach a tensor's values without passing the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("numpy", "tolist", "__array__", "__dlpack__") and self.recorder.follows(
            args[0]
        ):
            raise self.recorder.refusal(name, _READS_A_VALUE)
        return (self._one_hot if func is F.one_hot else func)(*args, **kwargs or {})

    def _one_hot(self, ids: Tensor, num_classes: int = -1) -> Tensor:
        if not self.recorder.follows(ids):
            return F.one_hot(ids, num_classes)
        if num_classes < 0:
            raise self.recorder.refusal("one_hot", "its size depends on the ids; pass num_classes")
        return (ids[..., None] == torch.arange(num_classes)).long()


_BOOLEAN = (torch.bool, bool)


def _out_of_place(func: Any) -> Any:
    name = func.overloadpacket.__name__
    if not name.endswith("_") or name.endswith("__"):
        return func
    return getattr(getattr(torch.ops.aten, name[:-1], None), func._overloadname, None)


def _constant(tensor: Tensor) -> Node:
    if tensor.is_complex():
        raise UnsupportedError("it is complex; write it with real pairs")
    is_weight = isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        values = (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
    whole = values.dtype.kind in "iu" and abs(values).max(initial=0) <= EXACT_INTEGERS
    # The pass may yet overwrite any other tensor.
    return const(values if is_weight else values.copy(), "int32" if whole else "float32")
