"""Many streams that take their events together, in one launch."""

import numpy as np

from edgessm.clock import Ticks
from edgessm.errors import EdgessmError, StateError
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
        taken = self._stepper.run("step", model_inputs(columns, ticks), rows)
        if ticks and taken:
            self._stepper.clocks[:] = np.transpose(ticks.clock)
        if taken < rows.shape[1] or not np.isfinite(rows).all():
            self._check_states()

    def _check_states(self) -> None:
        for stream, state in enumerate(self.states()):
            if not self.engine.is_finite.after(state):
                raise EdgessmError(f"Stream {stream}: {StateError()}")
