"""A small module for each way of writing that docs/tried-models.md found in published code."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from edgessm.errors import ExportError
from tests.stepping import Net
from tests.tracing.streaming import assert_same_steps, cadence_of, graph_of, noise, streamed


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_streams(module, x, axis=1, out_axis=1, **settings):
    graph = graph_of(module.eval(), **settings)
    (rows,) = streamed(graph, x.movedim(axis, 0)).values()
    assert_same_steps(rows, module(x).movedim(out_axis, 0))
    return graph


def state_values(graph):
    return sum(slot.initial.size for slot in graph.slots.values())


def test_raw_samples_after_a_receptive_field_of_zeros():
    def wavenet(net, x):
        h = net.first(torch.cat([torch.zeros(len(x), 7), x], dim=1)[:, None])
        skips = 0
        for conv in net.convs:
            z = conv(h).tanh()
            h, skips = h[..., -z.shape[-1] :] + z, skips + z[..., -x.shape[1] :]
        return skips.sum(1)

    convs = [parametrizations.weight_norm(nn.Conv1d(3, 3, 2, dilation=n)) for n in (1, 2, 4)]
    module = Net(wavenet, first=nn.Conv1d(1, 3, 1), convs=nn.ModuleList(convs))
    graph = assert_streams(module, noise(1, 40))
    assert (cadence_of(graph).delay, state_values(graph)) == (0, 21)


def test_an_lstm_over_blocks_of_raw_samples():
    def in_blocks(net, x):
        state, blocks = (torch.ones(1, len(x), 3), torch.ones(1, len(x), 3)), []
        for start in range(0, x.shape[1], 50_000):
            y, state = net.lstm(x[:, start : start + 50_000, None], state)
            blocks.append(y)
        return torch.cat(blocks, dim=1).mean(-1)

    assert_streams(Net(in_blocks, lstm=nn.LSTM(1, 3, batch_first=True)), noise(1, 40))


def test_a_window_of_samples_is_not_taken_for_the_width_of_an_event():
    def framed(net, x):
        return net.gru(net.first(x.unfold(1, 48, 8)))[0]

    module = Net(framed, first=nn.Linear(48, 3), gru=nn.GRU(3, 3, batch_first=True))
    assert cadence_of(assert_streams(module, noise(1, 96))).frame == 8


def test_a_u_net_that_pads_to_a_valid_length():
    def u_net(net, x):
        length = x.shape[-1]
        x = F.pad(x, (0, math.ceil(length / 4) * 4 + 6 - length))
        outer = net.down[0](x).relu()
        inner = net.down[1](outer).relu()
        h = net.up[0](inner + net.gru(inner.permute(2, 0, 1))[0].permute(1, 2, 0))
        return net.up[1](h + outer[..., : h.shape[-1]])[..., :length]

    down = nn.ModuleList([nn.Conv1d(1, 3, 4, 2), nn.Conv1d(3, 5, 4, 2)])
    up = nn.ModuleList([nn.ConvTranspose1d(5, 3, 4, 2), nn.ConvTranspose1d(3, 1, 4, 2)])
    graph = assert_streams(Net(u_net, down=down, up=up, gru=nn.GRU(5, 5)), noise(1, 1, 48), 2, 2)
    assert (cadence_of(graph).frame, cadence_of(graph).delay) == (4, 2)


def test_a_dual_path_over_frequency_and_time():
    def dual_path(net, x):
        batch, frames, bins, _ = x.shape
        near = F.unfold(x.permute(0, 3, 1, 2), (1, 3), padding=(0, 1))
        h = near.view(batch, 6, frames, bins).permute(0, 2, 3, 1)
        h = h + net.across(h.reshape(-1, bins, 6))[0].reshape(h.shape)
        return net.along(h.transpose(1, 2).flatten(0, 1))[0].unflatten(0, (batch, bins))

    across = nn.GRU(6, 3, batch_first=True, bidirectional=True)
    module = Net(dual_path, across=across, along=nn.GRU(6, 2, batch_first=True))
    graph = assert_streams(module, noise(1, 20, 5, 2), 1, 2, shapes={"x": (1, 1, 5, 2)})
    assert state_values(graph) == 10


def by_fold(frames, length):
    return F.fold(frames.mT, (length, 1), (12, 1), stride=(4, 1)).flatten(1)


def by_index(frames, length):
    places = torch.arange(length // 2).unfold(0, 6, 2).flatten()
    total = frames.new_zeros(len(frames), length // 2, 2)
    total.index_add_(1, places, frames.view(len(frames), -1, 2))
    return total.flatten(1)


@pytest.mark.parametrize("overlap_add", [by_fold, by_index])
def test_overlap_add(overlap_add):
    def denoise(net, x):
        frames = net.gru(x.unfold(1, 12, 4))[0].contiguous()
        return overlap_add(frames, 4 * frames.shape[1] + 8)

    graph = assert_streams(Net(denoise, gru=nn.GRU(12, 12, batch_first=True)), noise(1, 64))
    assert (cadence_of(graph).frame, cadence_of(graph).delay) == (4, 2)


WITHIN_A_STEP = {
    "fold": lambda h: F.fold(h.reshape(-1, 4, 6), (6, 4), 2, (2, 1), (1, 0), 2),
    "scattered sum": lambda h: torch.ones(*h.shape[:2], 3).index_add(
        2, torch.tensor([2, 0, 0, 1]), h[..., :4], alpha=2
    ),
    "upper system": lambda h: torch.linalg.solve_triangular(
        h[..., :9].unflatten(2, (3, 3)).exp(),
        h[..., 9:15].unflatten(2, (2, 3)),
        upper=True,
        left=False,
    ),
}


@pytest.mark.parametrize("name", WITHIN_A_STEP)
def test_the_same_operators_within_a_step(name):
    def apply(net, x):
        return WITHIN_A_STEP[name](net.first(x)).reshape(*x.shape[:2], -1)

    assert_streams(Net(apply, first=nn.Linear(4, 24)), noise(1, 6, 4))


def test_a_sum_at_places_that_the_event_chooses_is_refused():
    def scatter(net, x):
        h = net.first(x)
        return h.index_add(2, h[0, -1].argmax()[None], h[..., :1])

    with pytest.raises(ExportError, match=r"index_add.*index .* depends on the event"):
        graph_of(Net(scatter, first=nn.Linear(4, 3)))


def test_a_loop_that_keeps_every_state_in_one_table():
    def stabilized(net, x):
        table = torch.zeros(3, x.shape[1] + 1, len(x), 4)
        state = table[:, 0] = torch.zeros(3, len(x), 4)
        for at, step in enumerate(x.unbind(1)):
            gate = net.gate(state[0]) + step
            peak = torch.where(state[1] == 0, gate, torch.maximum(gate, state[2] - 0.1 + step))
            cell = (state[2] - 0.1 - peak).exp() * state[1] + (gate - peak).exp()
            state = table[:, at + 1] = torch.stack([step / cell, cell, peak])
        return table[0][1:].transpose(0, 1)

    graph = assert_streams(Net(stabilized, gate=nn.Linear(4, 4)), noise(1, 40, 4))
    assert state_values(graph) <= 17


def delta_rule(q, k, v, chunk):
    memory, out = torch.zeros(len(q), 3, 3), torch.zeros_like(v)
    for at in range(q.shape[1]):
        error = v[:, at] - (memory * k[:, at, :, None]).sum(1)
        memory = memory + k[:, at, :, None] * error[:, None]
        out[:, at] = (memory * q[:, at, :, None]).sum(1)
    return out


def chunked_delta_rule(q, k, v, chunk):
    length = q.shape[1]
    q, k, v = (F.pad(x, (0, 0, 0, -length % chunk)).unflatten(1, (-1, chunk)) for x in (q, k, v))
    u, w = (
        torch.linalg.solve_triangular(k @ k.mT, x, upper=False, unitriangular=True) for x in (v, k)
    )
    memory, out, scores = torch.zeros(len(q), 3, 3), torch.zeros_like(v), (q @ k.mT).tril()
    for at in range(q.shape[1]):
        error = u[:, at] - w[:, at] @ memory
        out[:, at] = q[:, at] @ memory + scores[:, at] @ error
        memory = memory + k[:, at].mT @ error
    return out.flatten(1, 2)[:, :length]


@pytest.mark.parametrize(("rule", "frame"), [(delta_rule, 1), (chunked_delta_rule, 64)])
def test_the_delta_rule(rule, frame):
    def layer(net, x):
        parts = F.normalize(net.project(x).unflatten(2, (3, 3)), dim=-1).unbind(2)
        whole = [part.tensor_split([x.shape[1]], dim=1)[0] for part in parts]  # and an empty rest
        return rule(*whole, 64)

    graph = assert_streams(Net(layer, project=nn.Linear(4, 9)), noise(1, 128, 4))
    assert cadence_of(graph).frame == frame
    assert state_values(graph) <= 10


def test_a_branch_on_the_state_is_the_only_complaint():
    def branching(net, x):
        state, out = torch.zeros(len(x), 4), torch.zeros_like(x)
        for at in range(x.shape[1]):
            gate = net.gate(x[:, at])
            out[:, at] = state = gate if torch.all(state == 0) else torch.maximum(gate, state)
        return out

    with pytest.raises(ExportError, match=r"torch.where.*\n.*torch.all\(state == 0\)") as refusal:
        graph_of(Net(branching, gate=nn.Linear(4, 4)))
    assert str(refusal.value).count("cannot be exported") == 1


def divided_by_its_windows(h):
    window = torch.hann_window(8)[None, None] + 0.1
    power = F.conv_transpose1d(torch.ones(1, 1, h.shape[1]), window**2, stride=2)
    return (F.conv_transpose1d(h[..., :1].mT, window, stride=2) / power).mT


def marked(h, start, stop):
    mask = torch.zeros(h.shape[1], 1)
    mask[start:stop] = torch.arange(1.0, len(mask[start:stop]) + 1)[:, None]
    return h * (1 + mask)


POSITIONS = {
    "sum of windows": (divided_by_its_windows, 0),
    "first steps": (lambda h: marked(h, 0, 3).cumsum(1), 0),
    "first steps of a late signal": (lambda h: marked(h[:, 2:] * h[:, :-2], 1, 3), 2),
    "last steps": (lambda h: marked(h, -2, None), 2),
}


@pytest.mark.parametrize("name", POSITIONS)
def test_a_constant_that_differs_at_the_ends_of_the_sequence(name):
    function, delay = POSITIONS[name]
    module = Net(lambda net, x: function(net.first(x)), first=nn.Linear(4, 3))
    assert cadence_of(assert_streams(module, noise(1, 20, 4))).delay == delay


STATISTICS = {
    "mean and deviation": lambda h: torch.cat([h.mean(1), h.std(1)], dim=-1),
    "of all values": lambda h: h.var((1, 2), correction=0)[:, None],
    "at a finer rate": lambda h: torch.var_mean(h[:, 1:].reshape(len(h), -1, 2), 1)[0],
}


@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_pooling(name):
    module = Net(lambda net, x: STATISTICS[name](net.first(x) + 100), first=nn.Linear(4, 6))
    graph, x = graph_of(module), noise(1, 30, 4)
    for length in (3, 30):
        assert_same_steps(streamed(graph, x[0, :length])["logits"][-1], module(x[:, :length]))


def test_a_cache_that_is_returned():
    def cached(net, x):
        padded = F.pad(x.mT, (40, 0))
        return net.conv(padded).mT, padded[..., -40:]

    module, x = Net(cached, conv=nn.Conv1d(4, 2, 3, dilation=20)), noise(1, 30, 4)
    graph = graph_of(module)
    rows, (y, cache) = streamed(graph, x[0]), module(x)
    assert_same_steps(rows["y0"], y)
    assert_same_steps(rows["y1"][-1], cache)
    assert len(graph.slots) <= 2


def test_sub_bands_from_a_patch_as_long_as_the_sequence():
    def sub_bands(net, x):
        batch, frames, _ = x.shape
        bands = F.unfold(net.first(x).mT[:, None], (3, frames)).view(batch, 3, frames, 4)
        return bands.permute(0, 2, 1, 3).cumsum(1)

    assert_streams(Net(sub_bands, first=nn.Linear(4, 6)), noise(1, 20, 4))


def test_a_step_with_a_fourier_transform():
    class Masking(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(5, 5)

        def forward(self, x, h):
            spectrum = torch.fft.rfft(x)
            h = self.cell(spectrum.abs(), h)
            return torch.fft.irfft(spectrum * h), h

    module, x, h = Masking(), noise(10, 8), torch.zeros(1, 5)
    graph = graph_of(module, shapes={"x": (1, 8), "h": (1, 5)})
    for event, row in zip(x, streamed(graph, x)["y"], strict=True):
        y, h = module(event[None], h)
        assert_same_steps(row, y)
