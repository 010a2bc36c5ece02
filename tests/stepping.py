"""Running graphs in the interpreter, and modules made from a function."""

import numpy as np
from torch import nn

from edgessm.graph.interpreter import Interpreter


def stepped(graph, **columns):
    """The outputs of `graph`, with a row for each event."""
    interpreter = Interpreter(graph)
    events = zip(*map(np.asarray, columns.values()), strict=True)
    rows = [interpreter.call("step", dict(zip(columns, event, strict=True))) for event in events]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


class Net(nn.Module):
    """`function(self, x)` over the named layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)
