"""Against transformers and mambapy themselves, with options that the golden folders lack."""

import copy

import pytest
import torch
import transformers
from mambapy import mamba as mambapy

from edgessm import nn
from edgessm.errors import EdgessmError
from edgessm.importers import load_model, swap_mixers
from tests.importers.checks import assert_close, shaken

SIZES = {"vocab_size": 11, "hidden_size": 6, "num_hidden_layers": 2, "state_size": 5}
MAMBA2 = {"head_dim": 3, "num_heads": 4, "n_groups": 2, "chunk_size": 4}
LANGUAGE_MODELS = {
    "Mamba": {"use_bias": True, "use_conv_bias": False, "layer_norm_epsilon": 0.01},
    "FalconMamba": {"mixer_rms_eps": 0.02},
    "Mamba2": MAMBA2 | {"time_step_limit": (0.02, 0.05), "layer_norm_epsilon": 0.01},
}
TOKENS = torch.arange(18).view(2, 9) * 7 % 11

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_transformers_models_load_and_swap(name, tmp_path):
    config = getattr(transformers, f"{name}Config")(**SIZES, **LANGUAGE_MODELS[name])
    model = shaken(getattr(transformers, f"{name}ForCausalLM")(config))
    expected = model(TOKENS).logits
    model.save_pretrained(tmp_path / "whole")
    assert_close(load_model(tmp_path / "whole").model(token=TOKENS)["logits"], expected)
    model.backbone.save_pretrained(tmp_path / "headless")
    hidden = model.backbone(TOKENS).last_hidden_state
    assert_close(load_model(tmp_path / "headless").model(token=TOKENS)["y"], hidden)

    assert swap_mixers(model) is model
    assert all(isinstance(layer.mixer, nn.Mamba | nn.Mamba2) for layer in model.backbone.layers)
    assert_close(model(TOKENS).logits, expected)


def test_falcon_mamba_without_its_config_is_not_taken_for_mamba(save):
    model = shaken(transformers.FalconMambaForCausalLM(transformers.FalconMambaConfig(**SIZES)))
    weights = save(model.state_dict())
    with pytest.raises(EdgessmError, match=r"--set model_type=mamba\|falcon_mamba"):
        load_model(weights)
    loaded = load_model(weights, {"model_type": "falcon_mamba"})
    assert_close(loaded.model(token=TOKENS)["logits"], model(TOKENS).logits)


@pytest.mark.parametrize("mup", [False, True])
def test_mambapy_models_load_and_swap(mup, save):
    options = {"d_model": 6, "n_layers": 2, "inner_layernorms": True, "rms_norm_eps": 0.01}
    config = mambapy.MambaConfig(**options, d_state=3, bias=True, mup=mup, mup_base_width=4)
    model, x = shaken(mambapy.Mamba(config)), torch.randn(2, 9, 6)
    expected = model(x)
    assert_close(
        load_model(save(model.state_dict(), options | {"mup": mup})).model(x=x)["y"], expected
    )
    assert_close(swap_mixers(copy.deepcopy(model))(x), expected)

    # mambapy's language model imports mamba_ssm, so its few lines are spelled out here.
    parts = {
        "embedding": torch.nn.Embedding(11, 6),
        "mamba": model,
        "norm_f": mambapy.RMSNorm(6, 0.01, mup),
        "lm_head": torch.nn.Linear(6, 11, bias=False),
    }
    hidden = parts["norm_f"](model(parts["embedding"](TOKENS)))
    path = save(
        torch.nn.ModuleDict(parts).state_dict(), options | {"mup": mup, "mup_base_width": 4}
    )
    logits = load_model(path).model(token=TOKENS)["logits"]
    assert_close(logits, parts["lm_head"](hidden / (6 / 4 if mup else 1)))


def mixer_of_transformers(weights, prefix):
    config = transformers.MambaConfig(hidden_size=64, num_hidden_layers=1)
    mixer = transformers.models.mamba.modeling_mamba.MambaMixer(config, layer_idx=0).eval()
    mixer.load_state_dict({key: weights[prefix + key] for key in mixer.state_dict()})
    return mixer


@pytest.mark.parametrize("name", ["mambalite_kws10", "mambalite_har"])
def test_mambalite(name, public_data):
    from safetensors.torch import load_file

    path = public_data / "checkpoints" / f"{name}.safetensors"
    weights = load_file(path)
    x = torch.randn(1, 30, weights["linear_in.weight"].shape[1])
    inner = x @ weights["linear_in.weight"].T + weights["linear_in.bias"]
    pooled = mixer_of_transformers(weights, "mamba.")(inner).mean(dim=1)
    expected = pooled @ weights["classifier.weight"].T + weights["classifier.bias"]
    assert_close(load_model(path).model(x=x)["logits"][:, -1], expected)


def test_cleanumamba(public_data):
    path = public_data / "checkpoints" / "cleanumamba_mamba.pt"
    weights = torch.load(path, map_location="cpu", weights_only=True)["model_state_dict"]
    expected = x = 0.01 * torch.randn(1, 30, 64)  # as small as what the layers add to it
    for layer in (f"tsfm_Mamba_layers.{index}." for index in range(3)):
        norm = (weights[f"{layer}norm.{key}"].float() for key in ("weight", "bias"))
        normed = torch.nn.functional.layer_norm(expected, [64], *norm)
        expected = expected + mixer_of_transformers(weights, f"{layer}mixer.")(normed)
    assert_close(load_model(path, prefix="tsfm_Mamba_layers").model(x=x)["y"], expected)
    with pytest.raises(EdgessmError, match=r"--prefix tsfm_Mamba_layers\."):
        load_model(path)


def test_layers_may_differ_in_width(save):
    sizes = [(8, 3, 2), (5, 7, 1), (12, 2, 4)]  # channels, states, rank of the step
    layers = torch.nn.ModuleList()
    for channels, states, rank in sizes:
        config = mambapy.MambaConfig(d_model=6, n_layers=1, d_state=states, dt_rank=rank)
        config.d_inner = channels
        layers.append(shaken(mambapy.ResidualBlock(config)))
    x, weights = torch.randn(2, 9, 6), layers.state_dict(prefix="layers.")
    loaded = load_model(save(weights))
    assert_close(loaded.model(x=x)["y"], torch.nn.Sequential(*layers)(x))
    assert loaded.settings["d_state"] == [3, 7, 2]
    del weights["layers.1.mixer.conv1d.bias"]  # only sizes may differ
    with pytest.raises(EdgessmError, match=r"missing keys: layers\.1\.mixer\.conv1d\.bias"):
        load_model(save(weights))
