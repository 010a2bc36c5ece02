"""Moves constant factors into other constants, where they cost nothing at run time."""

import math

from edgessm.graph import Entry, Node
from edgessm.graph import node as ops

_IN_BASE_TWO = {"exp": "exp2", "expm1": "exp2m1"}


def simplify(entry: Entry) -> Entry:
    return entry.unmarked().rewrite(_rule)


def _rule(node: Node) -> Node:
    if node.op in _IN_BASE_TWO and (product := node.inputs[0]).op == "mul":
        constant, variable = sorted(product.inputs, key=lambda x: x.op != "const")
        if constant.op == "const":  # a decay's rates
            return ops.apply(_IN_BASE_TWO[node.op], variable * (constant * math.log2(math.e)))
    return node
