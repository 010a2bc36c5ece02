import numpy as np
import pytest
import torch
from torch.nn import functional as F

from edgessm.models.thp import THPConfig
from edgessm.nn import State, carry
from edgessm.nn.attention import Ages, attend, events_ago
from tests.random_models import random_backbone


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("length", [1, 7, 32, 75])
@pytest.mark.parametrize(("size", "key_heads"), [(2, 3), (5, 1), (40, 3)])
def test_attention_is_torchs_under_a_banded_mask(length, size, key_heads):
    torch.manual_seed(0)
    query, slope = normal(2, length, 3, 4), normal(2, length, 3)
    keys, values = (normal(2, size - 1 + length, key_heads, width) for width in (4, 6))
    span = 1 + (size - 1) * torch.rand(2, length, dtype=torch.float64)
    mixed, distance = attend(query, slope, keys, values, events_ago(size, query), span)

    ago = (torch.arange(length)[:, None] + size - 1 - torch.arange(size - 1 + length)).double()
    share = torch.where(ago < 0, 0, (span[..., None] - ago).clamp(0, 1))
    bias = share.log()[:, None] - slope.mT[..., None] * ago
    positions = torch.arange(keys.shape[1]).double()[:, None, None].expand_as(keys[..., :1])
    heads = (x.transpose(1, 2) for x in (query, keys, torch.cat([values, positions], dim=-1)))
    expected = F.scaled_dot_product_attention(*heads, bias, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(mixed, expected[..., :-1])
    torch.testing.assert_close(distance, ago[:, :1] - expected[..., -1])


def test_ages_keep_their_digits_after_a_long_silence():
    gap = torch.tensor([[1e9, 1e-3, 2e-3, 4e-3]])
    ages, state = Ages(3), State()
    for one in gap.split(1, dim=1):
        with carry(state):
            stepped = ages(one)
    for found in (stepped[0, 0, 0], ages(gap)[0, 0, -1, -3:]):
        np.testing.assert_allclose(found, [6e-3, 4e-3, 0], rtol=1e-4)


@torch.no_grad()
def test_thp_sees_its_span_and_no_unfilled_position():
    sizes = {"d_model": 6, "n_layers": 1}
    short, long = (random_backbone(THPConfig(**sizes, max_span=n)).double() for n in (5, 50))
    torch.manual_seed(0)
    x, gap = normal(1, 70, 6), normal(1, 70).abs()
    whole = short(x, gap)
    for last in (0, 3, 4, 33, 69):
        seen = slice(max(last - 4, 0), last + 1)
        torch.testing.assert_close(long(x[:, seen], gap[:, seen])[:, -1], whole[:, last])


def test_training_memory_is_linear_in_length():
    backbone = THPConfig(d_model=8, n_layers=1, max_span=16).build()

    def kept_values(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
            backbone(torch.ones(1, length, 8), torch.ones(1, length))
        return sum(sizes)

    assert kept_values(1024) <= 8 * kept_values(128)
