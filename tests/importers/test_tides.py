"""The options that no golden folder has, against the equations in complex float64."""

import numpy as np
import pytest
import torch
from scipy.special import erf, expit

from edgessm.importers import load_model
from tests.golden_cases import TOLERANCE, relative_error

WIDTH, MODES = 5, 3


def checkpoint(rank, conj_sym, step_proj, inner):
    size = 2 * MODES if conj_sym else MODES
    rows = 2 * size if rank < 0 else 2 * size * WIDTH
    linears = {"glu.w1": (inner, WIDTH), "glu.w2": (inner, WIDTH), "glu.proj": (WIDTH, inner)}
    linears |= {f"ssm.{name}_proj.up": (rows, WIDTH) for name in "bc"}
    linears |= {"ssm.step_proj": (size, WIDTH + 1)} if step_proj else {}
    shapes = {f"ssm.{key}": (MODES,) for key in ("Lambda_re", "Lambda_im", "log_step")}
    shapes |= {"ssm.B": (MODES, WIDTH, 2), "ssm.C": (WIDTH, MODES, 2), "ssm.D": (WIDTH,)}
    shapes |= {"ssm.b_norm.weight": (size,), "ssm.c_norm.weight": (size,)}
    shapes |= {"norm.running_mean": (WIDTH,)}
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    block = {key: 0.5 * random.normal(size=shape) for key, shape in shapes.items()}
    return block | {"norm.running_var": 1 + random.random(WIDTH)}


def reference(block, x, gaps, liquid):
    def linear(name, value):
        return block[f"{name}.weight"] @ value + block[f"{name}.bias"]

    def projected(name, u, shape, axis):
        z = linear(f"ssm.{name}_proj.up", u).reshape(*shape, 2) @ [1, 1j]
        gain = np.expand_dims(block[f"ssm.{name}_norm.weight"], 1 - axis)
        return gain * z / np.sqrt(np.mean(abs(z) ** 2, axis=axis, keepdims=True) + 1e-6)

    pole = np.minimum(block["ssm.Lambda_re"], -1e-4) + 1j * block["ssm.Lambda_im"]
    step, b, c = np.exp(block["ssm.log_step"]), block["ssm.B"] @ [1, 1j], block["ssm.C"] @ [1, 1j]
    size, state = len(block["ssm.b_norm.weight"]), 0
    if size > MODES:
        pole, step, b, c = (
            np.r_[pole, pole.conj()],
            np.r_[step, step],
            np.r_[b, b.conj()],
            np.c_[c, c.conj()],
        )
    for event, gap in zip(x, gaps, strict=True):
        u = (event - block["norm.running_mean"]) / np.sqrt(block["norm.running_var"] + 1e-5)
        if len(block["ssm.b_proj.up.bias"]) == 2 * size:
            write, read = projected("b", u, (size, 1), 0) * b, c * projected("c", u, (1, size), 1)
        else:
            write, read = projected("b", u, (size, WIDTH), 0), projected("c", u, (WIDTH, size), 1)
        dt = gap * step
        if "ssm.step_proj.bias" in block:
            dt = np.logaddexp(0, linear("ssm.step_proj", np.r_[u, gap]))
        written = np.expm1(pole * dt) / pole * (write @ u)
        state = (np.exp(pole * dt) + liquid * written) * state + written
        y = (read @ state).real + block["ssm.D"] * u
        y = y / 2 * (1 + erf(y / np.sqrt(2)))
        yield event + linear("glu.proj", linear("glu.w1", y) * expit(linear("glu.w2", y)))


@pytest.mark.parametrize(
    ("rank", "conj_sym", "step_proj", "liquid", "inner"),
    [
        (0, False, True, False, 4),
        (0, True, False, True, 7),
        (-2, True, False, False, 5),
        (-1, False, False, True, 5),
        (0, False, False, False, 0),
    ],
)
def test_options(rank, conj_sym, step_proj, liquid, inner, save):
    block = checkpoint(rank, conj_sym, step_proj, inner)
    weights = {f"blocks.0.{key}": torch.tensor(value) for key, value in block.items()}
    weights |= {
        "encoder.linear.weight": torch.eye(WIDTH),
        "encoder.linear.bias": torch.zeros(WIDTH),
    }
    config = {"d_hidden": WIDTH, "bc_rank": rank, "clip_eigs": True, "liquid": liquid}
    model = load_model(save(weights, config)).model

    random = np.random.default_rng(1)
    x, gaps = random.normal(size=(9, WIDTH)).astype("float32"), random.random(9, "float32")
    actual = model(x=torch.tensor(x)[None], gap=torch.tensor(gaps)[None])["y"][0].detach().numpy()
    assert relative_error(actual, np.array(list(reference(block, x, gaps, liquid)))) < TOLERANCE
