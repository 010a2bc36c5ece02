"""An engine beside its twin, against position in a session of any length."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from edgessm.bundle.manifest import ModelSlot, OutputDetail
from edgessm.harness.error import Errors, root, share
from edgessm.harness.lockstep import Stride, strides
from edgessm.harness.overrun import Overrun
from edgessm.harness.paired_quality import PairedQuality, Score, event_scores
from edgessm.harness.states import StateMeter
from edgessm.harness.stream import Stream
from edgessm.runtime import Engine
from edgessm.runtime.engine import Outputs
from edgessm.runtime.native import NativeEngine
from edgessm.signature import Record

EVEN_BINS = 100
SLIP_EVENTS = 16  # also the length of the first bin
# The native `exp` stops at 2e38, so an engine and its twin can explode alike and both stay finite.
EXPLODED = 1e19  # float32 cannot hold the square of much more


class StateDrift(Record):
    error: float | None  # as a share of the twin's RMS
    norm: float  # RMS
    twin_norm: float


class PhaseDrift(Record):
    error_turns: float  # RMS, on the circle
    slip_turns: float | None  # the RMS change of that error over `SLIP_EVENTS` events


class Span(Record):
    """What was measured from event `start` up to, but without, event `stop`."""

    start: int
    stop: int
    errors: dict[str, float]  # by output
    states: dict[str, StateDrift]  # by layer
    phases: dict[str, PhaseDrift]
    quality: dict[str, Score]  # by figure

    @property
    def error(self) -> float:
        return max(self.errors.values())

    def uncompared(self) -> "Span":
        """What is left if the engine was its own reference: the sizes of its states."""
        states = {name: x.model_copy(update={"error": None}) for name, x in self.states.items()}
        return Span(
            start=self.start, stop=self.stop, errors={}, states=states, phases={}, quality={}
        )


def bin_edges(length: int) -> list[int]:
    """Hundredths of the session, after bins that double in length up to the first of them."""
    even = [length * part // EVEN_BINS for part in range(1, EVEN_BINS + 1)]
    doubling = (SLIP_EVENTS << power for power in range(length.bit_length()))
    early = [edge for edge in doubling if edge * 1.5 <= even[0]]
    return sorted({*early, *(edge for edge in even if edge >= SLIP_EVENTS), length})


def _can_drift(slot: ModelSlot) -> bool:
    """Nothing builds up in a window of recent values, or in a flag or a count."""
    return math.prod(slot.shape) > 1 if slot.role == "exact" else slot.role != "window"


class _Tally:
    """The sums behind one `Span`."""

    def __init__(self, start: int, decoder: NativeEngine, twin: NativeEngine) -> None:
        self.start = self.stop = start
        self.squared_errors: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1))
        self.slips: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # squares, count
        self.states, self.quality = StateMeter(decoder, twin, _can_drift), PairedQuality()

    def span(self, errors: dict[str, float]) -> Span:
        states, phases = {}, {}
        for name, slot in self.states.slots.items():
            error, (norm, twin_norm) = self.states.error(name), self.states.norms(name)
            if slot.role == "phase":
                squares, count = self.slips[name]
                slip = math.sqrt(squares / count) if count else None
                phases[name] = PhaseDrift(error_turns=error, slip_turns=slip)
            else:
                states[name] = StateDrift(error=error, norm=norm, twin_norm=twin_norm)
        return Span(
            start=self.start,
            stop=self.stop,
            errors=errors,
            states=states,
            phases=phases,
            quality=self.quality.scores(),
        )


class DriftMeter:
    """Runs once. `decoder` is the engine's bundle on the native back end, which reads states."""

    def __init__(
        self, decoder: NativeEngine, twin: NativeEngine, stream: Stream, budget: float
    ) -> None:
        self.decoder, self.twin, self.stream = decoder, twin, stream
        self.bins: list[Span] = []
        self.overruns: dict[str, Overrun] = defaultdict(lambda: Overrun(budget, stream.length))
        self._errors = Errors(decoder.manifest, stream.length)
        self._variances: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1))
        self._lags: dict[str, np.ndarray] = {}
        self._whole, self._bin = self._tally(0), self._tally(0)
        self._late = self._tally(stream.length * 9 // 10)

    def run(self, engine: Engine, on_position: Callable[[int], None]) -> None:
        edges = bin_edges(self.stream.length)
        cuts = sorted({*edges, *(edge - SLIP_EVENTS for edge in edges), self._late.start})
        for stride in strides(engine.session(), self.twin.session(), self.stream, cuts):
            late = [self._late] if stride.chunk.start >= self._late.start else []
            with np.errstate(all="ignore"):  # a broken engine's infinities are results
                self._add(stride, [self._whole, self._bin, *late])
            if stride.chunk.stop in edges:
                self._close_bin()
                on_position(stride.chunk.stop)

    def whole(self) -> Span:
        return self._whole.span(self._errors.whole())

    def last_tenth(self) -> Span:
        return self._late.span(self._errors.last_tenth())

    def details(self) -> dict[str, OutputDetail]:
        return self._errors.details()

    def _tally(self, start: int) -> _Tally:
        return _Tally(start, self.decoder, self.twin)

    def _add(self, stride: Stride, tallies: Sequence[_Tally]) -> None:
        sides = stride.engine, stride.twin
        scores = [event_scores(stride, side, self.decoder.manifest) for side in sides]
        for tally in tallies:
            tally.stop = stride.chunk.stop
            tally.quality.add(*scores)
        states = self.decoder.decode(stride.engine.state), self.twin.decode(stride.twin.state)
        self._add_outputs(stride, self._unless_exploded(stride.engine.outputs, states[0]))
        self._add_states(stride, tallies, *states)

    def _unless_exploded(self, outputs: Outputs, state: Outputs) -> Outputs:
        """NaN for each output that has exploded, and for all if the state after them has."""
        recurrent = (slot.name for slot in self.decoder.manifest.slots if slot.role == "recurrent")
        lost = any((abs(state[name]) > EXPLODED).any() for name in recurrent)
        return {n: np.where(lost | (abs(x) > EXPLODED), np.nan, x) for n, x in outputs.items()}

    def _add_outputs(self, stride: Stride, actual: Outputs) -> None:
        for name, squares in self._errors.add(actual, stride.twin.outputs).items():
            # A few events have too little spread of their own, so they are judged by that of the
            # session so far, as it last stood while finite.
            variances = self._errors.outputs[name].whole.spread.variances()
            if np.isfinite(variances).all():
                self._variances[name] = variances
            self._bin.squared_errors[name] = self._bin.squared_errors[name] + squares.sum(axis=0)
            self.overruns[name].add(share(squares, self._variances[name]))

    def _add_states(
        self, stride: Stride, tallies: Sequence[_Tally], actual: Outputs, expected: Outputs
    ) -> None:
        phases = [slot.name for slot in self.decoder.manifest.slots if slot.role == "phase"]
        before, chunk = self._lags, stride.chunk
        self._lags = {name: actual[name].astype(np.float64) - expected[name] for name in phases}
        for tally in tallies:
            tally.states.add_decoded(actual, expected)
            if chunk.stop - chunk.start == SLIP_EVENTS and not chunk.afresh:
                for name, lag in self._lags.items():
                    slip = lag - before.get(name, 0.0)
                    tally.slips[name] += [np.square(slip - np.rint(slip)).sum(), slip.size]

    def _close_bin(self) -> None:
        done = self._bin
        errors = {
            name: root(share(squares / (done.stop - done.start), self._variances[name]))
            for name, squares in done.squared_errors.items()
        }
        self.bins.append(done.span(errors))
        self._bin = self._tally(done.stop)
