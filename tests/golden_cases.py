"""The golden folders, whose outputs upstream code computed, under our names."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

GOLDEN = Path(__file__).parent / "golden"
CASES = sorted(
    path.name for path in GOLDEN.iterdir() if path.is_dir() and not path.name.endswith("_refuse")
)
TOLERANCE = 2e-4  # of `relative_error`


def golden_case(name):
    """The folder, and for each sequence the inputs of `session.run` and the expected outputs."""
    folder = GOLDEN / name
    with np.load(folder / "io.npz") as file:
        arrays = dict(file)
    inputs, expected = _inputs(arrays), _outputs(folder, arrays)
    sequences = range(len(next(iter(inputs.values()))))
    return folder, [(_row(inputs, at), _row(expected, at)) for at in sequences]


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def _row(arrays, at):
    return {name: array[at] for name, array in arrays.items()}


def _inputs(arrays):
    if "event_type" in arrays:
        return {"type": arrays["event_type"] - 1, "time": arrays["event_time"].astype(np.float64)}
    if "type_seqs" in arrays:
        return {"type": arrays["type_seqs"], "gap": arrays["time_delta_seqs"].astype(np.float64)}
    if "input_ids" in arrays:
        return {"token": arrays["input_ids"]}
    if "step_scale" in arrays:
        return {"x": arrays["x"], "gap": arrays["step_scale"].astype(np.float64)}
    return {"x": arrays["x"]}


def _outputs(folder, arrays):
    if "type_seqs" in arrays:
        return {"intensity": _s2p2_intensity(folder, arrays["hidden"])}
    if "logits" in arrays and arrays["logits"].ndim == 2:
        return {"logits": _running_logits(folder, arrays)}
    names = ("type_logits", "time_pred", "intensity", "logits", "y")
    outputs = {name: arrays[name] for name in names if name in arrays}
    if "time_pred_causal" in arrays:
        outputs["time_pred"] = arrays["time_pred_causal"]
    return outputs


def _running_logits(folder, arrays):
    """Upstream gives a classifier's logits at the end only. The rest follow from `hidden`."""
    weights, hidden = load_file(folder / "model.safetensors"), arrays["hidden"].astype(np.float64)
    means = hidden.cumsum(axis=1) / np.arange(1, hidden.shape[1] + 1)[:, None]
    logits = means @ weights["head.weight"].T + weights["head.bias"]
    logits[:, -1] = arrays["logits"]
    return logits


def _s2p2_intensity(folder, hidden):
    """The intensity just after each event, from upstream's hidden vector there."""
    import torch

    weights = torch.load(folder / "saved_model", weights_only=True)
    weight, bias, log_beta = (
        weights[f"intensity_net.{key}"].double().numpy()
        for key in ("intensity_net.weight", "intensity_net.bias", "softplus.log_beta")
    )
    beta = np.exp(log_beta)
    scaled = beta * (hidden @ weight.T + bias)
    return np.where(scaled <= 20, np.logaddexp(0, np.minimum(scaled, np.log(1e5))), scaled) / beta
