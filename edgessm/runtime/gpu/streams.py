"""Many streams that take their events together, in one launch."""

from typing import Any

import numpy as np

from edgessm.bundle.seal import pack_session, unpack_session
from edgessm.clock import Clock, Ticks
from edgessm.errors import EventError
from edgessm.runtime.engine import Engine, Outputs, split, width
from edgessm.runtime.gpu.stepper import Stepper, model_inputs
from edgessm.runtime.inputs import LARGEST_FLOAT32, Checked, check_events


class Streams:
    """Each stream behaves as a session does. If one event is refused, no stream takes any."""

    def __init__(self, engine: Engine, stepper: Stepper) -> None:
        self.engine, self._stepper = engine, stepper
        self.reset()

    def __len__(self) -> int:
        return len(self._stepper.clocks)

    def step(self, **columns: Any) -> Outputs:
        """Take one event in every stream. Inputs and outputs have a row per stream."""
        given = {name: x[:, None] for name, x in self._arrays(columns, axes=1).items()}
        return {name: x[:, 0] for name, x in self.run(**given).items()}

    def run(self, **columns: Any) -> Outputs:
        """Take equally many events in every stream. Inputs and outputs are [streams, events]."""
        given = self._arrays(columns, axes=2)
        shape = (len(self), self._check_stream(0, given).length)
        inputs, unknown = self._contents(given, shape)
        rows = np.empty((*shape, width(self.engine.outputs)), np.float32)
        if rows.size:
            ticks = self._ticks(given) if self.engine.signature.timing else None
            self._stepper.run("step", model_inputs(inputs, ticks), rows)
            if ticks:
                self._stepper.clocks[:] = np.transpose(ticks.clock)
        outputs = split(rows, self.engine.outputs)
        return outputs if unknown is None else outputs | {"unknown": unknown}

    def reset(self, stream: int | None = None) -> None:
        """Start one stream afresh, or all of them."""
        self._stepper.states()[np.s_[:] if stream is None else stream] = self.engine.initial_state

    def save(self, stream: int) -> bytes:
        """One stream as a saved session, which any back end can resume."""
        state = self._stepper.states()[stream].tobytes()
        return pack_session(self.engine.manifest.fingerprint, state)

    def load(self, stream: int, saved: bytes) -> None:
        state = unpack_session(self.engine.manifest.fingerprint, saved, self.engine.state_bytes)
        self._stepper.states()[stream] = np.frombuffer(state, np.uint8)

    def _arrays(self, columns: dict[str, Any], axes: int) -> Outputs:
        arrays = {}
        for name, values in columns.items():
            if values is None:
                continue
            try:
                arrays[name] = np.asarray(values)
            except (ValueError, TypeError) as error:
                raise EventError(f"{name} is not an array: {error}") from None
            if arrays[name].ndim != axes + (name == "x") or len(arrays[name]) != len(self):
                wanted = [str(len(self)), *["events"] * (axes - 1), *["features"] * (name == "x")]
                raise EventError(f"{name} must be [{', '.join(wanted)}], not {arrays[name].shape}.")
        return arrays

    def _check_stream(self, stream: int, given: Outputs) -> Checked:
        clock = Clock(*self._stepper.clocks[stream].tolist())
        try:
            return check_events(
                self.engine.signature, clock, {n: x[stream] for n, x in given.items()}
            )
        except EventError as error:
            raise EventError(f"Stream {stream}: {error}") from None

    def _contents(
        self, given: Outputs, shape: tuple[int, int]
    ) -> tuple[Outputs, np.ndarray | None]:
        """Ids and features, checked as if they were one long stream."""
        flat = {
            n: x.reshape(-1, *x.shape[2:]) for n, x in given.items() if n not in ("time", "gap")
        }
        if not flat:
            return {}, None
        try:
            untimed = self.engine.signature.model_copy(update={"timing": None})
            checked = check_events(untimed, Clock(), flat)
        except EventError as error:
            self._check_stream((error.index or 0) // shape[1], given)  # it names the stream
            raise
        columns = {name: x.reshape(*shape, *x.shape[1:]) for name, x in checked.columns.items()}
        return columns, None if checked.unknown is None else checked.unknown.reshape(shape)

    def _ticks(self, given: Outputs) -> Ticks:
        """Time simply goes on in most streams. The others get a session's checks, one by one."""
        name = "time" if "time" in given else "gap"
        numeric = given[name].dtype.kind in "iuf"
        values = given[name].astype(np.float64) if numeric else np.full(given[name].shape, np.nan)
        last_time, origin = self._stepper.clocks.T.copy()
        with np.errstate(all="ignore"):
            joined = np.column_stack([last_time, values])
            times = values if name == "time" else np.cumsum(joined, axis=1)[:, 1:]
            gaps = np.diff(joined) if name == "time" else values
            elapsed = times - origin[:, None]
        timing = self.engine.signature.timing
        limit = np.inf if timing is None or timing.max_time is None else timing.max_time
        plain = (gaps >= 0) & (gaps <= LARGEST_FLOAT32) & (elapsed >= 0) & (elapsed <= limit)
        restarted, last_time = np.zeros(gaps.shape, bool), times[:, -1].copy()
        for at in np.flatnonzero(~plain.all(axis=1)).tolist():
            ticks = self._check_stream(at, given).ticks
            assert ticks is not None
            gaps[at], elapsed[at], restarted[at], (last_time[at], origin[at]) = ticks
        return Ticks(gaps, elapsed, restarted, Clock(last_time, origin))  # type: ignore[arg-type]
