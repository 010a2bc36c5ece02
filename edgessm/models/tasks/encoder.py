"""From the inputs of an event to one vector."""

import numpy as np
import torch
from torch import Tensor, nn

from edgessm.data import Events
from edgessm.errors import DataError
from edgessm.models.tasks.gap_basis import BASIS_SIZE, GapBasis
from edgessm.signature import Signature

UNKNOWN_SHARE = 0.01  # of named types, hidden in training so that `unknown` is learned


class Standardizer(nn.Module):
    """Takes each value of a vector to mean 0 and deviation 1, and back."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(count))
        self.register_buffer("deviation", torch.ones(count))

    def fit(self, rows: np.ndarray) -> None:
        deviation = rows.std(axis=0, dtype=np.float64)
        self.mean.copy_(torch.tensor(rows.mean(axis=0, dtype=np.float64)))
        self.deviation.copy_(torch.tensor(np.where(deviation > 0, deviation, 1)))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation

    def undo(self, x: Tensor) -> Tensor:
        return x * self.deviation + self.mean


class Encoder(nn.Module):
    """The sum of an embedding of the id, a projection of `x` and a projection of the gap.

    Timed backbones get the gap here too: a held input that repeats leaves their state where it
    is, whatever the gap.
    """

    def __init__(self, signature: Signature, d_model: int) -> None:
        super().__init__()
        self.signature = signature
        if signature.ids:
            self.embedding = nn.Embedding(signature.ids.count, d_model)
        if signature.features:
            self.standardizer = Standardizer(signature.features.count)
            self.feature_proj = nn.Linear(signature.features.count, d_model)
        if signature.timing:
            self.basis = GapBasis()
        self.gap_proj = nn.Linear(BASIS_SIZE - 1, d_model) if signature.timing else None

    def drop_gap_input(self) -> None:
        """Leave time to the backbone's step, which also holds for gaps that training never saw."""
        if not (self.signature.ids or self.signature.features):
            raise DataError("gap_input=false leaves no input: these events have only their times.")
        self.gap_proj = None

    def fit_scales(self, train: Events) -> None:
        if self.signature.features:
            self.standardizer.fit(train.columns["x"])
        if self.signature.timing:
            self.basis.fit(train.gaps())

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        parts = []
        if ids := self.signature.ids:
            given = inputs[ids.name]
            if self.training and ids.unknown is not None:
                hide = torch.rand(given.shape, device=given.device) < UNKNOWN_SHARE
                given = given.masked_fill(hide, ids.unknown)
            parts.append(self.embedding(given))
        if self.signature.features:
            parts.append(self.feature_proj(self.standardizer(inputs["x"])))
        if self.gap_proj is not None:
            # Each decay is a soft threshold on the logarithm of the gap, and bounded for any gap.
            parts.append(self.gap_proj(4 * self.basis.decays(inputs["gap"]) - 2))
        return sum(parts[1:], parts[0])
