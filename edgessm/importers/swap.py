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
    values = flatten(getattr(config, "__dict__", {})) | flatten(vars(mixer))
    values["model_type"] = getattr(config, "model_type", None)
    values["hidden_act"] = values.get("activation", "silu")
    values["grouped_norm"] = hasattr(getattr(mixer, "norm", None), "group_size")
    return values


def _only_the_input(
    block: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return arguments[:1] or (options.get("hidden_states", options.get("u", options.get("x"))),), {}
