"""Complex values, transforms within a frame and the STFT, against torch's own."""

import pytest
import torch
from torch import fft, nn

from edgessm.errors import ExportError
from tests.stepping import Net
from tests.tracing.streaming import assert_same_steps, cadence_of, graph_of, noise, streamed

WEIGHT = torch.view_as_complex(noise(6, 6, 2, seed=1))


def written_in_place(z):
    out = torch.zeros(z.shape, dtype=z.dtype)
    out[..., :2] = z[..., 4:]
    alias = z[..., 1:]
    z *= 2 - 1j
    return out[..., 1:] + alias


COMPLEX = {
    "products": lambda z: (z * WEIGHT[0] + z * z.conj() * 0.5j) @ WEIGHT.mH,
    "linear": lambda z: nn.functional.linear(z.real.to(z.dtype), WEIGHT, WEIGHT[1]),
    "einsum": lambda z: torch.einsum("blc,cd,d->bld", z, WEIGHT, WEIGHT[2]),
    "quotients": lambda z: 1 / (z.abs() + 1j) - z / (WEIGHT[0] + 4) + (2 - z) / 3,
    "polar": lambda z: torch.polar(z.abs().sqrt(), z.angle() / 2) + z.exp() + z.log() + z**3,
    "views": lambda z: torch.cat([z.flip(-1), z.sum(-1, keepdim=True), *z.chunk(2, -1)], -1),
    "where": lambda z: torch.where(z.imag > 0, z, WEIGHT[0]),
    "in place": written_in_place,
    "over time": lambda z: z.cumsum(1) + nn.functional.pad(z, (0, 0, 1, -1)),
}


def assert_streams(function, x):
    net = Net(lambda _, x: function(x), first=nn.Linear(x.shape[-1], 1))
    assert_same_steps(streamed(graph_of(net, x), x[0])["y"], net(x)[0])


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_operators(name):
    def function(x):
        z = torch.view_as_complex((x + 0).unflatten(-1, (6, 2)))
        return torch.view_as_real(COMPLEX[name](z).resolve_conj())

    assert_streams(function, noise(1, 9, 12))


@pytest.mark.parametrize(
    ("points", "norm"), [(7, "ortho"), (16, None), (256, None), (135, "forward")]
)
def test_transforms_within_a_frame(points, norm):
    def function(x):
        bins = fft.rfft(x, norm=norm)
        back = fft.irfft(bins * torch.exp(1j * bins.abs()), points, norm=norm)
        whole = fft.ifft(fft.fft(torch.complex(x, back)) * 1j, points + 1)
        return torch.cat([bins.real, bins.angle(), back, whole.imag], dim=-1)

    assert_streams(function, noise(1, 4, points))


def test_a_transform_over_two_axes():
    def function(x):
        return fft.irfft2(fft.rfft2(x.unflatten(-1, (3, 10))) * WEIGHT[:3], (3, 10))

    assert_streams(function, noise(1, 4, 30))


class LinearRecurrentUnit(nn.Module):
    def __init__(self):
        super().__init__()
        self.B, self.C = nn.Parameter(WEIGHT[:, :4].clone()), nn.Parameter(WEIGHT[:3].clone())
        self.pole = nn.Parameter(0.9 * WEIGHT[5].sgn())

    def forward(self, x):
        state, states = torch.zeros(6, dtype=torch.cfloat), []
        for driven in (x.to(self.B.dtype) @ self.B.T).unbind(1):
            state = self.pole * state + driven
            states.append(state)
        return (torch.stack(states, 1) @ self.C.T).real


def test_a_loop_over_complex_state():
    x, net = noise(1, 80, 4), LinearRecurrentUnit()
    graph = graph_of(net, x)
    assert_same_steps(streamed(graph, x[0])["y"], net(x)[0])
    assert sum(slot.initial.size for slot in graph.slots.values()) <= 2 * 6 + 1


STFTS = [
    {"n_fft": 16, "hop_length": 8, "center": False},
    {"n_fft": 16, "hop_length": 4, "normalized": True},
    {"n_fft": 20, "hop_length": 8, "win_length": 16, "pad_mode": "constant"},
]


@pytest.mark.parametrize("options", STFTS)
def test_an_stft_and_its_inverse_over_time(options):
    shared = {key: value for key, value in options.items() if key != "pad_mode"}
    window = torch.hamming_window(16)

    def masked(net, x):
        bins = torch.stft(x, window=window, return_complex=True, **options)
        mask = net.layer(bins.abs().mT)[0].mT.sigmoid()
        return torch.istft(bins * mask, window=window, **shared)

    size = options["n_fft"] // 2 + 1
    net, x = Net(masked, layer=nn.GRU(size, size, batch_first=True)), noise(1, 96)
    graph = graph_of(net, x)
    assert cadence_of(graph).frame == options["hop_length"]
    assert_same_steps(streamed(graph, x[0])["y"], net(x)[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: fft.irfft(fft.rfft(x, dim=1).abs(), x.shape[1], 1), "rfft .* whole sequence"),
        (lambda x: torch.complex(x, x).tanh().real, "tanh .* complex values"),
        (lambda x: fft.rfft(x, 4099).abs(), "4,099 is no product"),
        (lambda x: torch.complex(x, x), "view_as_real"),
    ],
)
def test_what_has_no_form_is_refused(function, message):
    with pytest.raises(ExportError, match=message):
        graph_of(Net(lambda _, x: function(x)), noise(1, 9, 4))
