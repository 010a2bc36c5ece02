"""Many streams in one array of states, which take their events in one call."""

from typing import Any, NamedTuple

import numpy as np

from edgessm.bundle.manifest import CLOCK
from edgessm.bundle.seal import pack_session, unpack_session
from edgessm.clock import Clock, Ticks
from edgessm.errors import EdgessmError, EventError
from edgessm.runtime.engine import Engine, Outputs, split, width
from edgessm.runtime.inputs import (
    LARGEST_FLOAT32,
    Checked,
    as_array,
    by_name,
    check_events,
    check_values,
)
from edgessm.time_checks import MAX_DATE_SECONDS, MIN_LEAP, in_finer_unit

Refusals = dict[int, str]  # why an event was not taken, by its index


class Fed(NamedTuple):
    outputs: Outputs  # a row for each event; NaN for those refused
    refused: Refusals


class Streams:
    """Each stream behaves as a session does. A back end overrides `_feed` or `_run` for speed."""

    def __init__(self, engine: Engine, count: int) -> None:
        self.engine = engine
        # Each state is aligned for its clock. The pages cost nothing until they are written.
        self._block = np.zeros((count, -(-engine.state_bytes // 8) * 8), np.uint8)

    def __len__(self) -> int:
        return len(self._block)

    def states(self) -> np.ndarray:
        """The bytes of each stream, to read or change before the next event."""
        return self._block[:, : self.engine.state_bytes]

    def step(self, **columns: Any) -> Outputs:
        """Take one event in every stream. Inputs and outputs have a row per stream."""
        given = {name: x[:, None] for name, x in self._arrays(columns, axes=1).items()}
        return {name: x[:, 0] for name, x in self.run(**given).items()}

    def run(self, **columns: Any) -> Outputs:
        """Take equally many events in every stream, or none if one is refused.

        Inputs and outputs are [streams, events].
        """
        given, unknown = self._contents(self._arrays(columns, axes=2))
        shape = next(iter(given.values())).shape[:2]
        rows = np.empty((*shape, width(self.engine.outputs)), np.float32)
        if rows.size:
            self._run(given, self._ticks(given) if self.engine.signature.timing else None, rows)
        return self._outputs(rows, unknown)

    def feed(self, stream: Any, **columns: Any) -> Fed:
        """Give event i to `stream[i]`, in order. One that its stream cannot take is passed over."""
        events, stream = check_values(self.engine.signature, columns), np.asarray(stream)
        if stream.shape != (events.length,):
            raise EventError(f"Name one stream for each of the {events.length} events.")
        rows = np.empty((events.length, width(self.engine.outputs)), np.float32)
        refused = self._screened_feed(self._known(stream), events, rows) if events.length else {}
        rows[list(refused)] = np.nan
        return Fed(self._outputs(rows, events.unknown), refused)

    def reset(self, stream: Any = None) -> None:
        """Start one stream afresh, or several, or all of them."""
        chosen = np.s_[:] if stream is None else self._known(stream)
        self.states()[chosen] = self.engine.initial_state

    def save(self, stream: int) -> bytes:
        """One stream as a saved session, which any back end can resume."""
        state = self.states()[self._known(stream)].tobytes()
        return pack_session(self.engine.manifest.fingerprint, state)

    def load(self, stream: int, saved: bytes) -> None:
        state = unpack_session(self.engine.manifest.fingerprint, saved, self.engine.state_bytes)
        self.states()[self._known(stream)] = np.frombuffer(state, np.uint8)

    def _screened_feed(self, stream: np.ndarray, events: Checked, rows: np.ndarray) -> Refusals:
        """An engine would take a Unix time in the wrong unit, and then refuse all right ones."""
        times, columns = events.columns.get("time"), events.columns
        if times is None or not (wrong := self._in_finer_unit(stream, times)):
            return self._feed(stream, columns, rows)
        kept = np.delete(np.arange(len(stream)), list(wrong))
        taken, columns = rows[kept], {name: x[kept] for name, x in columns.items()}
        refused = self._feed(stream[kept], columns, taken) if len(kept) else {}
        rows[kept] = taken
        reasons = {at: f"time {times[at]:.15g} {reason}." for at, reason in wrong.items()}
        return dict(sorted((reasons | {int(kept[at]): x for at, x in refused.items()}).items()))

    def _in_finer_unit(self, stream: np.ndarray, times: np.ndarray) -> Refusals:
        if times.max() < MAX_DATE_SECONDS:
            return {}
        latest = np.fmax.reduce(self._clocks()[stream, 0])
        return in_finer_unit(self.engine.signature, times, latest)

    def _feed(self, stream: np.ndarray, columns: Outputs, rows: np.ndarray) -> Refusals:
        """Lend each state in turn to one session."""
        session, states, refused = self.engine.session(), self.states(), {}
        for at, chosen in enumerate(stream.tolist()):
            session.state[:] = states[chosen]
            try:
                outputs = session.step(**{name: x[at] for name, x in columns.items()})
                rows[at] = np.concatenate([outputs[name].ravel() for name in self.engine.outputs])
            except EdgessmError as error:
                refused[at] = str(error)
            states[chosen] = session.state
        return refused

    def _run(self, columns: Outputs, ticks: Ticks | None, rows: np.ndarray) -> None:
        """The events have passed the checks, so only a stream's own health can refuse one."""
        stream = np.repeat(np.arange(len(self)), rows.shape[1])
        for at, reason in self._feed(
            stream, _joined(columns), rows.reshape(len(stream), -1)
        ).items():
            raise EdgessmError(f"Stream {stream[at]}: {reason}")

    def _clocks(self) -> np.ndarray:
        """[streams, 2], or [streams, 0] if the model reads no time."""
        for field in self.engine.manifest.state:
            if field.name == CLOCK:
                return self._block[:, field.offset_bytes :][:, : field.size_bytes].view(np.float64)
        return np.empty((len(self), 0))

    def _outputs(self, rows: np.ndarray, unknown: np.ndarray | None) -> Outputs:
        outputs = split(rows, self.engine.outputs)
        return outputs if unknown is None else outputs | {"unknown": unknown}

    def _known(self, stream: Any) -> np.ndarray:
        stream = np.asarray(stream)
        if stream.dtype.kind not in "iu" or ((stream < 0) | (stream >= len(self))).any():
            raise EventError(f"The streams are numbered 0 to {len(self) - 1}.")
        return stream

    def _arrays(self, columns: dict[str, Any], axes: int) -> Outputs:
        arrays = {}
        for name, values in columns.items():
            if values is None:
                continue
            named = by_name(self.engine.signature.features, values) if name == "x" else values
            arrays[name] = as_array(name, named)
            if arrays[name].ndim != axes + (name == "x") or len(arrays[name]) != len(self):
                wanted = [str(len(self)), *["events"] * (axes - 1), *["features"] * (name == "x")]
                raise EventError(f"{name} must be [{', '.join(wanted)}], not {arrays[name].shape}.")
        return arrays

    def _check_stream(self, stream: int, given: Outputs) -> Checked:
        clock = Clock(*self._clocks()[stream].tolist())
        try:
            return check_events(
                self.engine.signature, clock, {n: x[stream] for n, x in given.items()}
            )
        except EventError as error:
            raise EventError(f"Stream {stream}: {error}") from None

    def _contents(self, given: Outputs) -> tuple[Outputs, np.ndarray | None]:
        """The values, checked as if they were one long stream."""
        try:
            checked = check_values(self.engine.signature, _joined(given))
        except EventError as error:
            at = error.index // next(iter(given.values())).shape[1] if error.index else 0
            self._check_stream(at, given)  # it names the stream
            raise
        shape = (len(self), checked.length // len(self))
        columns = {name: x.reshape(*shape, *x.shape[1:]) for name, x in checked.columns.items()}
        return columns, None if checked.unknown is None else checked.unknown.reshape(shape)

    def _ticks(self, given: Outputs) -> Ticks:
        """Time simply goes on in most streams. The others get a session's checks, one by one."""
        name = "time" if "time" in given else "gap"
        values = given[name]
        last_time, origin = self._clocks().T.copy()
        with np.errstate(all="ignore"):
            joined = np.concatenate([last_time[:, None], values], axis=1)
            times = values if name == "time" else np.cumsum(joined, axis=1)[:, 1:]
            gaps = values - joined[:, :-1] if name == "time" else values
            elapsed = times - origin[:, None]
        timing = self.engine.signature.timing
        limit = np.inf if timing is None or timing.max_time is None else timing.max_time
        plain = (gaps >= 0) & (gaps <= LARGEST_FLOAT32) & (elapsed >= 0) & (elapsed <= limit)
        if name == "time":
            plain &= (values < MAX_DATE_SECONDS) | (values / MIN_LEAP < joined[:, :-1])
        restarted, last_time = np.zeros(gaps.shape, bool), times[:, -1].copy()
        for at in np.flatnonzero(~plain.all(axis=1)).tolist():
            ticks = self._check_stream(at, given).ticks
            assert ticks is not None
            gaps[at], elapsed[at], restarted[at], (last_time[at], origin[at]) = ticks
        return Ticks(gaps, elapsed, restarted, Clock(last_time, origin))  # type: ignore[arg-type]


def _joined(columns: Outputs) -> Outputs:
    """From [streams, events] to the events of one stream after another's."""
    return {name: x.reshape(len(x) * x.shape[1], *x.shape[2:]) for name, x in columns.items()}
