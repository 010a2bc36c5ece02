"""A graph compiled to loop form: what the printers print."""

from dataclasses import dataclass

from edgessm.graph import Entry, Graph
from edgessm.kernels.fuse import fuse
from edgessm.kernels.loops import Kernel
from edgessm.kernels.lower import lower
from edgessm.kernels.memory import Weights, place_scratch
from edgessm.kernels.simplify import simplify


@dataclass(frozen=True)
class Function:
    kernels: list[Kernel]
    scratch_bytes: int


@dataclass(frozen=True)
class Program:
    functions: dict[str, Function]  # by entry point
    weights: Weights
    view: Function | None  # decodes the state

    def with_view(self) -> dict[str, Function]:
        return self.functions | ({"view": self.view} if self.view else {})


def schedule(graph: Graph) -> Program:
    weights = Weights()

    def function(entry: Entry) -> Function:
        kernels = fuse(lower(simplify(entry), graph.slots))
        weights.pack(kernels)
        return Function(kernels, place_scratch(kernels))

    functions = {name: function(entry) for name, entry in graph.entries.items()}
    return Program(functions, weights, function(graph.view) if graph.view else None)
