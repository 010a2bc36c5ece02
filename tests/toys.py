"""Layers so simple that float64 NumPy gives their state, and a model that runs several abreast."""

import math

import numpy as np
import torch
from scipy.signal import lfilter

from edgessm import nn
from edgessm.data import Events
from edgessm.models.base import StreamModel
from edgessm.signature import Features, Signature

FEATURES = 4


class Abreast(StreamModel):
    """Each layer reads `x`, and gives the output of its own name."""

    def __init__(self, timing=None, **layers):
        super().__init__(Signature(features=Features(count=FEATURES), timing=timing))
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x, gap=None):
        return {name: layer(x).flatten(2) for name, layer in self.named_children()}


class Leaky(torch.nn.Module):
    """Channel p sums `gain·x` over about `memories[p]` events. A negative memory grows."""

    def __init__(self, *memories, gain=1.0):
        super().__init__()
        self.scan, self.gain = nn.Scan(), gain
        self.register_buffer("rates", -1 / torch.tensor(memories, dtype=torch.float32))

    def forward(self, x):
        ones = torch.ones_like(x[..., :1, None])
        v = self.gain * ones[..., None].expand(-1, -1, 1, 1, len(self.rates))
        q = torch.eye(FEATURES, dtype=x.dtype)[:, None].expand(*x.shape[:2], -1, 1, -1)
        return self.scan(ones, self.rates[None, None], v, x[:, :, None, None], q) / self.gain

    def exact(self, x):
        sums = [lfilter([1], [1, -math.exp(rate)], x.astype(float), axis=0) for rate in self.rates]
        return np.stack(sums, axis=-1).reshape(len(x), -1)


class Spinner(torch.nn.Module):
    """The cosine of a phase that moves by about `turns` at each event."""

    def __init__(self, turns):
        super().__init__()
        self.phase, self.turns = nn.Phase(), turns

    def forward(self, x):
        return torch.cos(math.tau * self.phase(self.turns * (1 + 0.1 * x.tanh())))


def noise(count, mean=0.0, seed=0):
    return np.random.default_rng(seed).normal(mean, 1, (count, FEATURES)).astype(np.float32)


def periodic(count, period):
    """Noise that repeats."""
    return np.resize(noise(period), (count, FEATURES))


def as_events(x, **columns):
    return Events({"x": x, **columns}, np.array([0, len(x)]), "a test stream")


def error(actual, expected):
    """RMS error over RMS."""
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected)
