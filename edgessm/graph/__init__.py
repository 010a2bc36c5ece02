"""The typed step graph, and the interpreter that defines what it means."""

from edgessm.graph.graph import Entry, Graph, GraphSlot, ModulePath
from edgessm.graph.node import Node

__all__ = ["Entry", "Graph", "GraphSlot", "ModulePath", "Node"]
