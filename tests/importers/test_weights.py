import json
import re

import pytest
import torch

from edgessm.errors import CheckpointError
from edgessm.importers import load_model
from tests.golden_cases import GOLDEN

ONE_OF_EACH = [
    "mhp",
    "amhp",
    "mamba1_ssm",
    "mamba2_ssm_options",
    "mamba3_mimo_options",
    "s2p2",
    "s5_pytorch_block",
    "tides_forecast",
]
KEY = "encoder.mamba.layers.1.mixer.D"


@pytest.fixture
def load_changed(golden_weights, save):
    def load(name, changes):
        weights = {k: v for k, v in (golden_weights(name) | changes).items() if v is not None}
        return load_model(save(weights, json.loads((GOLDEN / name / "config.json").read_text())))

    return load


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({KEY: None}, f"missing keys: {KEY}"),
        ({"extra.weight": torch.ones(1)}, "unused keys: extra.weight"),
        ({KEY: torch.full((32,), torch.nan)}, f"{KEY} holds NaN"),
        ({KEY: torch.full((32,), 1e300, dtype=torch.float64)}, "infinite"),
        ({KEY: torch.ones(31)}, f"{KEY} has shape [31], but the rest of the model implies [32]"),
        ({KEY: torch.ones(32, dtype=torch.int8)}, "not a dense tensor of floats"),
        ({"encoder.layer_stack.0.slf_attn.w_qs.weight": torch.ones(1)}, "cannot stream"),
    ],
)
def test_bad_weights_are_named(changes, cause, load_changed):
    with pytest.raises(CheckpointError, match=re.escape(cause)):
        load_changed("mhp", changes)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_wrong_shape_where_sizes_are_read_is_refused(name, golden_weights, load_changed):
    for key, tensor in golden_weights(name).items():
        if tensor.ndim > 1 and not re.search(
            r"\.[1-9]\.|embedding|mark_emb|output_proj|delta_net", key
        ):
            with pytest.raises(CheckpointError):
                load_changed(name, {key: tensor[:1] if len(tensor) > 1 else tensor[0]})


def test_attention_layers_are_refused(golden_weights, load_changed):
    mixer = [key for key in golden_weights("mamba2_ssm") if ".1.mixer." in key]
    with pytest.raises(CheckpointError, match=r"layers \[1\] attend.*cannot stream"):
        load_changed("mamba2_ssm", {key: None for key in mixer if "_proj." not in key})


@pytest.mark.parametrize("key", ["lm_head.weight", "backbone.norm_f.weight"])
def test_a_language_model_needs_its_ends(key, load_changed):
    with pytest.raises(CheckpointError, match=f"missing keys: {key}"):
        load_changed("mamba2_hf", {key: None})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("layers.0.mixer.A_log layers.1.mixer.o_proj.weight", r"layers \[1\] attend"),
        ("a.gated.A_log a.gated.in_proj_qkvz.weight b.weight", r"are known\. To export it whole"),
    ],
)
def test_hybrids_are_refused_for_what_they_are(keys, message, tmp_path):
    torch.save({key: torch.ones(2, 2) for key in keys.split()}, tmp_path / "hybrid.pt")
    with pytest.raises(CheckpointError, match=message):
        load_model(tmp_path / "hybrid.pt")
