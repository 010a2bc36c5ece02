"""The loop node: a body that runs several times within one event.

A body is made of ordinary nodes of the same graph, so a pass that rewrites nodes reaches it with no
special case. A node belongs to the body if it depends on the loop's `index`, and all other nodes
are computed once, before the loop. `result` nodes pick the values that leave it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from edgessm.graph import node as ops
from edgessm.graph.graph import in_order
from edgessm.graph.node import Node

# From the carried values and one row of each sequence, to the new carried values and the outputs.
Body = Callable[[list[Node], list[Node]], tuple[Sequence[Node], Sequence[Node]]]


@dataclass(frozen=True, eq=False)
class Steps:
    """The argument of a loop and of its index. Its identity tells nested loops apart."""

    count: int
    carried: int


def loop(
    count: int,
    body: Body,
    initial: Sequence[Node] = (),
    sequences: Sequence[Node] = (),
    reverse: bool = False,
) -> tuple[list[Node], list[Node]]:
    """The carried values after the last step, and each output stacked as [count, ...].

    Each sequence is [count, ...]. The body is called once, may use any node from outside, and may
    hold further loops. With `reverse` the last row goes first, and outputs keep their rows' order.
    """
    if count == 1:
        updated, outputs = body(list(initial), list(sequences))
        return _shaped_like(updated, initial), list(outputs)
    assert all(x.shape[:1] == (count,) for x in sequences), (count, sequences)
    if reverse:
        final, stacked = loop(count, body, initial, list(map(_reversed, sequences)))
        return final, list(map(_reversed, stacked))
    index = Node("index", (), (), "int32", Steps(count, len(initial)))
    carried = [Node("carry", (index,), x.shape, x.dtype, at) for at, x in enumerate(initial)]
    updated, outputs = body(list(carried), [ops.row(x, index) for x in sequences])
    inputs = (index, *carried, *initial, *_shaped_like(updated, initial), *outputs)
    results = results_of(Node("loop", inputs, (), "float32", index.arg))
    return results[: len(initial)], results[len(initial) :]


def results_of(node: Node) -> list[Node]:
    parts = LoopParts(node)
    kinds = [(x.shape, x.dtype) for x in parts.carried]
    kinds += [((parts.count, *x.shape), x.dtype) for x in parts.outputs]
    return [Node("result", (node,), *kind, at) for at, kind in enumerate(kinds)]


class LoopParts:
    """The inputs of a loop node by what they mean, and the nodes that each step computes."""

    def __init__(self, node: Node) -> None:
        self.index, *rest = node.inputs
        self.count, carried = node.arg.count, node.arg.carried
        self.carried, self.initial, self.updated = (
            rest[at * carried : (at + 1) * carried] for at in range(3)
        )
        self.outputs = rest[3 * carried :]
        within, given = node.loops | {node.arg}, {self.index, *self.carried}
        varying = in_order([*self.updated, *self.outputs], lambda x: node.arg in x.loops)
        self.body = [x for x in varying if x.loops <= within and x not in given]


def at_every_step(value: Node, nodes: Sequence[Node]) -> Node:
    """A value from within loops, with one leading axis for each. `nodes` are those of its entry."""
    inner = value
    for node in nodes:  # a loop comes before any loop that holds it
        if node.op == "loop" and node.arg in inner.loops:
            parts = LoopParts(node)
            if inner in (*parts.carried, *parts.body):
                inner, value = node, results_of(ops.rebuilt(node, [*node.inputs, value]))[-1]
    return value


def outside_loops(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if not node.loops]


def _shaped_like(values: Sequence[Node], examples: Sequence[Node]) -> list[Node]:
    pairs = zip(values, examples, strict=True)
    return [(ops.reshape if x.size == y.size else ops.expand)(x, y.shape) for x, y in pairs]


def _reversed(x: Node) -> Node:
    return ops.gather(x, -len(x.shape), range(x.shape[0])[::-1])
