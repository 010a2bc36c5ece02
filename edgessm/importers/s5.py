"""Checkpoints of the s5-pytorch package: a layer, a block, or a sequence of blocks.

TIDES and S2P2 derive from S5, and share its conversion of complex weights to real pairs.
"""

import torch
from torch import Tensor, nn

from edgessm.errors import CheckpointError
from edgessm.importers.settings import Settings
from edgessm.importers.weights import Imported, Importer, Weights, on_meta
from edgessm.models.imported import Pipeline, S5PyTorchBlock, UnitSteps, feature_signature
from edgessm.models.s5 import DiagonalSSM, S5Config
from edgessm.signature import Timing


def read_s5(weights: Weights, settings: Settings) -> Imported:
    if not weights.find(r"seq\."):
        blocks = [_read_block(block, settings) for block in weights.numbered("") or [weights]]
        settings.known(n_layers=len(blocks))
        model = Pipeline(feature_signature(settings.values["d_model"]), nn.Sequential(*blocks))
        return Imported(model, "s5", "s5-pytorch block")

    ssm, width = _read_ssm(weights.under("seq."), settings), settings.values["d_model"]
    # The layer steps by 1 unless its caller passes a step_scale.
    if not settings.assume("timed", bool, True):
        return Imported(Pipeline(feature_signature(width), UnitSteps(ssm)), "s5", "s5-pytorch")
    scale = settings.time_scale()
    signature = feature_signature(width, Timing(first_gap=1 / scale, typical_gap=1 / scale))
    return Imported(Pipeline(signature, ssm, time_scale=scale), "s5", "s5-pytorch")


def _read_block(block: Weights, settings: Settings) -> S5PyTorchBlock:
    ssm = _read_ssm(block.under("s5.seq."), settings)
    inner = block.shape("ff_dec.weight", 2)[1]
    gated = block.shape("ff_enc.weight", 2)[0] == 2 * inner
    module = on_meta(S5PyTorchBlock, ssm, settings.values["d_model"], inner, gated)
    return block.fill(module, ssm.state_dict(prefix="s5.ssm."))


def _read_ssm(saved: Weights, settings: Settings) -> DiagonalSSM:
    modes, width, _ = saved.shape("B", 3)
    refuse_bidirectional(modes, saved.shape("C", 2)[1], settings)
    settings.known(d_model=width, d_state=modes)
    if settings.assume("liquid", bool, False) or settings.assume("degree", int, 1) != 1:
        raise CheckpointError("s5-pytorch's liquid and degree options are not supported.")
    poles = saved.take("Lambda", modes, dtype=torch.complex64)
    converted = {
        "re.value": poles.real,
        "im.value": poles.imag,
        "step.log_step": saved.take("log_step", modes),
        "maps.B.weight": real_input_weight(torch.view_as_complex(saved.take("B", modes, width, 2))),
        "maps.C.weight": real_output_weight(saved.take("C", width, modes, dtype=torch.complex64)),
    }
    config = settings.family_config(S5Config, learn_lambda="standard")
    return saved.fill(on_meta(DiagonalSSM, config), converted)


def real_input_weight(b: Tensor) -> Tensor:
    """B [modes, width] as the weight that gives the pairs of B·u."""
    return torch.cat([b.real, b.imag])


def real_output_weight(c: Tensor) -> Tensor:
    """C [width, modes] as the weight that gives Re(C·s) from the pairs of s."""
    return torch.cat([c.real, -c.imag], dim=1)


def refuse_bidirectional(modes: int, read_modes: int, settings: Settings) -> None:
    """A bidirectional layer reads two states, so its C is twice as wide."""
    if read_modes == 2 * modes:
        raise CheckpointError(
            "the model is bidirectional: each output depends on later events, so it cannot "
            "stream. Train it with bidir=False."
        )
    settings.known(bidir=False)


S5 = Importer(read_s5, [r"((\d+\.)?s5\.)?seq\.(Lambda|log_step)$"])
