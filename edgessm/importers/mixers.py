"""The settings of a Mamba-1, -2 or -3 mixer, as mamba_ssm, transformers and mambapy save it."""

import math
import re

import torch
from torch import Tensor

from edgessm.errors import CheckpointError
from edgessm.importers.configs import HYBRIDS
from edgessm.importers.settings import Choice, NonNegative, Positive, Settings
from edgessm.importers.weights import Module, Weights
from edgessm.models.mamba1 import Mamba1Config
from edgessm.models.mamba2 import Mamba2Config, StepLimits
from edgessm.models.mamba3 import Mamba3Config
from edgessm.models.stack import StackConfig
from edgessm.nn.mamba3 import Activation

CONFIGS: dict[str, type[StackConfig]] = {
    "mamba1": Mamba1Config,
    "mamba2": Mamba2Config,
    "mamba3": Mamba3Config,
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
        _read_mamba1(mixer, settings)
        return "mamba1"
    _read_mamba2(mixer, settings, layout)
    return "mamba2"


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


def falcon_h1_projections(mixer: Weights, settings: Settings) -> dict[str, Tensor]:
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


def _read_mamba1(mixer: Weights, settings: Settings) -> None:
    read_core(mixer, settings)
    settings.known(dt_rank=mixer.shape("dt_proj.weight", 2)[1])
    normed = mixer.find(r"(dt|B|C)_layernorm\.") is not None
    if settings.stated("mup", bool) is not None and settings.assume("mup", bool, False):
        normed = settings.choose(
            "inner_layernorms", bool, False
        )  # unweighted, so they have no keys
    else:
        settings.known(inner_layernorms=normed)
    if (
        settings.stated("model_type", str) == "falcon_mamba"
        or "mixer_rms_eps" in settings.overrides
    ):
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
    # mamba_ssm's language model has accepted Mamba-3 layers only since it took up the heavy tail.
    in_language_model = settings.config.values.get("layer") == "Mamba3"
    decide = settings.assume if in_language_model else settings.require
    decide("a_activation", Activation, "heavy_tail")
