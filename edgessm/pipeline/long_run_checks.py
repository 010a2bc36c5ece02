"""What an engine will do by the horizon, with what was measured of it so far."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from edgessm.bundle.formats import AngleFormat
from edgessm.bundle.manifest import Finding, Forecast, Outlook
from edgessm.data import Events
from edgessm.measure.error import run_chunk
from edgessm.measure.states import StateMeter
from edgessm.measure.stream import Stream
from edgessm.quant import Plan, Quantizer, diagnosis
from edgessm.quant import diagnosis as forecast
from edgessm.quant.diagnosis import PlannedState
from edgessm.quant.precision import angle_name
from edgessm.quant.state import COUNTER
from edgessm.runtime.native import NativeEngine
from edgessm.runtime.rows import run_through

MEASURED_SHARE = 1 / 4  # of the check's events
SAMPLES = 24
WRAP_EVENTS = 128
REPLAYED_TURNS = 256


def foresee(
    quantizer: Quantizer,
    plan: Plan,
    engine: NativeEngine,
    twin: NativeEngine,
    stream: Stream,
    events: Events | None,
    horizon: int,
) -> Outlook:
    statistics, slots = quantizer.statistics, quantizer.graph.slots
    states = [
        PlannedState.of(name, watched, quantizer.parts, plan)
        for name, watched in statistics.states.items()
        if slots[name].role == "recurrent"
    ]
    findings = [finding for state in states for finding in diagnosis.check_state(state, horizon)]
    for name, watched in statistics.states.items():
        if slots[name].role == "exact":
            findings += diagnosis.check_sum(name, watched, horizon)
    if timing := quantizer.graph.signature.timing:
        start_time = np.abs(events.columns.get("time", 0)).max() if events else 0
        findings.append(diagnosis.check_clock(timing, stream.columns["gap"], start_time, horizon))

    forecasts = []
    rounded = [state for state in states if any(format.bits < 32 for _, format in state.groups)]
    if rounded:
        run = _Run(engine, twin, replace(stream, length=math.ceil(stream.length * MEASURED_SHARE)))
        meter = run.measure()
        forecasts += [
            _state_forecast(state, meter, run.stream.length, horizon) for state in rounded
        ]
        findings += run.check_counter([state.name for state in rounded])
    for name, turns in statistics.turns.items():
        format = plan[angle_name(name)]
        assert isinstance(format, AngleFormat)
        findings += diagnosis.check_angle(angle_name(name), turns, format, horizon)
        forecasts.append(_angle_forecast(angle_name(name), turns, format, horizon))
    return Outlook(horizon=horizon, findings=tuple(findings), forecasts=tuple(forecasts))


def _state_forecast(state: PlannedState, meter: StateMeter, events: int, horizon: int) -> Forecast:
    return Forecast(
        layer=state.name,
        unit="share",
        events=events,
        measured=meter.error(state.name),
        predicted=state.error_after(events),
        at_horizon=state.error_after(horizon),
    )


def _angle_forecast(name: str, turns: np.ndarray, format: AngleFormat, horizon: int) -> Forecast:
    replayed = forecast.replayed_angle_errors(turns[:REPLAYED_TURNS], format)
    return Forecast(
        layer=name,
        unit="turns",
        events=len(replayed),
        measured=math.sqrt(np.square(replayed[-len(replayed) // 10 :]).mean()),
        predicted=forecast.angle_error_turns(turns, format, len(replayed)),
        at_horizon=forecast.angle_error_turns(turns, format, horizon),
    )


@dataclass
class _Run:
    """An engine beside its twin."""

    engine: NativeEngine
    twin: NativeEngine
    stream: Stream

    def measure(self) -> StateMeter:
        """The states' errors over the second half of the stream."""
        self.sessions = self.engine.session(), self.twin.session()
        meter = StateMeter(self.engine, self.twin)
        for chunk in self.stream.chunks(math.ceil(self.stream.length / SAMPLES)):
            for session in self.sessions:
                run_chunk(session, chunk)
            if chunk.stop > self.stream.length / 2:
                meter.add(*(session.state for session in self.sessions))
        return meter

    def check_counter(self, names: list[str]) -> Iterator[Finding]:
        """Go on from the end of `measure`, with the event count set just short of each wrap."""
        if all(field.name != COUNTER.name for field in self.engine.manifest.state):
            return
        usual, *wrapping = (self._error_from(count, names) for count in (2**20, 2**31, 2**32))
        passed = max(wrapping) <= 2 * usual
        yield Finding(
            layer=COUNTER.name,
            check="counter wrap",
            passed=passed,
            detail=f"state error is {max(wrapping):.2%} across a wrap, and {usual:.2%} elsewhere",
            remedy=None if passed else f"Reset sessions before {2**31:,} events.",
        )

    def _error_from(self, count: int, names: list[str]) -> float:
        sessions = [session.engine.session(session.save()) for session in self.sessions]
        events = min(WRAP_EVENTS, self.stream.length // 4 + 1)
        sessions[0].field(COUNTER.name).view(np.uint32)[:] = count - events // 2 - 1
        for chunk in replace(self.stream, length=events).chunks(events):
            for session in sessions:
                run_through(session, chunk.columns)
        meter = StateMeter(self.engine, self.twin)
        meter.add(*(session.state for session in sessions))
        return float(np.mean([meter.error(name) for name in names]))
