"""The fast scans against float64 autograd of one event at a time."""

import pytest
import torch

from edgessm.nn import RotatingScan, Scan, State, carry
from edgessm.nn import scan as scan_chunked
from edgessm.nn.scan import step

BATCH, HEADS, N, P = 2, 3, 4, 5
# The shapes of dt's last axes and of rate, then the heads of k and q, the writes and the reads.
LAYOUTS = {
    "per value": ((HEADS, P), (HEADS, N, P), HEADS, 1, 1),
    "shared step": ((1, 1), (HEADS, N, P), 1, 1, 1),
    "per channel, many writes": ((HEADS, P), (1, 1, 1), 1, 4, 2),
    "per head": ((HEADS, 1), (HEADS, 1, 1), 1, 1, 1),
    "per head, many writes": ((HEADS, 1), (1, 1, 1), HEADS, 4, 2),
    "one rate": ((1, 1), (1, 1, 1), 1, 2, 1),
}


def draw_gaps(*shape):
    """Over several decades, with zero and huge ones among them."""
    gaps, kind = torch.randn(*shape).mul(2).sub(2).exp(), torch.rand(*shape)
    return gaps.masked_fill(kind < 0.1, 0).masked_fill(kind > 0.97, 1e9)


def results(function, inputs, dtype):
    """The outputs, and the gradients of a fixed random sum of them."""
    inputs = [x.to(dtype).requires_grad_() for x in inputs]
    outputs = function(*inputs)
    generator = torch.Generator().manual_seed(1)
    total = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs)
    return [*outputs, *torch.autograd.grad(total, inputs)]


def assert_same(function, reference, inputs):
    expected = results(reference, inputs, torch.float64)
    for dtype, tolerance in [(torch.float64, 1e-10), (torch.float32, 2e-5)]:
        for got, want in zip(results(function, inputs, dtype), expected, strict=True):
            assert (got - want).abs().max() <= tolerance * want.abs().max()


@pytest.mark.parametrize("length", [2, 9, 75])
@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_scan_and_its_gradients_match_the_step(layout, hold, length, monkeypatch):
    monkeypatch.setattr(scan_chunked, "_CHUNK_VALUES_CPU", 37 * BATCH * HEADS * N * P)
    dt_shape, rate_shape, groups, writes, reads = LAYOUTS[layout]
    torch.manual_seed(length)
    inputs = [
        torch.randn(BATCH, HEADS, N, P),
        draw_gaps(BATCH, length, *dt_shape),
        -torch.randn(rate_shape).exp(),
        torch.randn(BATCH, length, writes, HEADS, P),
        torch.randn(BATCH, length, writes, groups, N),
        torch.randn(BATCH, length, reads, groups, N),
    ]

    def whole(h, *arguments):
        scan, state = Scan(hold), State()
        state.write(scan.h, h)
        with carry(state):
            return scan(*arguments), state.values[scan.h, 0]

    def stepped(h, dt, rate, v, k, q):
        outputs = []
        for at in range(length):
            y, h = step(h, dt[:, at], rate, v[:, at], k[:, at], q[:, at], hold)
            outputs.append(y)
        return torch.stack(outputs, dim=1), h

    assert_same(whole, stepped, inputs)


@pytest.mark.parametrize("length", [1, 2, 9, 75])
@pytest.mark.parametrize("constant", [False, True])
def test_rotating_scan_and_its_gradients_match_complex_numbers(constant, length):
    torch.manual_seed(length)
    gaps = torch.full((N,), 0.1) if constant else draw_gaps(BATCH, length, N)
    a = torch.polar((-gaps).exp(), gaps * torch.randn(N))
    inputs = [
        torch.stack([a.real, a.imag], -2),
        torch.randn(BATCH, length, 2, N),
        torch.randn(2, N),
    ]

    def stepped(a, b, initial):
        a, b, initial = (torch.complex(*x.unbind(-2)) for x in (a.expand_as(b), b, initial))
        states = [initial.expand(BATCH, N)]
        for at in range(length):
            states.append(a[:, at] * states[-1] + b[:, at])
        pairs = torch.view_as_real(torch.stack(states, dim=1)).mT
        return pairs[:, :-1], pairs[:, 1:]

    assert_same(RotatingScan(), stepped, inputs)


@pytest.mark.parametrize("rate_shape", [(1, 64, 64), (1, 1, 1)])
def test_backward_keeps_far_less_than_a_state_per_event(rate_shape):
    length, kept = 1024, []
    dt, rate = torch.rand(1, length, 1, 1), -torch.rand(rate_shape)
    inputs = [dt, rate, *(torch.randn(1, length, 1, 1, 64) for _ in "vkq")]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda x: x):
        Scan()(*(x.requires_grad_() for x in inputs))
    assert sum(kept) < length * 64 * 64 / 3
