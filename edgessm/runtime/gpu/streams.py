"""Many streams that take their events together, in one launch."""

import numpy as np

from edgessm.clock import Ticks
from edgessm.runtime.engine import Engine, Outputs
from edgessm.runtime.gpu.stepper import Stepper, model_inputs
from edgessm.runtime.streams import Streams


class GpuStreams(Streams):
    def __init__(self, engine: Engine, stepper: Stepper) -> None:
        self.engine, self._stepper = engine, stepper

    def __len__(self) -> int:
        return len(self._stepper.clocks)

    def states(self) -> np.ndarray:
        return self._stepper.states()

    def _clocks(self) -> np.ndarray:
        return self._stepper.clocks

    def _run(self, columns: Outputs, ticks: Ticks | None, rows: np.ndarray) -> None:
        self._stepper.run("step", model_inputs(columns, ticks), rows)
        if ticks:
            self._stepper.clocks[:] = np.transpose(ticks.clock)
