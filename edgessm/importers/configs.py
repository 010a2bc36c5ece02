"""Finding the settings that were saved with a checkpoint, under one set of names."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from edgessm.data.config_file import read_config
from edgessm.errors import CheckpointError

SYNONYMS = {
    "bias": ("use_bias",),
    "conv_bias": ("use_conv_bias",),
    "d_model": ("hidden_size", "d_hidden", "width", "dim"),
    "n_layers": ("n_layer", "num_hidden_layers", "num_layers", "num_blocks"),
    "d_state": ("state_size", "ssm_state_size", "state_width", "state_dim", "P"),
    "d_conv": ("conv_kernel", "conv_kernel_size"),
    "dt_rank": ("time_step_rank",),
    "dt_limit": ("time_step_limit",),
    "expand": ("expand_factor",),
    "headdim": ("head_dim", "d_head"),
    "ngroups": ("n_groups",),
    "norm_eps": ("layer_norm_epsilon", "rms_norm_eps"),
    "num_types": ("num_event_types",),
    "tie_embeddings": ("tie_word_embeddings",),
}
OUR_NAMES = {theirs: ours for ours, synonyms in SYNONYMS.items() for theirs in synonyms}
# transformers' hybrids of Mamba-2 and attention. Their configs start the mixer's keys with mamba_.
HYBRIDS = ("bamba", "falcon_h1", "granitemoehybrid", "nemotron_h", "zamba2")
# Parts of a payload or a config that hold settings. Later ones win.
SECTIONS = (
    "args",
    "hparams",
    "hyper_parameters",
    "config",
    "model_config",
    "model_specs",
    "ssm_cfg",
)


class Config(NamedTuple):
    values: dict[str, Any]
    source: str = "the config"
    ignored: str | None = None  # a file beside the weights that is about some other kind of model


def our_name(key: str) -> str:
    name = key.rpartition(".")[2]  # so that ssm_cfg.ngroups is ngroups
    return OUR_NAMES.get(name, name)


def flatten(config: object) -> dict[str, Any]:
    """The settings of a config and of its sections."""
    config = vars(config) if isinstance(config, argparse.Namespace) else config
    if not isinstance(config, Mapping):
        return {}
    values = {our_name(str(key)): value for key, value in config.items()}
    for section in SECTIONS:
        values |= flatten(values.pop(section, None))
    if values.get("model_type") in HYBRIDS:
        values = _mixer_settings_of_hybrid(values)
    values.pop("expand", None)  # transformers keeps a stale one beside intermediate_size
    return values


def _mixer_settings_of_hybrid(values: dict[str, Any]) -> dict[str, Any]:
    own = {
        our_name(key.removeprefix("mamba_")): value
        for key, value in values.items()
        if key.startswith("mamba_")
    }
    values = values | {"headdim": None, "norm_before_gate": False} | own  # head_dim is attention's
    values["d_ssm"] = values["bias"] = None  # the weights show them; the hybrids' meanings vary
    if values["model_type"] == "zamba2":  # its mixer fixes these, whatever the config says
        limit = (values.get("time_step_min", 0.001), None)
        values |= {"dt_limit": limit, "norm_eps": 1e-5, "hidden_act": "silu", "conv_bias": True}
    return values


def find_config(weights: Path, payload: Mapping[Any, Any], named: object = None) -> Config:
    """The config that the user named, or else those inside the checkpoint and beside it."""
    if named is not None:
        path = Path(str(named)).expanduser()
        return Config({}) if str(named).lower() == "none" else Config(_read(path), path.name)
    inside = flatten({section: payload.get(section) for section in SECTIONS})
    source = "the config in the checkpoint"
    beside = file_beside(weights)
    if beside is None:
        return Config(inside, source)
    values = _read(beside)
    model_type = str(values.get("model_type", "mamba")).lower()
    if model_type not in HYBRIDS and not re.search("mamba|mhp|tides|s5|s2p2", model_type):
        return Config(inside, source, ignored=beside.name)
    return Config(values | inside, f"{source} or {beside.name}" if inside else beside.name)


def file_beside(weights: Path) -> Path | None:
    folder = weights.absolute().parent
    candidates = [folder / "config.json", *sorted(folder.glob("*_output.yaml"))]
    if folder.name == "models":  # EasyTPP writes its run's YAML one folder up
        candidates += sorted(folder.parent.glob("*_output.yaml"))
    return next((path for path in candidates if path.is_file()), None)


def _read(path: Path) -> dict[str, Any]:
    try:
        return flatten(read_config(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path.name} cannot be read ({error}). Repair it, or pass --set config=none."
        ) from error
