"""Weight codes, scales and smoothing from Brevitas, one matrix at a time."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about optional parts of Brevitas that are not used here
    from brevitas.graph.equalize import activation_equalization_mode
    from brevitas.graph.gptq import gptq_mode
    from brevitas.nn import QuantLinear
    from brevitas.quant import Int8WeightPerChannelFloat

SMOOTHING_STRENGTH = 0.5
MAX_SMOOTHING = 8  # either way, so that an input that was quiet in calibration may wake up later
CLIPPINGS = (1.0, 0.9, 0.8, 0.7, 0.6)  # of a row's largest weight, tried at 4 bits


class Codes(NamedTuple):
    """`weights ≈ codes * scales[:, None] * smoothing`."""

    codes: np.ndarray
    scales: np.ndarray
    smoothing: np.ndarray | float


def quantize_weights(
    weights: np.ndarray, bits: int, inputs: np.ndarray | None = None, allows_gptq: bool = True
) -> Codes:
    """Symmetric codes for [outputs, inputs]. Recorded `inputs` allow them to be repaired."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
        warnings.simplefilter("ignore")
        matrix, smoothing = torch.tensor(weights), torch.ones(())
        if bits < 8 and _is_on_grid(matrix, bits):  # fine-tuned for these very codes
            inputs = None
        if inputs is not None:
            smoothing = _smoothing(matrix, torch.tensor(inputs))
            matrix = matrix / smoothing
        layer = _layer(_clipped(matrix, best_clippings(matrix, bits)), bits)
        layer.weight.copy_(matrix)
        if inputs is not None and bits < 8 and allows_gptq:
            with gptq_mode(torch.nn.Sequential(layer), act_order=True) as gptq:
                gptq.model(_with_every_input(torch.tensor(inputs) * smoothing))
                gptq.update()
        quantized = layer.quant_weight()
        codes, scales = quantized.int().numpy().astype(np.int8), quantized.scale.detach().numpy()
        return Codes(codes, scales.reshape(-1), smoothing.numpy())


def _with_every_input(rows: torch.Tensor) -> torch.Tensor:
    """GPTQ zeroes the weights of an input that it never sees, so show it a trace of each."""
    trace = 1e-3 * rows.abs().max() or 1
    return torch.cat([rows, trace * torch.eye(rows.shape[1])])


def _layer(matrix: torch.Tensor, bits: int) -> QuantLinear:
    """Its scales are frozen to those of `matrix`. GPTQ changes nothing unless they are."""
    layer = QuantLinear(
        *reversed(matrix.shape),
        bias=False,
        weight_quant=Int8WeightPerChannelFloat,
        weight_bit_width=bits,
        weight_scaling_impl_type="parameter_from_stats",
    )
    layer.weight.copy_(matrix)
    layer.eval().quant_weight()
    return layer


@torch.no_grad()
def best_clippings(matrix: torch.Tensor, bits: int) -> torch.Tensor:
    """[outputs, 1]. With few bits, clipping a row's peaks can cost less than coarser steps."""
    if bits >= 8:
        return torch.ones(len(matrix), 1)
    errors = [_squared_errors(matrix, bits, share) for share in CLIPPINGS]
    return torch.tensor(CLIPPINGS)[torch.stack(errors).argmin(dim=0), None]


def _clipped(matrix: torch.Tensor, share: torch.Tensor | float) -> torch.Tensor:
    limits = share * matrix.abs().amax(dim=1, keepdim=True)
    return matrix.clamp(-limits, limits)


def _squared_errors(matrix: torch.Tensor, bits: int, share: float = 1) -> torch.Tensor:
    rounded = _layer(_clipped(matrix, share), bits).quant_weight().value
    return (rounded - matrix).square().sum(dim=1)


def _is_on_grid(matrix: torch.Tensor, bits: int) -> bool:
    return bool(_squared_errors(matrix, bits).sum() <= 1e-10 * matrix.square().sum())


def _smoothing(matrix: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """What to multiply each input by, so that a few large ones do not set the step for all."""
    # Any, since Brevitas puts a module of its own around the layer.
    model: Any = torch.nn.Sequential(torch.nn.Linear(matrix.shape[1], len(matrix), bias=False))
    model[0].weight.copy_(matrix)
    with activation_equalization_mode(model, SMOOTHING_STRENGTH):
        model(inputs)
    factors = model[0].scale.weight.reshape(-1)
    return (factors / factors.median()).nan_to_num(1).clamp(1 / MAX_SMOOTHING, MAX_SMOOTHING)
