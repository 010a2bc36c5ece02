import numpy as np
import pytest
import torch

from edgessm.errors import DataError
from edgessm.models import saved, tasks
from edgessm.models.streaming import ModelSession
from edgessm.signature import Features, Signature, Timing
from tests.engines import point_process


def forecaster(family, **settings):
    signature = Signature(features=Features(count=2), timing=Timing())
    settings |= {"d_model": 8, "n_layers": 1}
    spec = tasks.Spec(family=family, task="forecaster", settings=settings, signature=signature)
    torch.manual_seed(0)
    return tasks.build(spec)


def change_from_halving_a_step(model):
    whole, halves = (
        ModelSession(model).run(x=np.ones((len(gaps), 2)), gap=gaps)["y"][-1]
        for gaps in ([1.0, 6.0], [1.0, 3.0, 3.0])
    )
    return np.abs(whole - halves).max()


@pytest.mark.parametrize("family", ["s5", "tides"])
def test_without_it_a_held_input_may_be_sampled_at_any_rate(family):
    assert change_from_halving_a_step(forecaster(family)) > 1e-3
    assert change_from_halving_a_step(forecaster(family, gap_input=False)) < 1e-5


def test_a_saved_model_keeps_the_choice(tmp_path):
    saved.save(forecaster("tides", gap_input=False), tmp_path / "model.pt")
    model = saved.restore(torch.load(tmp_path / "model.pt", weights_only=True))
    assert change_from_halving_a_step(model) < 1e-5


def test_events_with_only_times_need_it():
    with pytest.raises(DataError, match="leaves no input"):
        point_process("s5", Signature(timing=Timing()), gap_input=False)
