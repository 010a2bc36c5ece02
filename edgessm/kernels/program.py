"""A graph compiled to loop form: what the printers print."""

from dataclasses import dataclass

from edgessm.graph import Graph
from edgessm.kernels.fuse import fuse
from edgessm.kernels.loops import Kernel
from edgessm.kernels.lower import lower
from edgessm.kernels.memory import Weights, place_scratch


@dataclass(frozen=True)
class Function:
    kernels: list[Kernel]
    scratch_bytes: int


@dataclass(frozen=True)
class Program:
    functions: dict[str, Function]  # by entry point
    weights: Weights


def schedule(graph: Graph) -> Program:
    functions, weights = {}, Weights()
    for name, entry in graph.entries.items():
        kernels = fuse(lower(entry, graph.slots))
        weights.pack(kernels)
        functions[name] = Function(kernels, place_scratch(kernels))
    return Program(functions, weights)
