"""Models that step once per audio sample: against ONNX Runtime, and a step against dilation.

The models have the shapes of Neural Amp Modeler's standard WaveNet and of its usual LSTM, with
random weights. Both runtimes take blocks of 64 samples from Python, on one thread.

    python benchmarks/streaming.py
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from peers import bound_onnxruntime
from torch import nn

import edgessm

PEER = "ONNX Runtime"
BLOCK = 64
DILATIONS = [2**power for power in range(10)]


class Layer(nn.Module):
    def __init__(self, channels, dilation):
        super().__init__()
        self.reach = 2 * dilation
        self.conv = nn.Conv1d(channels, channels, 3, dilation=dilation)
        self.mixin = nn.Conv1d(1, channels, 1, bias=False)
        self.mix = nn.Conv1d(channels, channels, 1)

    def forward(self, x, signal, with_past):
        gated = torch.tanh(self.conv(with_past(x, self.reach)) + self.mixin(signal))
        return x + self.mix(gated), gated


class Stack(nn.Module):
    def __init__(self, inputs, channels, outputs, dilations):
        super().__init__()
        self.first = nn.Conv1d(inputs, channels, 1, bias=False)
        self.layers = nn.ModuleList(Layer(channels, dilation) for dilation in dilations)
        self.head = nn.Conv1d(channels, outputs, 1, bias=outputs == 1)

    def forward(self, x, signal, total, with_past):
        x = self.first(x)
        for layer in self.layers:
            x, gated = layer(x, signal, with_past)
            total = gated if total is None else total + gated
        return x, self.head(total)


def after_zeros(x, reach):
    return nn.functional.pad(x, (reach, 0))


class WaveNet(nn.Module):
    """[batch, length, 1] to the same."""

    def __init__(self, dilations=DILATIONS):
        super().__init__()
        self.stacks = nn.ModuleList([Stack(1, 16, 8, dilations), Stack(16, 8, 1, dilations)])

    def forward(self, x):
        return self.filtered(x, after_zeros)

    def filtered(self, x, with_past):
        x = signal = x.transpose(1, 2)
        total = None
        for stack in self.stacks:
            x, total = stack(x, signal, total, with_past)
        return total.transpose(1, 2)

    def initial(self):
        layers = (layer for stack in self.stacks for layer in stack.layers)
        return [torch.zeros(1, layer.mix.in_channels, layer.reach) for layer in layers]

    def block(self, x, *pasts):
        kept = []

        def with_past(x, reach):
            joined = torch.cat([pasts[len(kept)], x], -1)
            kept.append(joined[..., -reach:])
            return joined

        return self.filtered(x, with_past), *kept


class Lstm(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0])

    def initial(self):
        return [torch.zeros(1, 1, self.head.in_features) for _ in "hc"]

    def block(self, x, *state):
        y, state = self.lstm(x, state)
        return self.head(y), *state


class Blockwise(nn.Module):
    """(block, *state) to (block, *state), as one would export it for a general runtime."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *tensors):
        return self.model.block(*tensors)


def with_onnx_runtime(model, folder):
    """Its fastest interface: buffers bound once, with the state alternating between two sets."""
    example, path = (torch.zeros(1, BLOCK, 1), *model.initial()), folder / "blockwise.onnx"
    torch.onnx.export(Blockwise(model), example, path, dynamo=False)
    (x, *even), (y, *odd) = ([tensor.numpy().copy() for tensor in example] for _ in range(2))
    run, bindings = bound_onnxruntime(path, [((x, *even), (y, *odd)), ((x, *odd), (y, *even))])

    def process(block, _keep_alive=(even, odd)):
        x[0] = block
        run(bindings[0])
        bindings.reverse()
        return y[0].copy()

    return process


def exported(model, folder):
    example = torch.zeros(1, BLOCK, 1)
    return edgessm.load(edgessm.convert(model.eval(), folder, example=example, check_events=0))


def with_edgessm(model, folder):
    session = exported(model, folder / "engine").session()
    return lambda block: session.run(x=block)["y"]


def best_seconds(jobs, rounds):
    """Of CPU time. The jobs take turns, so that a slow spell of the machine meets all of them."""
    best = dict.fromkeys(jobs, np.inf)
    for _ in range(rounds):
        for name, job in jobs.items():
            started = time.thread_time()
            job()
            best[name] = min(best[name], time.thread_time() - started)
    return best


def race(model, folder, blocks, rounds):
    ours, theirs = with_edgessm(model, folder), with_onnx_runtime(model, folder)
    with torch.no_grad():
        expected = model(torch.tensor(blocks).reshape(1, -1, 1)).numpy().reshape(blocks.shape)
    jobs = {"edgessm": lambda: [*map(ours, blocks)], PEER: lambda: [*map(theirs, blocks)]}
    for job in jobs.values():
        np.testing.assert_allclose(job(), expected, atol=1e-4)
    best = best_seconds(jobs, rounds)
    times = ", ".join(f"{name} {1e6 * x / len(blocks):.1f} µs" for name, x in best.items())
    print(f"{type(model).__name__}, a block: {times}: {best[PEER] / best['edgessm']:.2f}x")


def step_against_dilation(folder, samples, rounds):
    sessions = {d: exported(WaveNet([d]), folder / f"dilation{d}").session() for d in (1, 64, 4096)}
    jobs = {d: lambda session=session: session.run(x=samples) for d, session in sessions.items()}
    for dilation, seconds in best_seconds(jobs, rounds).items():
        print(f"Two layers of dilation {dilation}, a sample: {1e9 * seconds / len(samples):.0f} ns")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    blocks = 0.3 * np.random.default_rng(0).standard_normal((200, BLOCK, 1), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        for model in (WaveNet(), Lstm()):
            race(model, Path(folder), blocks, rounds)
        step_against_dilation(Path(folder), blocks.reshape(-1, 1), rounds)


if __name__ == "__main__":
    main()
