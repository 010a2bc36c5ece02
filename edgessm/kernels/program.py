"""Compiles a graph to the loops that the printers print: simplify, lower, fuse and place."""

import math
from dataclasses import dataclass

from edgessm.graph import Entry, Graph, Node
from edgessm.graph import node as ops
from edgessm.graph.verify import verify
from edgessm.kernels.fuse import fuse
from edgessm.kernels.loops import Kernel
from edgessm.kernels.lower import lower
from edgessm.kernels.memory import PackedWeights, place_scratch

_IN_BASE_TWO = {"exp": "exp2", "expm1": "exp2m1"}


@dataclass(frozen=True)
class Function:
    kernels: list[Kernel]
    scratch_bytes: int


@dataclass(frozen=True)
class Program:
    functions: dict[str, Function]  # by entry point
    weights: PackedWeights
    view: Function | None  # decodes the state

    def with_view(self) -> dict[str, Function]:
        return self.functions | ({"view": self.view} if self.view else {})


def schedule(graph: Graph) -> Program:
    graph, weights = verify(graph), PackedWeights()

    def function(entry: Entry) -> Function:
        kernels = fuse(lower(entry.unmarked().rewrite(_simplified), graph.slots))
        weights.pack(kernels)
        return Function(kernels, place_scratch(kernels))

    functions = {name: function(entry) for name, entry in graph.entries.items()}
    return Program(functions, weights, function(graph.view) if graph.view else None)


def _simplified(node: Node) -> Node:
    """A cheaper form of the node."""
    if node.op == "linear" and node.arg[1] == 1:  # a multiply fuses with what follows
        return node.inputs[0] * node.inputs[1].arg.reshape(-1)
    if node.op in _IN_BASE_TWO and (product := node.inputs[0]).op == "mul":
        constant, variable = sorted(product.inputs, key=lambda x: x.op != "const")
        if constant.op == "const":  # a decay's rates, which can take the factor at no cost
            return ops.apply(_IN_BASE_TWO[node.op], variable * (constant * math.log2(math.e)))
    return node
