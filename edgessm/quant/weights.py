"""Weight codes, scales and smoothing from Brevitas, one matrix at a time."""

import warnings
from typing import NamedTuple

import numpy as np
import torch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about optional parts of Brevitas that are not used here
    from brevitas.graph.equalize import activation_equalization_mode
    from brevitas.graph.gptq import gptq_mode
    from brevitas.nn import QuantLinear
    from brevitas.quant import Int8WeightPerChannelFloat

SMOOTHING_STRENGTH = 0.5
MOST_SMOOTHING = 8  # either way, so that an input that was quiet in calibration may wake up later
CLIPPINGS = (1.0, 0.9, 0.8, 0.7, 0.6)  # of a row's largest weight, tried at 4 bits


class Codes(NamedTuple):
    """`weights ≈ codes * scales[:, None] * smoothing`."""

    codes: np.ndarray
    scales: np.ndarray
    smoothing: np.ndarray | float


def quantize_weights(weights: np.ndarray, bits: int, inputs: np.ndarray | None = None) -> Codes:
    """Symmetric codes for [outputs, inputs]. Recorded `inputs` allow them to be repaired."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
        warnings.simplefilter("ignore")
        matrix, smoothing = torch.tensor(weights), torch.ones(())
        if inputs is not None:
            smoothing = _smoothing(matrix, torch.tensor(inputs))
            matrix = matrix / smoothing
        layer = _layer(_clipped(matrix, bits) if bits < 8 else matrix, bits)
        layer.weight.copy_(matrix)
        if inputs is not None and bits < 8:
            with gptq_mode(torch.nn.Sequential(layer), act_order=True) as gptq:
                gptq.model(torch.tensor(inputs) * smoothing)
                gptq.update()
        quantized = layer.quant_weight()
        codes, scales = quantized.int().numpy().astype(np.int8), quantized.scale.detach().numpy()
        return Codes(codes, scales.reshape(-1), smoothing.numpy())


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


def _clipped(matrix: torch.Tensor, bits: int) -> torch.Tensor:
    """With few bits, clipping a row's largest weights can cost less than coarser steps."""
    peaks = matrix.abs().amax(dim=1, keepdim=True)
    options = torch.stack([matrix.clamp(-share * peaks, share * peaks) for share in CLIPPINGS])
    errors = [(_layer(x, bits).quant_weight().value - matrix).square().sum(dim=1) for x in options]
    return options[torch.stack(errors).argmin(dim=0), torch.arange(len(matrix))]


def _smoothing(matrix: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """What to multiply each input by, so that a few large ones do not set the step for all."""
    model = torch.nn.Sequential(torch.nn.Linear(*reversed(matrix.shape), bias=False))
    model[0].weight.copy_(matrix)
    with activation_equalization_mode(model, SMOOTHING_STRENGTH):
        model(inputs)
    factors = model[0].scale.weight.reshape(-1)
    return (factors / factors.median()).nan_to_num(1).clamp(1 / MOST_SMOOTHING, MOST_SMOOTHING)
