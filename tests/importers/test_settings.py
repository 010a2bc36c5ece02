import json
import re

import pytest

from edgessm.errors import CheckpointError
from edgessm.importers import load_model
from tests.golden_cases import GOLDEN
from tests.importers.checks import assert_matches_golden

OPEN_WITHOUT_A_CONFIG = {
    "mhp": {},
    "mamba1_hf": {"model_type": "mamba"},
    "mamba1_mambapy": {},
    "s5_pytorch_block": {},
    "amhp_so": {"dataset_type": "so", "ablation_mode": "full"},
    "mamba2_hf": {"ngroups": "2"},
    "mamba2_ssm_options": {"ngroups": "2", "norm_before_gate": "true"},
    "mamba3_siso": {"a_activation": "heavy_tail"},
    "mamba3_block_softplus": {"a_activation": "softplus"},
    "s2p2": {"pre_norm": "false", "post_norm": "true", "int_backward_variant": "true"},
    "tides_options": {"learn_lambda": "stable", "discretization": "bilinear"},
    "tides_lti": {"conj_sym": True, "learn_lambda": "softplus", "discretization": "zoh"},
}


@pytest.mark.parametrize("name", OPEN_WITHOUT_A_CONFIG)
def test_open_choices_are_asked_for_all_at_once(name, golden_weights, save):
    path, answers = save(golden_weights(name)), OPEN_WITHOUT_A_CONFIG[name]
    if answers:
        with pytest.raises(CheckpointError) as refusal:
            load_model(path)
        assert set(re.findall(r"--set (\w+)=", str(refusal.value))) >= set(answers)
    assert_matches_golden(load_model(path, answers).model, name)


def test_a_config_that_omits_a_key_means_the_default_and_says_so():
    loaded = load_model(GOLDEN / "s2p2_plain")
    assert loaded.assumed["pre_norm"] is True and loaded.settings["pre_norm"] is True
    assert "pre_norm" not in load_model(GOLDEN / "s2p2").assumed
    assert load_model(GOLDEN / "mamba3_siso").assumed["a_activation"] == "heavy_tail"


def test_no_config_implies_a_bare_mamba3_mixers_activation(golden_weights, save):
    path = save(golden_weights("mamba3_block_softplus"), {"d_model": 16, "d_state": 16})
    with pytest.raises(CheckpointError, match=re.escape("--set a_activation=softplus|heavy_tail")):
        load_model(path)


def test_older_transformers_leave_the_grouping_of_the_norm_open(golden_weights, save):
    config = {"model_type": "mamba2", "n_groups": 2, "transformers_version": "4.57.1"}
    path = save(golden_weights("mamba2_hf"), config)
    with pytest.raises(CheckpointError, match="--set grouped_norm="):
        load_model(path)
    assert (
        load_model(path, {"grouped_norm": "false"}).model.backbone.layers[0].mixer.norm.groups == 1
    )


def test_set_overrides_the_config_under_either_name():
    changes = {"layer_norm_epsilon": "1e-3", "dt_limit": "(0.01, inf)"}
    settings = load_model(GOLDEN / "mamba2_hf", changes).settings
    assert (settings["norm_eps"], settings["dt_limit"]) == (1e-3, (0.01, None))
    json.dumps(settings, allow_nan=False)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("mhp", {"colour": "red"}, "--set colour does not apply.*norm_eps"),
        ("mhp", {"max_time": "5"}, "--set max_time does not apply"),
        ("mamba1_hf", {"time_scale": 2}, "--set time_scale does not apply"),
        ("mhp", {"d_model": "32"}, "contradicts the weights, which have 16"),
        ("mhp", {"time_scale": "0"}, "greater than 0"),
        ("mhp", {"time_scale": "nan"}, "time_scale=nan"),
        ("amhp", {"dataset_type": "taxi"}, "'default', 'so' or 'retweet'"),
        ("mamba2_ssm", {"ngroups": 3}, "1, 2 or 4"),
        ("s2p2", {"int_forward_variant": "true"}, "int_forward_variant is not supported"),
        ("s5_pytorch", {"liquid": "true"}, "not supported"),
        ("mhp", {"config": "absent.json"}, "absent.json cannot be read"),
    ],
)
def test_bad_settings(name, settings, cause):
    with pytest.raises(CheckpointError, match=cause):
        load_model(GOLDEN / name, settings)


def test_a_config_that_contradicts_the_weights(golden_weights, save):
    path = save(golden_weights("mhp"), {"hidden_size": 768})
    with pytest.raises(CheckpointError, match=r"config.json gives d_model as 768.*config=none"):
        load_model(path)
    assert_matches_golden(load_model(path, {"config": "none"}).model, "mhp")
    assert_matches_golden(load_model(path, {"config": GOLDEN / "mhp/config.json"}).model, "mhp")


@pytest.mark.parametrize("config", [{"model_type": "bert", "hidden_size": 768}, {"port": 80}, [1]])
def test_an_unrelated_config_neither_blocks_nor_answers(config, golden_weights, save):
    assert_matches_golden(load_model(save(golden_weights("mhp"), config)).model, "mhp")
    with pytest.raises(CheckpointError, match="--set ablation_mode"):
        load_model(save(golden_weights("amhp"), config))


def test_a_damaged_config_is_not_passed_over(golden_weights, save):
    path = save(golden_weights("mhp"))
    path.with_name("config.json").write_text('{"d_model": 1')
    with pytest.raises(CheckpointError, match=r"config\.json cannot be read"):
        load_model(path)


def test_a_model_trained_here_keeps_its_own_settings(save):
    with pytest.raises(CheckpointError, match="d_model does not apply"):
        load_model(save({"edgessm_format": 1}), {"d_model": "8"})


def test_another_activation_is_refused(golden_weights, save):
    with pytest.raises(CheckpointError, match="hidden_act is gelu"):
        load_model(save(golden_weights("mamba1_hf"), {"model_type": "mamba", "hidden_act": "gelu"}))
