"""The forgetting probe on a state whose decay is known."""

import numpy as np

from edgessm.graph import Slot
from edgessm.harness.forgetting import probe_forgetting
from edgessm.harness.stress import NEVER, Settings, StressTest
from edgessm.harness.trial import Trial
from edgessm.quant import Quantizer
from tests.engines import engines_of, graph_of


def test_what_is_left_of_an_event_is_the_decay_to_the_power_of_its_age(tmp_path):
    decays = {"fast": 0.8, "slow": 0.99}
    slots = [Slot(name, "recurrent", np.zeros(5, np.float32)) for name in decays]

    def step(x):
        new = {slot.name: decays[slot.name] * slot.read() + x for slot in slots}
        return new | {"y": new["fast"] + new["slow"]}

    quantizer = Quantizer(graph_of(step, 5, slots))
    (engine,) = engines_of(quantizer.apply(quantizer.plan("float32")), tmp_path, ["native"])
    events = {"x": np.random.default_rng(0).normal(size=(2000, 5)).astype(np.float32)}
    settings = Settings(seeds=3, seed=0, horizon=512, tolerance=0.1)
    forgetting = probe_forgetting(StressTest(Trial(engine, [NEVER]), events, settings))
    for name, decay in decays.items():
        expected = decay ** np.array(forgetting.ages)
        np.testing.assert_allclose(forgetting.left[name], expected, atol=1e-4)
