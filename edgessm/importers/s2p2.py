"""EasyTPP's checkpoints of S2P2."""

import torch
from torch import Tensor

from edgessm.errors import CheckpointError
from edgessm.importers.s5 import real_input_weight, real_output_weight
from edgessm.importers.settings import Settings
from edgessm.importers.weights import Imported, Importer, Weights, on_meta
from edgessm.models.imported import EasyTPPProcess
from edgessm.models.s2p2 import S2P2Config

GATES = {"full_glu": "act_func.0.", "half_glu": "act_func1.2."}


def read_s2p2(weights: Weights, settings: Settings) -> Imported:
    layers, head = weights.numbered("layers."), weights.under("intensity_net.intensity_net.")
    types, width = head.shape("weight", 2)
    settings.known(d_model=width, n_layers=len(layers), num_types=types)
    config = _read_config(weights.under("layers.0."), settings)
    model = on_meta(EasyTPPProcess, config, types, settings.time_scale())

    biased = "bias" in head or settings.require("bias", bool, False)
    rows = max(types, weights.shape("layers_mark_emb.weight", 2)[0])  # the last row is for padding
    converted = {
        "embed.weight": weights.take("layers_mark_emb.weight", rows, width)[:types],
        "level_head.weight": head.take("weight", types, width),
        "level_head.bias": head.take("bias", types) if biased else torch.zeros(types),
        "log_beta": weights.take("intensity_net.softplus.log_beta", types),
    }
    for index, (saved, layer) in enumerate(zip(layers, model.backbone.layers, strict=True)):
        saved.fill(
            layer, _state_parts(saved, config, index == 0) | _other_parts(saved, config, index == 0)
        )
        converted |= layer.state_dict(prefix=f"backbone.layers.{index}.")
    return Imported(weights.fill(model, converted), "s2p2", "EasyTPP")


def _read_config(layer: Weights, settings: Settings) -> S2P2Config:
    settings.known(
        d_state=layer.shape("Lambda_P_log_neg_real", 1)[0],
        relative_time=layer.find(r"delta_net\.") is not None,
        act_func=next((name for name, key in GATES.items() if f"{key}weight" in layer), "gelu"),
    )
    settings.choose("pre_norm", bool, True)
    settings.choose("post_norm", bool, False)
    settings.choose("int_backward_variant", bool, False)
    if settings.assume("int_forward_variant", bool, False):
        raise CheckpointError(
            "int_forward_variant is not supported: EasyTPP's training pass and its query pass "
            "disagree for it, so no stream matches both. Train with int_backward_variant."
        )
    return settings.family_config(S2P2Config)


def _state_parts(saved: Weights, config: S2P2Config, first: bool) -> dict[str, Tensor]:
    modes, width = config.d_state, config.d_model

    def take_complex(key: str, *shape: int) -> Tensor:
        return saved.take(key, *shape, dtype=torch.complex64)

    parts = {
        "initial": torch.view_as_real(take_complex("initial_state_P", modes)).T,
        "log_decay": saved.take("Lambda_P_log_neg_real", modes),
        # With complex_values off, the frequencies are saved but not used.
        "frequency": saved.take("Lambda_P_imag", modes) * saved.is_complex("E_tilde_PH"),
        "E.weight": real_input_weight(take_complex("E_tilde_PH", modes, width)),
        "C.weight": 2 * real_output_weight(take_complex("C_tilde_HP", width, modes)),
    }
    if not first:
        parts["B.weight"] = real_input_weight(take_complex("B_tilde_PH", modes, width))
        parts["D"] = saved.take("D_HH", width)
    return parts


def _other_parts(saved: Weights, config: S2P2Config, first: bool) -> dict[str, Tensor]:
    # Upstream creates these whether or not a layer has a use for them.
    saved.skip("norm.", "mark_a_net.", "mark_u_net.", *["delta_net.weight"] * first)
    speed = "delta_net.bias" if config.relative_time else "log_step_size_P"
    parts = {"speed": saved.take(speed, config.d_state)}
    if gate := GATES.get(config.act_func):
        rows = config.d_model * (2 if config.act_func == "full_glu" else 1)
        parts["glu.weight"] = saved.take(f"{gate}weight", rows, config.d_model)
        parts["glu.bias"] = saved.take(f"{gate}bias", rows)
    return parts


S2P2 = Importer(read_s2p2, [r"layers\.\d+\.(E_tilde_PH|C_tilde_HP)$"])
