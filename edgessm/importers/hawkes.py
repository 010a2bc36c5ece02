"""Checkpoints of the released MHP and A-MHP code."""

import torch
from torch import Tensor

from edgessm.errors import CheckpointError
from edgessm.importers.mixers import read_core
from edgessm.importers.settings import Positive, Settings
from edgessm.importers.weights import Imported, Importer, Weights, on_meta
from edgessm.models.imported import RELEASED_TIME_RANGE, ReleasedHawkes
from edgessm.models.mhp import Ablation, AMHPConfig, Dataset, MHPConfig
from edgessm.signature import Timing


def read_hawkes(weights: Weights, settings: Settings) -> Imported:
    if weights.find(r"encoder\.layer_stack\."):
        raise CheckpointError(
            "this is the hybrid with attention over all earlier events (encoder.layer_stack), so "
            "it has no fixed-size state and cannot stream. Train the Mamba_pure class instead."
        )
    layers = weights.numbered("encoder.mamba.layers.")
    first = weights.under("encoder.mamba.layers.0.")
    adaptive = first.find(r"gate|mixer\.B_0") is not None
    read_core(first.under("mixer."), settings)
    types = weights.shape("linear.weight", 2)[0]
    settings.known(n_layers=len(layers), num_types=types, form="released", final_norm=False)
    settings.assume("norm_eps", Positive, 1e-5)
    time_scale = settings.time_scale()
    timing = Timing(origin=0, typical_gap=1 / time_scale)
    if adaptive:
        timing = _read_adaptive(first.under("mixer."), settings, timing)

    config = settings.family_config(AMHPConfig if adaptive else MHPConfig)
    model = on_meta(ReleasedHawkes, config, types, timing, time_scale)
    converted = _heads(weights, types, config.d_model)
    for index, (saved, layer) in enumerate(zip(layers, model.backbone.layers, strict=True)):
        saved.fill(layer, _adaptive_parts(saved, config) if isinstance(config, AMHPConfig) else {})
        converted |= layer.state_dict(prefix=f"backbone.layers.{index}.")
    return Imported(
        weights.fill(model, converted), "amhp" if adaptive else "mhp", "Mamba-Hawkes-Process"
    )


def _read_adaptive(mixer: Weights, settings: Settings, timing: Timing) -> Timing:
    settings.known(dt_rank=mixer.shape("dt_proj.weight", 2)[1])
    settings.choose("dataset_type", Dataset, "default")
    settings.choose("ablation_mode", Ablation, "full")
    # A-MHP reads absolute time, so its outputs mean nothing beyond the span of its training data.
    restarts = settings.stated("max_time", Positive) is not None
    max_time = settings.assume("max_time", Positive, RELEASED_TIME_RANGE[1] * timing.typical_gap)
    return timing.model_copy(update={"max_time": max_time, "restarts": restarts})


def _heads(weights: Weights, types: int, width: int) -> dict[str, Tensor]:
    embedding = weights.take("encoder.event_emb.weight", types + 1, width)
    return {
        "embed.weight": embedding[1:],  # row 0 is for padding
        "type_head.weight": weights.take("type_predictor.linear.weight", types, width),
        "time_head.weight": weights.take("time_predictor.linear.weight", 1, width),
        "level_head.weight": weights.take("linear.weight", types, width),
        "level_head.bias": weights.take("linear.bias", types),
    }


def _adaptive_parts(layer: Weights, config: AMHPConfig) -> dict[str, Tensor]:
    """Upstream saves every mode's weights, and adds the step's bias twice."""
    mixer, channels = layer.under("mixer."), round(config.expand * config.d_model)
    sizes = [config.dt_rank or 0, config.d_state, config.d_state]
    low_rank, b, c = mixer.take("x_proj.weight", sum(sizes), channels).split(sizes)
    if not config.time_scaling:
        mixer.skip("gru.", "W_T_l.")
    if not config.dual_channel:
        mixer.skip("W_c.", "W_tau.", "B_0")
    return {
        "mixer.x_proj.weight": torch.cat(
            [low_rank, c] if config.dual_channel else [low_rank, b, c]
        ),
        "mixer.dt_proj.bias": 2 * mixer.take("dt_proj.bias", channels),
    }


HAWKES = Importer(read_hawkes, [r"encoder\.event_emb\.|type_predictor\.linear\."])
