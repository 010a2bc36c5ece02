"""Checkpoints of TIDES: the bare model, its classifier and its forecaster."""

import torch
from torch import nn

from edgessm.importers.layout import Imported, Importer, feature_signature, read_time_scale
from edgessm.importers.pairs import refuse_bidirectional
from edgessm.importers.settings import NonNegative, Settings
from edgessm.importers.tides_ssm import convert_ssm
from edgessm.importers.weights import Weights, hollow
from edgessm.models.imported import Pipeline, ZeroInputForecaster
from edgessm.models.s5 import DiagonalStack, Discretization, Parameterisation
from edgessm.models.tides import Encoder, TIDESConfig
from edgessm.nn import RunningMean
from edgessm.signature import Timing

BLOCKS = r"(backbone\.|tides\.|)blocks\.\d+\.ssm\.(Lambda_re|log_step)$"
PROJECTORS = {
    "lambda_re_mode": "lambda_re_proj.linear.weight",
    "lambda_im_mode": "lambda_im_proj.linear.weight",
    "step_mode": "step_proj.weight",
    "bc_mode": "b_proj.up.weight",
}


def read_tides(weights: Weights, settings: Settings) -> Imported:
    found = weights.find(BLOCKS)
    assert found
    root = weights.under(found[1])
    config = _read_config(root, settings)
    stack = _read_blocks(root, config, settings.values["conj_sym"])
    features = root.shape("encoder.linear.weight", 2)[1]
    depth = len(root.numbered("encoder.glu_layers."))
    settings.known(d_input=features, encoder_depth=depth)
    encoder = root.under("encoder.").fill(hollow(Encoder, features, config.d_model, depth))

    scale, forecasts = read_time_scale(settings), found[1] == "tides."
    # Upstream's forecasting data counts the first gap from time 0. Elsewhere it is 1.
    first_gap = settings.assume("first_gap", NonNegative, None if forecasts else 1 / scale)
    timing = Timing(
        origin=0 if first_gap is None else None, first_gap=first_gap or 0, typical_gap=1 / scale
    )
    parts = feature_signature(features, timing), stack, encoder
    if forecasts:
        projection = weights.under("output_proj.").linear(config.d_model)
        return Imported(
            ZeroInputForecaster(*parts, projection, "y", scale), "tides", "TIDES forecaster"
        )
    if found[1]:
        head = nn.Sequential(weights.under("head.").linear(config.d_model), RunningMean())
        return Imported(Pipeline(*parts, head, "logits", scale), "tides", "TIDES classifier")
    return Imported(Pipeline(*parts, time_scale=scale), "tides", "TIDES")


def _read_config(root: Weights, settings: Settings) -> TIDESConfig:
    block, ssm = root.under("blocks.0."), root.under("blocks.0.ssm.")
    modes, width, _ = ssm.shape("B", 3)
    refuse_bidirectional(modes, ssm.shape("C", 3)[1], settings)
    settings.known(d_model=width, n_layers=len(root.numbered("blocks.")))
    settings.known(d_conv=ssm.shape("conv.weight", 3)[2] if ssm.find(r"conv\.") else 0)
    _read_projectors(ssm, settings, modes, width)
    if settings.choose("learn_lambda", Parameterisation, "standard") == "standard":
        settings.choose("clip_eigs", bool, False)
    else:  # the real parts are negative already, so the clip hardly acts
        settings.assume("clip_eigs", bool, False)
    settings.choose("discretization", Discretization, "zoh")
    settings.assume("liquid", bool, False)
    inner = block.shape("glu.w1.weight", 2, may_be_empty=True)[0]
    return settings.family_config(
        TIDESConfig, ff_mult=inner / width, norm="batch", final_norm=False
    )


def _read_projectors(ssm: Weights, settings: Settings, modes: int, width: int) -> None:
    """Which parts follow the input. If any does, conjugate pairs are kept as separate modes."""
    rows = {name: ssm.shape(key, 2)[0] for name, key in PROJECTORS.items() if key in ssm}
    settings.known(**{name: "input_dependent" if name in rows else "lti" for name in PROJECTORS})
    if "bc_mode" in rows:
        rank = _rank(ssm, settings, scales_only=rows["bc_mode"] < 2 * modes * width)
        settings.known(bc_rank=rank)
        rows["bc_mode"] //= 2 if rank < 0 else 2 * width
    if encoded := ssm.find(r"lambda_(re|im)_proj\."):
        settings.known(lambda_encoder_depth=len(ssm.numbered(f"{encoded[0]}glu_layers.")))
    settings.known(proj_norm=ssm.find(r"\w+_norm\.weight") is not None)

    if size := next(iter(rows.values()), None) or settings.stated("ssm_size", int):
        settings.known(conj_sym=size == 2 * modes)
    else:  # upstream's default depends on the class and on the revision
        settings.require("conj_sym", bool, False)
    size = 2 * modes if settings.values["conj_sym"] else modes
    settings.known(ssm_size=size, d_state=size if rows else modes)


def _rank(ssm: Weights, settings: Settings, scales_only: bool) -> int:
    if "b_proj.down.weight" in ssm:
        return ssm.shape("b_proj.down.weight", 2)[0]
    return min(settings.stated("bc_rank", int) or -1, -1) if scales_only else 0


def _read_blocks(root: Weights, config: TIDESConfig, conj_sym: bool) -> DiagonalStack:
    stack = hollow(config.build)
    for saved, block in zip(root.numbered("blocks."), stack.blocks, strict=True):
        ssm = convert_ssm(saved.under("ssm."), block.get_submodule("ssm"), config, conj_sym)
        converted = ssm.state_dict(prefix="ssm.") | {"norm.num_batches_tracked": torch.tensor(0)}
        saved.skip("norm.num_batches_tracked")
        if config.d_conv:
            converted |= (
                saved.under("ssm.conv.")
                .fill(block.get_submodule("conv"))
                .state_dict(prefix="conv.")
            )
        if not config.ff_mult:
            converted["glu.value"] = saved.take("glu.proj.bias", config.d_model)
            saved.take("glu.proj.weight", config.d_model, 0)
            saved.skip("glu.w1.", "glu.w2.")
        saved.fill(block, converted)
    return stack


TIDES = Importer(read_tides, [BLOCKS])
