"""How large a model may be, and the size of one before it is built."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from edgessm.errors import EdgessmError
from edgessm.models.tasks import Spec, build

MAX_MODEL_BYTES = 16 * 2**30
CALLS_PER_TENSOR = 20  # into torch while a model is built; the families make three to seven


def tensor_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """As dense tensors of float32 or wider, however they are stored."""
    return sum(tensor.numel() * max(4, tensor.element_size()) for tensor in tensors)


def planned_bytes(spec: Spec, most_tensors: int) -> int:
    """What the tensors of `build(spec)` would take. None of them is allocated."""
    try:
        with torch.device("meta"), _CallLimit(CALLS_PER_TENSOR * most_tensors):
            model = build(spec)
    except (OverflowError, RuntimeError, TypeError) as error:
        if "overflow" not in repr(error).lower():
            raise
        return 2**63
    return tensor_bytes([*model.parameters(), *model.buffers()])


class _CallLimit(TorchFunctionMode):
    """Stops the building of a model whose layers have no end."""

    def __init__(self, calls: int) -> None:
        super().__init__()
        self._calls_left = calls

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._calls_left -= 1
        if self._calls_left < 0:
            raise EdgessmError("the model's settings describe too many layers. Use fewer.")
        return func(*args, **kwargs or {})
