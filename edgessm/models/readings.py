"""What a backbone says beside its hidden vector, for whoever is listening."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

PENALTY = "penalty"  # a loss of the backbone's own, which training minimizes too
SIGNALS = "signals"  # what `Backbone.calibrate` wants to see of each dev event


class Readings:
    """Tensors [batch, length, ...] by name. Those of several passes are joined along the length."""

    def __init__(self) -> None:
        self.parts: defaultdict[str, list[Tensor]] = defaultdict(list)

    def __contains__(self, name: str) -> bool:
        return name in self.parts

    def __getitem__(self, name: str) -> Tensor:
        return torch.cat(self.parts[name], dim=1)


_listeners: ContextVar[tuple[Readings, ...]] = ContextVar("listeners", default=())


def report(name: str, value: Tensor) -> None:
    for readings in _listeners.get():
        readings.parts[name].append(value)


@contextmanager
def listening() -> Iterator[Readings]:
    readings = Readings()
    token = _listeners.set((*_listeners.get(), readings))
    try:
        yield readings
    finally:
        _listeners.reset(token)
