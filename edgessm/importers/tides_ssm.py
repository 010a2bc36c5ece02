"""The state-space layer of a TIDES checkpoint, rearranged for our module."""

import torch
from torch import Tensor, nn

from edgessm.importers.pairs import into_state, out_of_state
from edgessm.importers.weights import Weights
from edgessm.models.tides import TIDESConfig


def convert_ssm(saved: Weights, ssm: nn.Module, config: TIDESConfig, conj_sym: bool) -> nn.Module:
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
        converted["step.from_input.weight"], converted["step.from_gap"] = (
            weight[:, :-1],
            weight[:, -1],
        )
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
        "maps.B.weight": into_state(b),
        "maps.C.weight": out_of_state(c),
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
