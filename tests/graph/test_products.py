"""Convolutions and batched products against torch, in the interpreter."""

import numpy as np
import pytest
import torch

from edgessm.graph import node as ops
from edgessm.graph import products
from tests.engines import graph_of, interpret


def random_convolution(seed):
    """A function of a node, its input [batch, *space, channels], and torch's answer."""
    random = np.random.default_rng(seed)
    rank, transposed = 1 + seed % 2, seed % 4 > 1
    taps, stride, dilation = (random.integers(1, 4, rank).tolist() for _ in range(3))
    groups, inputs, outputs, batch = (int(random.choice([1, 1, 2, n])) for n in (3, 5, 18, 3))
    margins = random.integers(0, 2, rank).tolist()
    space = [
        (k - 1) * d + int(random.choice([1, 2, 9])) for k, d in zip(taps, dilation, strict=True)
    ]
    x = random.standard_normal((batch, *space, groups * inputs)).astype(np.float32)
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight = random.standard_normal((*channels, *taps)).astype(np.float32)
    margins = [0] * rank if transposed else margins
    arguments = (torch.tensor(weight), None, stride, margins, dilation, transposed, [0] * rank)
    expected = torch.convolution(torch.tensor(x).movedim(-1, 1), *arguments, groups).movedim(1, -1)

    def build(node):
        node = ops.reshape(node, x.shape)
        if not transposed:
            padding = [(n, n) for n in margins]
            return products.convolution(node, weight, stride, dilation, padding, groups)
        padding = [(products.reach(*n),) * 2 for n in zip(taps, stride, dilation, strict=True)]
        y = products.transposed_convolution(node, weight, stride, dilation, padding, groups)
        for axis in range(-rank - 1, -1):
            y = ops.take(y, axis, 0, expected.shape[axis])
        return y

    return build, x, expected.numpy()


@pytest.mark.parametrize("seed", range(200))
def test_convolutions_match_torch(seed):
    build, x, expected = random_convolution(seed)
    actual = interpret(graph_of(lambda x: {"y": build(x)}, x.size), x=x.reshape(1, -1))["y"]
    assert ops.trimmed(actual.shape) == ops.trimmed(expected.shape)
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=2e-5)


@pytest.mark.parametrize("shape", [(1, 4, 3), (3, 1, 5), (4, 2, 2), (3, 9, 17), (2, 5, 1)])
def test_batched_products_match_einsum(shape):
    random = np.random.default_rng(0)
    weights, x = random.standard_normal(shape), random.standard_normal((2, shape[0], shape[2]))
    actual = products.batched_linear(ops.const(x), weights).arg
    np.testing.assert_allclose(actual, np.einsum("rgi,goi->rgo", x, weights), atol=1e-5)
