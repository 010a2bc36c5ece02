"""Drift runs of engines whose error is known in advance."""

from unittest.mock import patch

import numpy as np

import edgessm
from edgessm.runtime.native import NativeEngine, NativeSession


class Faulty(NativeEngine):
    """A bundle's float twin, with `fault(positions)` added to the output `time_pred`."""

    def __init__(self, bundle, fault):
        super().__init__(bundle / "twin", edgessm.load(bundle / "twin").manifest)
        self.folder, self.fault = bundle, fault

    def _new_session(self):
        return FaultySession(self, self, self.model)


class FaultySession(NativeSession):
    position = 0

    def run(self, **columns):
        outputs = super().run(**columns)
        positions = self.position + np.arange(len(outputs["time_pred"]))
        self.position += len(positions)
        outputs["time_pred"].T[...] += self.engine.fault(positions)
        return outputs


def drift_with_fault(bundle, fault, data=None, events=20_000, budget=0.03):
    engines = [Faulty(bundle, fault), edgessm.load(bundle / "twin")]
    with patch("edgessm.harness.drift.open_engine", side_effect=engines):
        return edgessm.drift(bundle, data, events=events, budget=budget)
