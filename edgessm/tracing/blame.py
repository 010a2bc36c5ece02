"""Finds the first operator whose result over a sequence is not its results event by event."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from edgessm import nn
from edgessm.tracing.layers import Whereabouts, current_line
from edgessm.tracing.trace import REMEDY

_ATTENTION = (
    "Attention reads every earlier event, which no fixed state holds. Use edgessm.nn.Mamba."
)
_RECURRENT = "A bidirectional layer reads future events. Train it with bidirectional=False."
# By a word in the operator's name.
REMEDIES = {
    "conv": "Use edgessm.nn.CausalConv1d, which keeps the earlier events that it needs.",
    "attention": _ATTENTION,
    "matmul": _ATTENTION,
    "bmm": _ATTENTION,
    "gru": _RECURRENT,
    "lstm": _RECURRENT,
    "rnn": _RECURRENT,
    "sum": "For a sum over time use edgessm.nn.RunningSum, and for a mean, .mean().",
    "mean": "A mean over time is known only at the end. Use edgessm.nn.RunningMean.",
    "flip": "A reversed sequence starts with future events. Train the model in one direction.",
    "norm": "Its statistics include future events. Use LayerNorm, RMSNorm or BatchNorm1d.",
    "rand": "It is random. Draw noise only when self.training is set.",
    "dropout": "It is random. Pass training=self.training.",
}


class Result(NamedTuple):
    value: Tensor
    culprit: str  # the message, should this be the first to differ


Results = dict[tuple[str, str, int], Result]  # by layer, operator and how often it has run there


def blame(whole: torch.nn.Module, model: torch.nn.Module, inputs: Mapping[str, Tensor]) -> str:
    """Say where `whole` on the sequence first differs from `model` on one event at a time."""
    with _logging(whole) as expected:
        whole(**inputs)
    state, steps = nn.State(), []
    for at in range(next(iter(inputs.values())).shape[1]):
        with nn.carry(state), _logging(model) as results:
            model(**{name: x[:, at : at + 1] for name, x in inputs.items()})
        steps.append(results)
    for key, (value, culprit) in expected.items():
        if all(key in step for step in steps) and _differs(value, [s[key].value for s in steps]):
            return culprit
    return (
        "No single layer accounts for it. Look for code that depends on the length, or that keeps "
        f"a value between calls. {REMEDY}"
    )


def _differs(whole: Tensor, steps: list[Tensor]) -> bool:
    """False also where the shapes leave open which parts belong together."""
    last = steps[-1]
    if whole.ndim != last.ndim:
        return False
    axes = [axis for axis in range(whole.ndim) if whole.shape[axis] != last.shape[axis]]
    joined = torch.cat(steps, axes[0]) if axes else last
    if joined.shape != whole.shape or not whole.numel():
        return False
    scale = float(whole.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(joined, whole, rtol=0, atol=1e-4 * scale, equal_nan=True)


class _Log(TorchFunctionMode):
    def __init__(self, where: Whereabouts) -> None:
        super().__init__()
        self.where = where
        self.results: Results = {}
        self._runs: Counter[tuple[str, str]] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # A layer with a slot takes another path on a single event, so only its output compares.
        if not _owns_state(self.where.running[-1]):
            self.note(getattr(func, "__name__", "").strip("_"), result)
        return result

    def note(self, operator: str, result: object) -> None:
        tensor = next(filter(torch.is_tensor, tree_leaves(result)), None)
        # Positions and masks differ even where no output uses them.
        if tensor is None or not tensor.is_floating_point():
            return
        key = (self.where.layer, operator)
        self._runs[key] += 1
        remedy = next((text for word, text in REMEDIES.items() if word in operator), REMEDY)
        culprit = f"The first to differ is {operator} in {self.where}. {remedy}{current_line()}"
        with torch._C.DisableTorchFunction():
            value = tensor.to(torch.float32, copy=True)
        self.results[(*key, self._runs[key])] = Result(value, culprit)


def _owns_state(layer: torch.nn.Module) -> bool:
    ours = type(layer).__module__.startswith("edgessm.")
    return ours or any(isinstance(child, nn.Slot) for child in layer.children())


@contextmanager
def _logging(model: torch.nn.Module) -> Iterator[Results]:
    log = _Log(where := Whereabouts(model))
    with ExitStack() as stack:
        for layer in where.names:
            hook = layer.register_forward_hook(lambda _, __, out: log.note("the output", out))
            stack.enter_context(hook)
        with where.following(), log:
            yield log.results
