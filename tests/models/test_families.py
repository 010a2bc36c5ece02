import numpy as np
import pytest
import torch
from hypothesis import given, settings

from edgessm.errors import EdgessmError
from edgessm.models import FAMILIES
from edgessm.models import s5 as modes
from edgessm.nn import State, carry
from tests.random_models import backbone_configs, random_backbone

LENGTH = 6


def events(width, length=LENGTH, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    gap = torch.rand(2, length, generator=generator, dtype=dtype)
    gap[:, 2] = 0
    return torch.randn(2, length, width, generator=generator, dtype=dtype), gap


def in_pieces(backbone, x, gap, sizes):
    state, outputs = State(), []
    for piece in zip(x.split(sizes, dim=1), gap.split(sizes, dim=1), strict=True):
        with carry(state):
            outputs.append(backbone(*piece))
    return torch.cat(outputs, dim=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_and_every_split_equal_the_sequence_pass(family):
    @settings(max_examples=15)
    @given(backbone_configs(family))
    @torch.no_grad()
    def check(config):
        backbone, (x, gap) = random_backbone(config).double(), events(config.d_model)
        whole = backbone(x, gap)
        for sizes in [1, *([cut, LENGTH - cut] for cut in range(1, LENGTH))]:
            torch.testing.assert_close(in_pieces(backbone, x, gap, sizes), whole)

    check()


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_train_every_parameter_on_gaps_of_any_size(family):
    torch.manual_seed(0)
    backbone = random_backbone(FAMILIES[family](d_model=8, n_layers=2)).train()
    x, _ = events(8, 12, torch.float32)
    gap = torch.tensor([0, 1e-6, 1, 1e4, 0.3, 2] * 2).repeat(2, 1)
    (backbone(x, gap) * x).sum().backward()
    for name, parameter in backbone.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name


@pytest.mark.parametrize("family", FAMILIES)
def test_timed_says_whether_the_gap_matters(family):
    backbone = random_backbone(FAMILIES[family](d_model=8, n_layers=1))
    x, gap = events(8, dtype=torch.float32)
    assert torch.equal(backbone(x, gap), backbone(x, 2 * gap)) != backbone.timed


@torch.no_grad()
def test_mhp_with_constant_b_and_c_is_a_sum_of_exponential_kernels():
    mixer = FAMILIES["mhp"](d_model=2, d_state=3).build_mixer().double()
    x, gap = events(4)
    b, c = torch.tensor([0.5, -1.0, 2.0]).double(), torch.tensor([1.0, 0.3, -0.7]).double()
    z = torch.ones_like(x)
    actual = mixer.mix(x, z, gap[..., None], b.expand(2, LENGTH, 3), c.expand(2, LENGTH, 3))

    # Event i holds its input through the gap before it, and fades from then on.
    decay, time = mixer.A_log.exp(), gap.cumsum(dim=1)
    age = (time[:, :, None] - time[:, None])[..., None, None]
    held = -torch.expm1(-decay * gap[..., None, None]) / decay * x[..., None]
    earlier = torch.ones(LENGTH, LENGTH).tril()[..., None]
    kernels = (torch.exp(-decay * age.abs()) * held[:, None] * b * c).sum(dim=-1)
    y = (earlier * kernels).sum(dim=2) + mixer.D * x
    torch.testing.assert_close(actual, mixer.out_proj(y * torch.nn.functional.silu(z)))


@torch.no_grad()
def test_amhp_with_a_constant_time_scale_is_mhp_on_a_faster_clock():
    sizes = {"d_model": 5, "n_layers": 2}
    adaptive = random_backbone(FAMILIES["amhp"](**sizes, ablation_mode="time_scaling_only"))
    plain = FAMILIES["mhp"](**sizes).build()
    assert not plain.load_state_dict(adaptive.state_dict(), strict=False).missing_keys
    for layer in adaptive.layers:
        layer.mixer.W_T_l.weight.zero_()
        layer.mixer.W_T_l.bias.fill_(np.log(np.expm1(3)))
    x, gap = events(5, dtype=torch.float32)
    torch.testing.assert_close(adaptive(x, gap), plain(x, 3 * gap))


@pytest.mark.parametrize("dt", [1e-9, 1e-4, 0.3, 50.0])
def test_zero_order_hold_keeps_its_digits_at_any_step(dt):
    pole = np.array([-0.5 + 2j, -1e-3 + 0.1j, -4 + 0j])
    parts = (torch.tensor(part, dtype=torch.float32) for part in (pole.real, pole.imag, [dt]))
    _, gain = modes.zero_order_hold(*parts)
    np.testing.assert_allclose(torch.complex(*gain), np.expm1(dt * pole) / pole, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("mamba2", {"headdim": 7}, "headdim"),
        ("mamba2", {"d_ssm": 256}, "d_ssm"),
        ("mamba3", {"ngroups": 3}, "ngroups"),
        ("mamba3", {"d_state": 7}, "even"),
    ],
)
def test_sizes_that_do_not_fit_are_named(family, options, cause):
    with pytest.raises(EdgessmError, match=cause):
        FAMILIES[family](**options).build()
