"""A checkpoint's settings: from the weights, then from `--set`, then from its config.

Libraries name the same setting differently, so configs are read under one set of names. A choice
that changes the outputs is never guessed.
"""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args

from pydantic import Field, TypeAdapter, ValidationError

from edgessm.data.config_file import read_config
from edgessm.errors import CheckpointError
from edgessm.models.base import BackboneConfig

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
FamilyConfig = TypeVar("FamilyConfig", bound=BackboneConfig)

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
CANONICAL_NAMES = {other: name for name, others in SYNONYMS.items() for other in others}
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


def _canonical_name(key: str) -> str:
    name = key.rpartition(".")[2]  # so that ssm_cfg.ngroups is ngroups
    return CANONICAL_NAMES.get(name, name)


def flatten(config: object) -> dict[str, Any]:
    """The settings of a config and of its sections."""
    config = vars(config) if isinstance(config, argparse.Namespace) else config
    if not isinstance(config, Mapping):
        return {}
    values = {_canonical_name(str(key)): value for key, value in config.items()}
    for section in SECTIONS:
        values |= flatten(values.pop(section, None))
    if values.get("model_type") in HYBRIDS:
        values = _mixer_settings_of_hybrid(values)
    values.pop("expand", None)  # transformers keeps a stale one beside intermediate_size
    return values


def _mixer_settings_of_hybrid(values: dict[str, Any]) -> dict[str, Any]:
    own = {
        _canonical_name(key.removeprefix("mamba_")): value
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
    beside = config_beside(weights)
    if beside is None:
        return Config(inside, source)
    values = _read(beside)
    model_type = str(values.get("model_type", "mamba")).lower()
    if model_type not in HYBRIDS and not re.search("mamba|mhp|tides|s5|s2p2", model_type):
        return Config(inside, source, ignored=beside.name)
    return Config(values | inside, f"{source} or {beside.name}" if inside else beside.name)


def config_beside(weights: Path) -> Path | None:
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


class Choice(tuple[int, ...]):
    """The kind of a setting that is one of these integers."""


class Settings:
    """An importer states what the weights show, and then asks for the rest."""

    def __init__(self, overrides: Mapping[str, object], config: Config) -> None:
        self.overrides = {_canonical_name(key): value for key, value in overrides.items()}
        self.config = config
        self.values: dict[str, Any] = {}
        self.assumed: dict[str, object] = {}
        self._config_matches = False  # whether a size in the config agrees with the weights
        self._undecided: dict[str, str] = {}  # what the user must still set, with the choices

    def known(self, **facts: Any) -> None:
        """Record what the weights show. Neither `--set` nor the config may say otherwise."""
        for name, fact in facts.items():
            self.values[name] = fact
            stated = self.config.values.get(name)
            if name in self.overrides:
                if self.stated(name, type(fact)) != fact:
                    given = f"--set {name}={self.overrides[name]}"
                    raise CheckpointError(f"{given} contradicts the weights, which have {fact}.")
            elif isinstance(stated, int | float) and isinstance(fact, int | float):
                if stated != fact:
                    raise CheckpointError(
                        f"{self.config.source} gives {name} as {stated}, but the weights have "
                        f"{fact}. If it belongs to another model, pass --set config=none, or "
                        "--set config=FILE for the right one."
                    )
                self._config_matches |= type(fact) is int

    def stated(self, name: str, kind: Any) -> Any:
        """What `--set` or the config says, or None."""
        value = self.overrides.get(name, self.config.values.get(name))
        if value is None:
            return None
        if isinstance(kind, Choice):
            kind, value = Literal[tuple(kind)], self.stated(name, int)
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            where = "--set" if name in self.overrides else f"{self.config.source} has"
            reason = error.errors()[0]["msg"].replace("Input", "It")
            raise CheckpointError(f"{where} {name}={value}. {reason}.") from None

    def assume(self, name: str, kind: Any, default: Any) -> Any:
        """A seldom changed setting, such as an epsilon: as stated, or upstream's default."""
        value = self.stated(name, kind)
        if not self._is_stated(name):
            value = self.assumed[name] = default
        self.values[name] = value
        return value

    def choose(self, name: str, kind: Any, default: Any) -> Any:
        """A choice that changes the outputs. Only a config of this model implies the default."""
        if self._config_matches:
            return self.assume(name, kind, default)
        return self.require(name, kind, default)

    def require(self, name: str, kind: Any, placeholder: Any) -> Any:
        """A choice with no default. While it is undecided, `placeholder` serves until `check`."""
        if not self._is_stated(name):
            choices = kind if isinstance(kind, Choice) else get_args(kind) or ["NUMBER"]
            self._undecided[name] = "true|false" if kind is bool else "|".join(map(str, choices))
        return self.assume(name, kind, placeholder)

    def time_scale(self) -> float:
        """The factor from the user's unit of time to the one that the model was trained in."""
        return self.assume("time_scale", Positive, 1.0)

    def family_config(self, family: type[FamilyConfig], **more: Any) -> FamilyConfig:
        values = {name: self.values[name] for name in family.model_fields if name in self.values}
        try:
            return family(**values | more)
        except ValidationError as error:
            problem = error.errors()[0]
            raise CheckpointError(
                f"the shapes of the weights do not fit together: they imply "
                f"{problem['loc'][0]}={problem['input']}."
            ) from None

    def check(self) -> None:
        """Refuse settings that nothing read, and choices that are still undecided."""
        if unknown := [name for name in self.overrides if name not in self.values]:
            raise CheckpointError(
                f"--set {unknown[0]} does not apply to this model. "
                f"Its settings are: {', '.join(self.values) or 'none'}."
            )
        if self._undecided:
            flags = " ".join(f"--set {name}={choices}" for name, choices in self._undecided.items())
            raise CheckpointError(
                "neither the weights nor a config say how this model was built, and the choices "
                f"give different outputs. Pass what it was trained with: {flags}"
            )

    def _is_stated(self, name: str) -> bool:
        return self.overrides.get(name, self.config.values.get(name)) is not None
