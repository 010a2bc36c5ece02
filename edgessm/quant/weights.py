"""Weight codes and scales from Brevitas, one matrix at a time."""

import warnings

import numpy as np
import torch


def quantize_weights(weights: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric int8 codes for [outputs, inputs], and a scale for each output."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
        warnings.simplefilter("ignore")  # about optional parts of Brevitas that are not used here
        from brevitas.nn import QuantLinear
        from brevitas.quant import Int8WeightPerChannelFloat

        outputs, inputs = weights.shape
        layer = QuantLinear(
            inputs, outputs, False, weight_quant=Int8WeightPerChannelFloat, weight_bit_width=bits
        )
        layer.weight.copy_(torch.tensor(weights))
        quantized = layer.quant_weight()
        return quantized.int().numpy().astype(np.int8), quantized.scale.numpy().reshape(outputs)
