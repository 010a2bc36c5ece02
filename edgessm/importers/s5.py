"""Checkpoints of the s5-pytorch package: a layer, a block, or a sequence of blocks."""

import torch
from torch import nn

from edgessm.errors import CheckpointError
from edgessm.importers.layout import Imported, Importer, feature_signature, read_time_scale
from edgessm.importers.pairs import into_state, out_of_state, refuse_bidirectional
from edgessm.importers.settings import Settings
from edgessm.importers.weights import Weights, hollow
from edgessm.models.imported import Pipeline, S5PyTorchBlock, UnitSteps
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
    scale = read_time_scale(settings)
    signature = feature_signature(width, Timing(first_gap=1 / scale, typical_gap=1 / scale))
    return Imported(Pipeline(signature, ssm, time_scale=scale), "s5", "s5-pytorch")


def _read_block(block: Weights, settings: Settings) -> S5PyTorchBlock:
    ssm = _read_ssm(block.under("s5.seq."), settings)
    inner = block.shape("ff_dec.weight", 2)[1]
    gated = block.shape("ff_enc.weight", 2)[0] == 2 * inner
    module = hollow(S5PyTorchBlock, ssm, settings.values["d_model"], inner, gated)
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
        "maps.B.weight": into_state(torch.view_as_complex(saved.take("B", modes, width, 2))),
        "maps.C.weight": out_of_state(saved.take("C", width, modes, dtype=torch.complex64)),
    }
    config = settings.family_config(S5Config, learn_lambda="standard")
    return saved.fill(hollow(DiagonalSSM, config), converted)


S5 = Importer(read_s5, [r"((\d+\.)?s5\.)?seq\.(Lambda|log_step)$"])
