"""Swapping mixers, and taking them out of transformers' hybrids, against their own libraries."""

import re

import numpy as np
import pytest
import torch
import transformers
from mambapy import mamba as mambapy

from edgessm import nn
from edgessm.errors import CheckpointError, EdgessmError
from edgessm.graph.interpreter import Interpreter
from edgessm.importers import load_model, swap_mixers
from tests.importers.checks import assert_close, shaken
from tests.tracing.streaming import graph_of

TOKENS = torch.arange(18).view(2, 9) * 7 % 11
SIZES = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 12}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
MIXER = {"mamba_n_heads": 8, "mamba_d_head": 2, "mamba_n_groups": 2, "mamba_d_state": 5}
MIXER |= {"mamba_chunk_size": 4, "num_hidden_layers": 2, "rms_norm_eps": 0.01}
NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 2, "n_groups": 2, "ssm_state_size": 5}
NEMOTRON |= {"chunk_size": 4, "head_dim": 4, "layer_norm_epsilon": 0.01}
FALCON = MIXER | {"mamba_d_ssm": 16, "ssm_in_multiplier": 0.7, "projectors_bias": True}
FALCON |= {"ssm_multipliers": [0.5, 0.8, 1.2, 1.5, 2.0]}
HYBRIDS = [
    ("NemotronH", NEMOTRON | {"hybrid_override_pattern": "M*-", "time_step_limit": (0.02, 0.05)}),
    ("Bamba", MIXER | {"attn_layer_indices": [1], "mamba_proj_bias": True}),
    ("FalconH1", FALCON),
    ("FalconH1", FALCON | {"mamba_rms_norm": True, "mamba_proj_bias": True}),
    (
        "GraniteMoeHybrid",
        MIXER | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 8},
    ),
    (
        "Zamba2",
        {"num_hidden_layers": 2, "layers_block_type": ["mamba", "hybrid"], "chunk_size": 4}
        | {"n_mamba_heads": 4, "mamba_ngroups": 2, "mamba_d_state": 5, "time_step_min": 0.05},
    ),
]

pytestmark = pytest.mark.usefixtures("seeded_without_gradients")


def build(name, options):
    if not hasattr(transformers, f"{name}Config"):
        pytest.skip(f"this transformers has no {name}")
    config = getattr(transformers, f"{name}Config")(**SIZES, **options)
    return shaken(getattr(transformers, f"{name}ForCausalLM")(config))


def refusal(folder):
    with pytest.raises(CheckpointError) as caught:
        load_model(folder)
    return str(caught.value)


@pytest.mark.parametrize(("name", "options"), HYBRIDS)
def test_mixers_are_swapped(name, options):
    model = build(name, options)
    expected = model(TOKENS, use_cache=False).logits
    assert any(isinstance(part, nn.Mamba2) for part in swap_mixers(model).modules())
    assert_close(model(TOKENS, use_cache=False).logits, expected)


@pytest.mark.parametrize(("name", "options"), HYBRIDS)
def test_attention_is_named_and_each_suggested_mixer_imports(name, options, tmp_path):
    model, x = build(name, options), torch.randn(2, 9, 8)
    model.save_pretrained(tmp_path)
    message = refusal(tmp_path)
    assert re.search("attends? over all earlier events", message) and "FILE.py" not in message
    prefixes = re.findall(r"--prefix ([\w.]*\w)", message)
    assert prefixes
    for prefix in prefixes:
        mixer = model.get_submodule(prefix.replace("backbone.", "model."))
        assert_close(load_model(tmp_path, prefix=prefix).model(x=x)["y"], mixer(x))


def test_a_nemotron_without_attention_imports_whole(tmp_path):
    model = build("NemotronH", NEMOTRON | {"hybrid_override_pattern": "M-M", "mlp_bias": True})
    model.save_pretrained(tmp_path)
    expected = model(TOKENS, use_cache=False).logits
    assert_close(load_model(tmp_path).model(token=TOKENS)["logits"], expected)


def test_a_nemotron_module_streams_unless_it_attends():
    """Its positions and masks, which only attention reads, are not to blame."""
    model = build("NemotronH", NEMOTRON | {"hybrid_override_pattern": "M-", "use_cache": False})
    interpreter = Interpreter(graph_of(model))
    rows = [interpreter.call("step", {"token": x})["logits"] for x in TOKENS[0].int().numpy()]
    assert_close(torch.tensor(np.stack(rows)), model(TOKENS).logits[0])
    with pytest.raises(EdgessmError, match=r"layers\.1\.mixer \(NemotronHAttention\)") as caught:
        graph_of(build("NemotronH", NEMOTRON | {"hybrid_override_pattern": "M*"}))
    assert "arange" not in str(caught.value)


def test_experts_are_named(tmp_path):
    experts = {"moe_intermediate_size": 4, "moe_shared_expert_intermediate_size": 4}
    model = build("NemotronH", NEMOTRON | experts | {"hybrid_override_pattern": "ME"})
    model.save_pretrained(tmp_path)
    assert "layers [1] are mixtures of experts" in refusal(tmp_path)


def test_a_gated_delta_net_is_not_offered_as_a_mamba_mixer(tmp_path):
    options = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    options |= {"linear_key_head_dim": 2, "linear_value_head_dim": 2, "head_dim": 8}
    build("Qwen3Next", options | {"mlp_only_layers": [0, 1]}).save_pretrained(tmp_path)
    message = refusal(tmp_path)
    assert "model.layers.1.self_attn attends" in message and "--prefix" not in message


def test_a_swapped_model_streams_and_keeps_its_keys():
    model = shaken(mambapy.Mamba(mambapy.MambaConfig(d_model=6, n_layers=2)))
    x, keys, state, steps = torch.randn(2, 9, 6), set(model.state_dict()), nn.State(), []
    expected = model(x)
    assert set(swap_mixers(model).state_dict()) == keys
    for event in x.split(1, dim=1):
        with nn.carry(state):
            steps.append(model(event))
    assert_close(torch.cat(steps, dim=1), expected)


def test_a_mamba_ssm_mixer_is_known_by_its_name_and_attributes():
    """mamba_ssm needs a GPU to import, so a module with its keys and attributes stands in."""
    options = {"ngroups": 2, "norm_before_gate": True, "dt_limit": (0.0, 0.03)}
    ours, x = shaken(nn.Mamba2(6, 4, headdim=3, **options)), torch.randn(2, 9, 6)
    theirs = type("Mamba2", (torch.nn.Module,), {"__module__": "mamba_ssm"})()
    vars(theirs).update(options, d_model=6)
    theirs._modules, theirs._parameters = ours._modules, ours._parameters
    assert_close(swap_mixers(theirs)(x, inference_params=None), ours(x))


def test_a_module_with_nothing_to_swap():
    with pytest.raises(EdgessmError, match="Sequential has no mixer"):
        swap_mixers(torch.nn.Sequential(nn.Mamba(4)))
