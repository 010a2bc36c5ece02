"""The state of streams on a GPU, and a session over one of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from edgessm.bundle.launches import RESTART, EntryLaunches
from edgessm.bundle.manifest import Manifest
from edgessm.clock import Ticks
from edgessm.errors import StateError
from edgessm.runtime.engine import Engine, Session
from edgessm.runtime.finite import FiniteTest
from edgessm.runtime.gpu.driver import Gpu, Queue
from edgessm.runtime.inputs import Checked

Inputs = Mapping[str, np.ndarray]  # each [streams, events, ...], in int32 or float32


class Stepper(ABC):
    """Runs the entry points on the states of some streams.

    The states stay on the device until someone asks for them. The clocks in them are the host's.
    """

    def __init__(self, gpu: Gpu, manifest: Manifest, streams: int, stride_bytes: int) -> None:
        gpu.enter()
        self.gpu, self.queue = gpu, Queue(gpu)
        self._host = np.zeros((streams, stride_bytes), np.uint8)
        self._state_bytes = manifest.state_bytes
        self._on_device = False
        self._is_finite = FiniteTest(manifest)
        self._unchecked = False  # whether `_host` has floats that no check has read yet
        start = next((f.offset_bytes for f in manifest.state if f.role == "clock"), None)
        clocks = self._host[:, :0] if start is None else self._host[:, start : start + 16]
        self.clocks = clocks.view(np.float64)

    def states(self) -> np.ndarray:
        """The bytes of each stream, to read or change before the next call of `run`."""
        if self._on_device:
            self.gpu.enter()
            clocks = self.clocks.copy()
            self._fetch_states(self._host)
            self.queue.wait()
            self.clocks[:], self._on_device = clocks, False
        return self._host[:, : self._state_bytes]

    def run(self, entry: str, inputs: Inputs, rows: np.ndarray) -> int:
        """Write the outputs of each event side by side in `rows`, [streams, events, values].

        Gives the number of events taken: all streams stop at a state that is seen not to be finite.
        """
        self.gpu.enter()
        if not self._on_device:
            self._send_states(self._host)
            self._on_device = self._unchecked = True
        at_once = self._most_events(entry)
        for start in range(0, rows.shape[1], at_once):
            if self._unchecked and not self._is_finite.before(self._host):
                return start
            self._unchecked = False
            part = np.s_[:, start : start + at_once]
            self._run(entry, {name: x[part] for name, x in inputs.items()}, rows[part])
        return rows.shape[1]

    @abstractmethod
    def _most_events(self, entry: str) -> int:
        """How many events of each stream `_run` can take."""

    @abstractmethod
    def _run(self, entry: str, inputs: Inputs, rows: np.ndarray) -> None: ...

    @abstractmethod
    def _send_states(self, states: np.ndarray) -> None: ...

    @abstractmethod
    def _fetch_states(self, states: np.ndarray) -> None: ...


class GpuSession(Session):
    def __init__(self, engine: Engine, stepper: Stepper) -> None:
        super().__init__(engine)
        self._stepper = stepper

    @property
    def state(self) -> np.ndarray:  # type: ignore[override]
        """Fetched from the device, so ask for it again after each event."""
        return self._stepper.states()[0]

    def _clock(self) -> np.ndarray:
        return self._stepper.clocks[0]

    def _run(self, events: Checked, rows: np.ndarray) -> None:
        inputs = model_inputs(events.columns, events.ticks)
        taken = self._stepper.run("step", {name: x[None] for name, x in inputs.items()}, rows[None])
        if taken < events.length:
            self._fail_from(taken, rows)
        if events.ticks:
            self._clock()[:] = events.ticks.clock
        self._check_after(rows)

    def _peek(self, gap: float, row: np.ndarray) -> None:
        if not self._stepper.run(
            "peek", {"gap": np.full((1, 1), gap, np.float32)}, row[None, None]
        ):
            raise StateError
        self._check_after(row[None])


def model_inputs(columns: Inputs, ticks: Ticks | None) -> dict[str, np.ndarray]:
    """What the graph reads: ids and features as they are, and times as the clock saw them."""
    inputs = {name: x for name, x in columns.items() if name not in ("time", "gap")}
    if ticks:
        with np.errstate(over="ignore"):  # `elapsed` has a limit in any model that reads it
            timed = {"gap": ticks.gap, "elapsed": ticks.elapsed, RESTART: ticks.restarted}
            inputs |= {name: x.astype(np.float32) for name, x in timed.items()}
    return inputs


def pack_events(layout: EntryLaunches, inputs: Inputs, words: np.ndarray) -> None:
    """Write events as the kernels read them, into zeroed int32 `words`, [streams, events, …]."""
    for name, start in layout.inputs.items():
        if name in inputs:
            values = inputs[name].reshape(*words.shape[:2], -1)
            words[..., start : start + values.shape[2]] = values.view(np.int32)
