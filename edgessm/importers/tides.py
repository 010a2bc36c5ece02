"""Checkpoints of TIDES: the bare model, its classifier and its forecaster."""

import torch
from torch import Tensor, nn

from edgessm.importers.s5 import real_input_weight, real_output_weight, refuse_bidirectional
from edgessm.importers.settings import NonNegative, Settings
from edgessm.importers.weights import Imported, Importer, Weights, on_meta
from edgessm.models.imported import Pipeline, ZeroInputForecaster, feature_signature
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
    encoder = root.under("encoder.").fill(on_meta(Encoder, features, config.d_model, depth))

    scale, forecasts = settings.time_scale(), found[1] == "tides."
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
    stack = on_meta(config.build)
    for saved, block in zip(root.numbered("blocks."), stack.blocks, strict=True):
        ssm = _convert_ssm(saved.under("ssm."), block.get_submodule("ssm"), config, conj_sym)
        converted = ssm.state_dict(prefix="ssm.") | {"norm.num_batches_tracked": torch.tensor(0)}
        saved.skip("norm.num_batches_tracked")
        if config.d_conv:
            conv = saved.under("ssm.conv.").fill(block.get_submodule("conv"))
            converted |= conv.state_dict(prefix="conv.")
        if not config.ff_mult:
            converted["glu.value"] = saved.take("glu.proj.bias", config.d_model)
            saved.take("glu.proj.weight", config.d_model, 0)
            saved.skip("glu.w1.", "glu.w2.")
        saved.fill(block, converted)
    return stack


def _convert_ssm(saved: Weights, ssm: nn.Module, config: TIDESConfig, conj_sym: bool) -> nn.Module:
    # Static values stay in the checkpoint when a projector replaces them. `fill` passes them over.
    converted = _static_parts(saved, config, conj_sym)
    for part, mode in (("re", config.lambda_re_mode), ("im", config.lambda_im_mode)):
        if mode == "input_dependent":
            encoder = saved.under(f"lambda_{part}_proj.").fill(ssm.get_submodule(f"{part}.encoder"))
            converted |= encoder.state_dict(prefix=f"{part}.encoder.")
            if config.proj_norm:
                converted[f"{part}.norm.weight"] = saved.take(
                    f"lambda_{part}_norm.weight", config.d_state
                )
    if config.step_mode == "input_dependent":
        weight = saved.take("step_proj.weight", config.d_state, config.d_model + 1)
        converted["step.from_input.weight"] = weight[:, :-1]
        converted["step.from_gap"] = weight[:, -1]
        converted["step.from_input.bias"] = saved.take("step_proj.bias", config.d_state)
    if config.bc_mode == "input_dependent":
        converted |= _projector(saved, config, "b") | _projector(saved, config, "c")
    return saved.fill(ssm, converted)


def _static_parts(saved: Weights, config: TIDESConfig, conj_sym: bool) -> dict[str, Tensor]:
    modes, width = saved.shape("B", 3)[0], config.d_model
    widened = modes < config.d_state
    modes = config.d_state // 2 if widened else config.d_state
    re, im, log_step = (saved.take(key, modes) for key in ("Lambda_re", "Lambda_im", "log_step"))
    b = torch.view_as_complex(saved.take("B", modes, width, 2))
    c = torch.view_as_complex(saved.take("C", width, modes, 2))
    if widened:
        re, im, log_step = re.repeat(2), torch.cat([im, -im]), log_step.repeat(2)
        b, c = torch.cat([b, b.conj()]), torch.cat([c, c.conj()], dim=1)
    elif conj_sym:
        c = 2 * c  # each mode stands for its conjugate too
    return {
        "re.value": re,
        "im.value": im,
        "step.log_step": log_step,
        "maps.B.weight": real_input_weight(b),
        "maps.C.weight": real_output_weight(c),
    }


def _projector(saved: Weights, config: TIDESConfig, name: str) -> dict[str, Tensor]:
    """Upstream's rows run over [modes, width, 2] for B and [width, modes, 2] for C."""
    modes, width, rank = config.d_state, config.d_model, config.bc_rank
    columns = 1 if rank < 0 else width

    def reordered(rows: Tensor) -> Tensor:
        if name == "b" or rank < 0:
            re, im = rows.unflatten(0, (modes, columns, 2)).unbind(dim=2)
            return torch.stack([re, im]).flatten(0, 2)
        re, im = rows.unflatten(0, (columns, modes, 2)).transpose(0, 1).unbind(dim=2)
        return torch.stack([re, -im]).flatten(0, 2)

    own, rows = saved.under(f"{name}_proj."), 2 * modes * columns
    parts = {
        "up.weight": reordered(own.take("up.weight", rows, rank if rank > 0 else width)),
        "up.bias": reordered(own.take("up.bias", rows)),
    }
    if rank > 0:
        parts["down.weight"] = own.take("down.weight", rank, width)
        parts["down.bias"] = own.take("down.bias", rank)
    if config.proj_norm:
        parts["gain"] = saved.take(f"{name}_norm.weight", modes)
    return {f"maps.{name}_proj.{key}": tensor for key, tensor in parts.items()}


TIDES = Importer(read_tides, [BLOCKS])
