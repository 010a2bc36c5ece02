"""Random stacks of layers in random layouts: the stepped engine against the whole sequence."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import edgessm
from tests.tracing.streaming import assert_same_steps, cadence_of, graph_of, noise, streamed

CHANNELS = 4
# From each layout to [batch, channels, length], and back.
LAYOUTS = [((0, 2, 1), (0, 2, 1)), ((1, 2, 0), (2, 0, 1)), ((0, 1, 2), (0, 1, 2))]


class Function(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(self.layer, x)


def convolution(draw):
    taps, dilation, groups = draw.randint(1, 4), draw.randint(1, 3), draw.choice([1, 2, CHANNELS])
    reach = (taps - 1) * dilation
    padding = draw.choice([0, reach, reach // 2, reach + 1])
    layer = nn.Conv1d(CHANNELS, CHANNELS, taps, 1, padding, dilation, groups)
    return (
        Function(lambda conv, x: conv(x)[..., : x.shape[-1]], layer)
        if draw.random() < 0.5
        else layer
    )


def padding(draw):
    before, after = draw.randint(0, 4), draw.randint(0, 2)
    constant = nn.ConstantPad1d((before - 1, after - 1), draw.choice([0, 0.5]))
    copying = draw.choice([nn.ReflectionPad1d, nn.ReplicationPad1d])((before, after))
    return draw.choice([constant, copying])


def downsampling(draw):
    stride = draw.randint(2, 3)
    taps = draw.randint(2, 2 * stride)
    margin, ceil = draw.randint(0, taps // 2), draw.random() < 0.3
    return draw.choice(
        [
            nn.Conv1d(CHANNELS, CHANNELS, taps, stride, margin),
            nn.MaxPool1d(taps, stride, margin, ceil_mode=ceil),
            nn.AvgPool1d(taps, stride, margin, ceil, count_include_pad=draw.random() < 0.5),
            Function(lambda _, x: x[..., margin::stride]),
        ]
    )


def upsampling(draw):
    stride, taps = draw.randint(1, 3), draw.randint(1, 5)
    options = (
        draw.randint(0, 2),
        draw.randrange(stride),
        draw.choice([1, 2]),
        True,
        draw.randint(1, 2),
    )
    transposed = nn.ConvTranspose1d(CHANNELS, CHANNELS, taps, stride, *options)
    return draw.choice([transposed, transposed, nn.Upsample(scale_factor=2)])


def image(draw):
    layer = nn.Conv2d(2, 2, (3, draw.randint(1, 3)), padding=(1, draw.randint(0, 2)))
    return Function(lambda conv, x: conv(x.unflatten(1, (2, 2))).flatten(1, 2), layer)


def residual(draw):
    inner = nn.Conv1d(CHANNELS, CHANNELS, draw.choice([3, 5]), padding="same")
    return Function(lambda layer, x: x + layer(x).tanh(), inner)


def u_net(draw):
    def forward(layers, x):
        y = layers(F.pad(x, (0, 3)))
        return x * y[..., : x.shape[-1]]

    down = nn.Conv1d(CHANNELS, 3, draw.choice([2, 4]), 2)
    return Function(forward, nn.Sequential(down, nn.ELU(), nn.ConvTranspose1d(3, CHANNELS, 4, 2)))


def shift(draw):
    lag = draw.choice([1, 2, 9])
    return Function(lambda _, x: x - F.pad(x, (lag, 0))[..., :-lag])


def recurrent(draw):
    layer = draw.choice([nn.GRU, nn.LSTM, nn.RNN])(CHANNELS, CHANNELS)
    return Function(lambda rnn, x: rnn(x.permute(2, 0, 1))[0].permute(1, 2, 0), layer)


def python_loop(draw):
    def forward(cell, x):
        rows = [None]
        for at in range(x.shape[-1]):
            rows.append(cell(x[..., at], rows[-1]))
        return torch.stack(rows[1:], -1)

    return Function(forward, nn.RNNCell(CHANNELS, CHANNELS))


def block(draw):
    layer = draw.choice(
        [edgessm.nn.GRU(CHANNELS, CHANNELS), edgessm.nn.CausalConv1d(CHANNELS, CHANNELS, 3)]
    )
    return Function(lambda inner, x: inner(x.mT).mT, layer)


def pointwise(draw):
    return draw.choice(
        [
            nn.Sequential(nn.BatchNorm1d(CHANNELS), nn.ReLU(inplace=True)),
            Function(lambda norm, x: norm(x.mT).mT, nn.LayerNorm(CHANNELS)),
            Function(
                lambda mix, x: torch.einsum("dc,bct->bdt", mix.weight, x),
                nn.Linear(CHANNELS, CHANNELS),
            ),
            Function(lambda _, x: x.softmax(1).cumsum(-1).sin()),
        ]
    )


KINDS = [convolution, convolution, padding, downsampling, upsampling, image, residual, u_net]
KINDS += [shift, recurrent, python_loop, block, pointwise]


def drawn(seed):
    """A module, and the axis of time in its input and output."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    layers = [kind(draw) for kind in draw.sample(KINDS, draw.randint(1, 4))]
    stack = nn.Sequential(nn.Conv1d(3, CHANNELS, 2), *layers)
    inward, outward = draw.choice(LAYOUTS)
    return Function(lambda net, x: net(x.permute(inward)).permute(outward), stack).eval(), inward[2]


def whole_pass(module, axis, steps):
    x = steps.T[None] if axis == 2 else steps.unsqueeze(1 - axis)
    return module(x).movedim(axis, 0)


@pytest.mark.parametrize("seed", range(24))
def test_interpreter(seed):
    module, axis = drawn(seed)
    graph = graph_of(module, features=3)
    steps = noise(20 * cadence_of(graph).frame, 3)
    assert_same_steps(streamed(graph, steps)["y"], whole_pass(module, axis, steps))


@pytest.mark.parametrize("seed", [0, 5, 9])
def test_c_and_onnx(seed, tmp_path):
    module, axis = drawn(seed)
    bundle = edgessm.convert(module, tmp_path / "stack", check_events=200, settings={"features": 3})
    for backend in ("native", "onnx"):
        engine = edgessm.load(bundle, backend=backend)
        session, steps = engine.session(), noise(20 * engine.frame, 3)
        events = steps.reshape(20, engine.frame, 3).squeeze(1).numpy()
        parts = [
            session.run(x=events[:7]),
            session.run(x=events[7:].reshape(13, -1)),
            session.flush(),
        ]
        rows = np.concatenate([part["y"] for part in parts])[engine.delay :]
        assert_same_steps(rows, whole_pass(module, axis, steps))
