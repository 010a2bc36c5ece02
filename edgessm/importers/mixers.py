"""The Mamba-1, -2 and -3 mixers of mamba_ssm, transformers and mambapy, as `edgessm.nn` blocks.

A mixer is built from its saved weights, or swapped for one inside a live module.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from edgessm.errors import CheckpointError, EdgessmError
from edgessm.importers.settings import (
    HYBRIDS,
    Choice,
    Config,
    NonNegative,
    Positive,
    Settings,
    flatten,
)
from edgessm.importers.weights import Module, Weights, on_meta
from edgessm.models.mamba import Mamba1Config, Mamba2Config, Mamba3Config, StepLimits
from edgessm.models.stack import StackConfig
from edgessm.nn.mamba import Activation

CONFIGS: dict[str, type[StackConfig]] = {
    "mamba1": Mamba1Config,
    "mamba2": Mamba2Config,
    "mamba3": Mamba3Config,
}
# Classes are known by name, so that their libraries need not be installed and copies count too.
LIBRARIES = {
    **dict.fromkeys(("Mamba", "Mamba2", "Mamba3"), "mamba_ssm"),
    **dict.fromkeys(("MambaMixer", "Mamba2Mixer", "FalconMambaMixer"), "transformers"),
    **dict.fromkeys(("BambaMixer", "FalconH1Mixer", "GraniteMoeHybridMambaLayer"), "transformers"),
    **dict.fromkeys(("NemotronHMamba2Mixer", "Zamba2MambaMixer"), "transformers"),
    "MambaBlock": "mambapy",
}
FiveFactors = tuple[float, float, float, float, float]
ALWAYS_GROUPED = ("falcon_h1", "nemotron_h", "zamba2")  # their norms, in every version
GROUPED_NORM_SINCE = (5, 27)  # the first transformers known to normalize by group on every device


def read_mixer(mixer: Weights, settings: Settings, layout: str) -> str:
    """Decide the mixer's settings, and return its family."""
    activation = settings.config.values.get("hidden_act", "silu")
    if activation not in ("silu", "swish"):
        raise CheckpointError(f"hidden_act is {activation}, and only silu is supported.")
    if mixer.find(r"[BC]_bias|[BC]_norm\."):
        _read_mamba3(mixer, settings)
        return "mamba3"
    if mixer.find(r"x_proj\.|dt_proj\."):
        _read_mamba1(mixer, settings, layout)
        return "mamba1"
    _read_mamba2(mixer, settings, layout)
    return "mamba2"


def build_mixer(weights: Weights, settings: Settings, layout: str) -> tuple[nn.Module, str]:
    """A mixer on its own, and its family."""
    family = read_mixer(weights, settings, layout)
    mixer = on_meta(settings.family_config(CONFIGS[family]).build_mixer)
    if settings.config.values.get("model_type") == "falcon_h1":
        return weights.fill(mixer, _falcon_h1_projections(weights, settings)), family
    return fill(weights, mixer, settings), family


def fill(weights: Weights, module: Module, settings: Settings) -> Module:
    """Fill a module, with ones for the unweighted norms of FalconMamba and of mambapy's muP."""
    weightless = r".*norm\.weight" if settings.values.get("mup") else None
    if "mixer_rms_eps" in settings.values:
        weightless = r".*_layernorm\.weight"
    ones = {
        key: torch.ones(slot.shape)
        for key, slot in module.state_dict().items()
        if weightless and re.fullmatch(weightless, key)
    }
    return weights.fill(module, ones)


def _falcon_h1_projections(mixer: Weights, settings: Settings) -> dict[str, Tensor]:
    """FalconH1 scales its input and the five parts of `in_proj`. Fold that into the weights."""
    d_model, d_ssm = settings.values["d_model"], settings.values["d_ssm"]
    states = settings.values["ngroups"] * settings.values["d_state"]
    sizes = torch.tensor([d_ssm, d_ssm, states, states, d_ssm // settings.values["headdim"]])
    factors = settings.assume("ssm_multipliers", FiveFactors, (1.0,) * 5)
    scale = torch.tensor(factors).repeat_interleave(sizes)
    weight = mixer.take("in_proj.weight", len(scale), d_model) * scale[:, None]
    parts = {"in_proj.weight": weight * settings.assume("ssm_in_multiplier", float, 1.0)}
    for key, factor in (("in_proj.bias", scale), ("out_proj.bias", torch.ones(d_model))):
        # Either projection may have a bias without the other.
        parts[key] = factor * (mixer.take(key, len(factor)) if key in mixer else 0)
    return parts


def read_core(mixer: Weights, settings: Settings) -> None:
    """The settings that Mamba-1 shares with the Mamba Hawkes processes."""
    _read_widths(mixer, settings)
    _read_convolution(mixer, settings)
    settings.known(d_state=mixer.shape("A_log", 2)[1])


def _read_widths(mixer: Weights, settings: Settings) -> int:
    d_model, d_inner = mixer.shape("out_proj.weight", 2)
    settings.known(d_model=d_model, expand=d_inner / d_model)
    return d_inner


def _read_convolution(mixer: Weights, settings: Settings) -> int:
    channels, _, d_conv = mixer.shape("conv1d.weight", 3)
    bias = mixer.find(r"(in|out)_proj\.bias") is not None
    settings.known(d_conv=d_conv, bias=bias, conv_bias="conv1d.bias" in mixer)
    return channels


def _read_mamba1(mixer: Weights, settings: Settings, layout: str) -> None:
    read_core(mixer, settings)
    settings.known(dt_rank=mixer.shape("dt_proj.weight", 2)[1])
    normed = mixer.find(r"(dt|B|C)_layernorm\.") is not None
    may_be_mup = layout == "mambapy" or settings.stated("mup", bool) is not None
    if may_be_mup and settings.assume("mup", bool, False):
        normed = settings.choose("inner_layernorms", bool, False)  # unweighted, so without keys
    else:
        settings.known(inner_layernorms=normed)
    is_falcon = "mixer_rms_eps" in settings.overrides
    if layout == "transformers" and not is_falcon and "model_type" not in settings.config.values:
        # FalconMamba has the same keys as Mamba, since its extra norms have no weights.
        settings.require("model_type", Literal["mamba", "falcon_mamba"], "mamba")
    if is_falcon or settings.stated("model_type", str) == "falcon_mamba":
        settings.known(inner_norm_eps=settings.assume("mixer_rms_eps", Positive, 1e-6))
    elif normed:
        settings.known(inner_norm_eps=settings.assume("norm_eps", Positive, 1e-5))


def _read_mamba2(mixer: Weights, settings: Settings, layout: str) -> None:
    d_inner, conv_channels = _read_widths(mixer, settings), _read_convolution(mixer, settings)
    (heads,) = mixer.shape("A_log", 1)
    group_states = max(1, (mixer.shape("in_proj.weight", 2)[0] - 2 * d_inner - heads) // 2)
    d_ssm, rmsnorm = conv_channels - 2 * group_states, "norm.weight" in mixer
    settings.known(d_ssm=d_ssm, headdim=d_ssm // heads, rmsnorm=rmsnorm)
    if d_ssm != heads:
        settings.known(D_has_hdim=mixer.shape("D", 1) != (heads,))
    ngroups = _read_groups(settings, heads, group_states, 8 if layout == "transformers" else 1)
    settings.assume("dt_limit", StepLimits, None)
    settings.assume("norm_eps", Positive, 1e-5)
    model_type = settings.config.values.get("model_type")
    if rmsnorm and (layout != "transformers" or model_type in HYBRIDS):
        settings.choose("norm_before_gate", bool, False)
    if rmsnorm and ngroups > 1 and layout == "transformers" and model_type not in ALWAYS_GROUPED:
        version = re.findall(r"\d+", settings.stated("transformers_version", str) or "")
        # Earlier, its CUDA kernels normalized by group and its CPU code did not.
        earlier = version and tuple(map(int, version[:2])) < GROUPED_NORM_SINCE
        (settings.require if earlier else settings.assume)("grouped_norm", bool, True)


def _read_groups(settings: Settings, heads: int, group_states: int, default: int) -> int:
    """The weights show only ngroups·d_state."""
    options = tuple(n for n in range(1, heads + 1) if math.gcd(heads, group_states) % n == 0)
    fitting = [n for n in options if settings.stated("d_state", int) in (None, group_states // n)]
    if len(fitting) == 1 and settings.stated("ngroups", int) is None:
        settings.known(ngroups=fitting[0])
    elif group_states == default * 128 and default in options:  # upstream's defaults fit
        settings.choose("ngroups", Choice(options), default)
    else:
        settings.require("ngroups", Choice(options), 1)
    ngroups = settings.values["ngroups"]
    settings.known(d_state=group_states // ngroups)
    return ngroups


def _read_mamba3(mixer: Weights, settings: Settings) -> None:
    d_inner = _read_widths(mixer, settings)
    heads, rank, d_state = mixer.shape("B_bias", 3)
    rows = mixer.shape("in_proj.weight", 2)[0]
    ngroups, angles = divmod(rows - 2 * d_inner - 3 * heads, 2 * rank * d_state)
    is_mimo = mixer.find("mimo_") is not None
    settings.known(d_state=d_state, headdim=d_inner // heads, ngroups=ngroups, is_mimo=is_mimo)
    settings.known(rope_fraction=0.5 if angles == d_state // 4 else 1.0)
    settings.known(is_outproj_norm="norm.weight" in mixer, **{"mimo_rank": rank} if is_mimo else {})
    settings.assume("A_floor", NonNegative, 1e-4)
    # Every mamba_ssm whose language model accepts Mamba-3 layers uses the heavy_tail activation.
    in_language_model = settings.config.values.get("layer") == "Mamba3"
    decide = settings.assume if in_language_model else settings.require
    decide("a_activation", Activation, "heavy_tail")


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


def needs_cuda(module: nn.Module) -> bool:
    """Whether a layer calls mamba_ssm's kernels, so that the module cannot run on a CPU."""
    return any(type(layer).__module__.startswith("mamba_ssm") for layer in module.modules())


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
