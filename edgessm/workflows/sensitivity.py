"""How much a model's outputs move when a value of its state does.

A few channels usually carry nearly all of it, so knowing which lets the rest stay narrow.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from edgessm import nn
from edgessm.clock import Clock, advance
from edgessm.errors import ExportError
from edgessm.harness.error import Spread
from edgessm.harness.stream import Stream
from edgessm.meaning import Meaning
from edgessm.models.base import StreamModel
from edgessm.quant.state import scale_axis
from edgessm.quant.statistics import EFFECT_EVENTS
from edgessm.tracing.adapter import UserModel

MOST_STRETCHES = 32  # of the stream, side by side in a batch
WINDOWS = 8  # in each stretch; the first only warms the state up
SHARE = 1 / 16  # of the stream's events


def effects(model: StreamModel, stream: Stream) -> dict[str, np.ndarray]:
    """For each value of each recurrent slot: the squared error of the outputs, summed over the
    next `EFFECT_EVENTS` events, from an error as large as the peak of the value's channel.
    """
    if isinstance(model, UserModel):  # it carries no state from one call to the next
        return {}
    names = {module: name for name, module in model.named_modules()}
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(()))
    state, random = nn.State(), torch.Generator().manual_seed(0)
    windows = _windows(model, stream)
    for inputs in windows:
        state = state.copy()
        before = {
            k: x.requires_grad_() for k, x in state.values.items() if k[0].role == "recurrent"
        }
        try:
            with torch.enable_grad(), nn.carry(state):
                outputs = model(**inputs)
                projection = _projected(outputs, model.meaning, random)
            gradients = torch.autograd.grad(projection, list(before.values())) if before else ()
        except (RuntimeError, ExportError):  # a user's module need not be differentiable
            return {}
        for ((slot, use), x), gradient in zip(before.items(), gradients, strict=True):
            peaks = x.detach().abs().amax(scale_axis(x.shape[1:]), keepdim=True)
            name = names[slot] + (f".{use}" if use else "")
            totals[name] = totals[name] + (gradient * peaks).square().mean(dim=0).numpy()
    return {name: np.nan_to_num(total / (len(windows) - 1)) for name, total in totals.items()}


def _projected(outputs: dict[str, Tensor], meaning: Meaning, random: torch.Generator) -> Tensor:
    """The square of this sum's gradient is, on average, that of the outputs' relative errors."""
    total = torch.zeros(())
    for name in meaning.predictions(outputs):
        rows = outputs[name].reshape(outputs[name].shape[:2].numel(), -1)
        variances = Spread(meaning.role(name), rows.detach().numpy()).variances()
        spreads = torch.tensor(np.sqrt(variances * rows.shape[1]) + 1e-30, dtype=rows.dtype)
        total = total + (rows * torch.randn(rows.shape, generator=random) / spreads).sum()
    return total


def _windows(model: StreamModel, stream: Stream) -> list[dict[str, Tensor]]:
    affordable = int(stream.length * SHARE) // EFFECT_EVENTS
    windows = int(np.clip(affordable, 3, WINDOWS))
    stretches = int(np.clip(affordable // windows, 1, MOST_STRETCHES))
    starts = np.arange(stretches)[:, None] * (min(stream.length, 10**6) // stretches)
    rows = starts + np.arange(windows * EFFECT_EVENTS)
    columns = {name: x[rows % len(x)] for name, x in stream.columns.items()}
    timing = model.signature.timing
    if timing and timing.max_time is not None:
        columns["elapsed"] = np.array(
            [advance(timing, Clock(), gap=x).elapsed for x in columns["gap"]]
        )
    tensors = {
        name: torch.tensor(x, dtype=torch.int64 if x.dtype.kind == "i" else torch.float32)
        for name, x in columns.items()
    }
    pieces = zip(*(x.split(EFFECT_EVENTS, dim=1) for x in tensors.values()), strict=True)
    return [dict(zip(tensors, window, strict=True)) for window in pieces]
