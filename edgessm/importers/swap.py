"""Putting our Mamba blocks in the place of other libraries' inside a user's module."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from edgessm.errors import CheckpointError, EdgessmError
from edgessm.importers.configs import Config, flatten
from edgessm.importers.mamba import build_mixer
from edgessm.importers.settings import Settings
from edgessm.importers.weights import Weights

# Classes are known by name, so that their libraries need not be installed and copies count too.
LIBRARIES = {
    **dict.fromkeys(("Mamba", "Mamba2", "Mamba3"), "mamba_ssm"),
    **dict.fromkeys(("MambaMixer", "Mamba2Mixer", "FalconMambaMixer"), "transformers"),
    **dict.fromkeys(("BambaMixer", "FalconH1Mixer", "GraniteMoeHybridMambaLayer"), "transformers"),
    **dict.fromkeys(("NemotronHMamba2Mixer", "Zamba2MambaMixer"), "transformers"),
    "MambaBlock": "mambapy",
}


def swap_mixers(module: nn.Module, settings: Mapping[str, object] | None = None) -> nn.Module:
    """Replace each mixer of mamba_ssm, transformers or mambapy by an `edgessm.nn` block.

    The blocks have the same weights and keys. They ignore caches and masks that their callers
    pass. `module` is changed in place and returned; a bare mixer gives its replacement.
    """
    found = [
        (name, part)
        for name, part in module.named_modules(remove_duplicate=False)
        if _is_mixer(part)
    ]
    if not found:
        raise EdgessmError(
            f"{type(module).__name__} has no mixer of mamba_ssm, transformers or mambapy."
        )
    # All are built first, so that a failure changes nothing. A shared mixer stays shared.
    blocks = {mixer: _replacement(name, mixer, settings or {}) for name, mixer in found}
    for name, mixer in found:
        if name:
            module.set_submodule(name, blocks[mixer])
    return blocks.get(module, module)


def _is_mixer(module: nn.Module) -> bool:
    ours = type(module).__module__.startswith("edgessm.")
    return _library_of(module) is not None and hasattr(module, "in_proj") and not ours


def _library_of(module: nn.Module) -> str | None:
    return LIBRARIES.get(type(module).__name__)


def _replacement(name: str, mixer: nn.Module, overrides: Mapping[str, object]) -> nn.Module:
    weights = Weights(mixer.state_dict())
    settings = Settings(overrides, Config(_attributes(mixer), "the module"))
    try:
        block, _ = build_mixer(weights, settings, str(_library_of(mixer)))
        weights.check_used()
        settings.check()
    except EdgessmError as error:
        raise CheckpointError(f"{name or type(mixer).__name__}: {error}") from error
    block.register_forward_pre_hook(_only_the_input, with_kwargs=True)
    like = next(mixer.parameters())
    return block.to(like.device, like.dtype).train(mixer.training)


def _attributes(mixer: nn.Module) -> dict[str, Any]:
    """A live mixer's attributes, and those of its config, serve as the config of its weights."""
    config = getattr(mixer, "config", None)
    model_type = getattr(config, "model_type", None)
    values = flatten(getattr(config, "__dict__", {}) | {"model_type": model_type})
    values |= flatten(vars(mixer))
    norm = getattr(mixer, "norm", None)
    if hasattr(mixer, "mup_vector"):
        values |= _falcon_h1_attributes(mixer)
    if eps := getattr(norm, "variance_epsilon", None):
        values["norm_eps"] = eps
    values["hidden_act"] = values.get("activation", "silu")
    values["grouped_norm"] = hasattr(norm, "group_size")
    return values


def _falcon_h1_attributes(mixer: Any) -> dict[str, Any]:
    """This mixer keeps no config. Its multipliers are a vector over z, x, B, C and the step."""
    width, states = mixer.intermediate_size, mixer.groups_time_state_size
    starts = [0, width, 2 * width, 2 * width + states, -1]
    return {
        "model_type": "falcon_h1",
        "bias": None,
        "ssm_multipliers": mixer.mup_vector.flatten()[starts].tolist(),
        "norm_before_gate": getattr(mixer.norm, "norm_before_gate", False),
    }


def _only_the_input(
    block: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return arguments[:1] or (options.get("hidden_states", options.get("u", options.get("x"))),), {}
