"""Refuses integer arithmetic that an engine, with its 32 bits, would not do as torch does."""

from edgessm.errors import ExportError
from edgessm.graph import Entry, Node
from edgessm.tracing.operators import EXACT_INTEGERS

Range = tuple[int, int]


def check_integers(entry: Entry, id_count: int) -> None:
    """Follow the range of the ids through every integer node."""
    ranges: dict[Node, Range] = {}
    for node in entry.nodes():
        where = node.origin or "the model"
        if node.dtype == "int32" and node.size:
            low, high = ranges[node] = _range(node, [ranges[x] for x in node.inputs], id_count)
            if max(-low, high) > EXACT_INTEGERS:
                raise ExportError(
                    f"An integer in {where} can reach {max(-low, high):,}, and an engine is exact "
                    f"up to {EXACT_INTEGERS:,}. Compute it ahead, as a table that the id indexes."
                )
        if node.op == "lookup":
            low, high = ranges[node.inputs[0]]
            if low < 0 or high >= node.arg:
                raise ExportError(
                    f"A table in {where} has rows 0 to {node.arg - 1}, and its index can be {low} "
                    f"to {high}. Keep the index within it, or pass --set ids=N for fewer ids."
                )


def _range(node: Node, inputs: list[Range], id_count: int) -> Range:
    match node.op:
        case "input":
            return 0, id_count - 1
        case "const":
            ends = [int(node.arg.min()), int(node.arg.max())]
        case "add":
            ends = [a + b for a in inputs[0] for b in inputs[1]]
        case "sub":
            ends = [a - b for a in inputs[0] for b in inputs[1]]
        case "mul":
            ends = [a * b for a in inputs[0] for b in inputs[1]]
        case _:  # the rest only move values
            ends = [end for both in inputs for end in both]
    return min(ends), max(ends)
