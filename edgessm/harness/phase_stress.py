"""Interventions on a rotating model's phase, with its decay left alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from edgessm.bundle.policy import Policy, Reason
from edgessm.harness.recovery import EventErrors
from edgessm.harness.rotors import Framed, Rotor, floats
from edgessm.harness.stress import NEVER, WARM_UP_EVENTS
from edgessm.harness.trial import Trial, copy_of, part_of
from edgessm.runtime.engine import Outputs
from edgessm.signature import Record

BIN_EVENTS = 16
STEP_EVENTS = 64  # at each corruption budget
BUDGETS_TURNS = tuple(2.0**power for power in range(-9, -1))  # the RMS noise added at each event
PHASE_EVENTS = STEP_EVENTS * len(BUDGETS_TURNS)


class PhaseRun(Record):
    """Positions count from the start of the intervention."""

    first_failure: int | None  # the end of the first bin whose mean error is past the tolerance
    budget_at_failure_turns: float | None
    first_alarm: int | None
    alarm_reason: str | None
    monitor_first: bool | None  # None if the output never failed
    positions: tuple[int, ...]  # the end of each bin
    errors: tuple[float, ...]
    norms: tuple[float, ...]  # the RMS of the rotating states, over that of a clean session's


class Intervention(NamedTuple):
    # From an event's turns, its position and a generator, to the turns that it makes instead.
    turns: Callable[[np.ndarray, int, np.random.Generator], np.ndarray]
    # Writes are also turned by this many times all the true turns so far.
    write_turns: int = 0


def _noisy(turns: np.ndarray, at: int, rng: np.random.Generator) -> np.ndarray:
    return turns + rng.normal(size=turns.shape) * BUDGETS_TURNS[at // STEP_EVENTS]


RISING_NOISE = "rising noise"
INTERVENTIONS = {
    "removal": Intervention(lambda turns, at, rng: 0 * turns),
    "reversal": Intervention(lambda turns, at, rng: -turns),
    "shuffle": Intervention(
        lambda turns, at, rng: rng.permutation(turns.ravel()).reshape(turns.shape)
    ),
    "write side only": Intervention(lambda turns, at, rng: turns, write_turns=-1),
    "read side only": Intervention(lambda turns, at, rng: 0 * turns, write_turns=1),
    RISING_NOISE: Intervention(_noisy),
}


class PhaseTest:
    """`trial` has a float32 engine, under `NEVER` and under the `monitored` policy."""

    def __init__(
        self, trial: Trial, monitored: Policy, rotors: Sequence[Rotor], clean: Outputs
    ) -> None:
        self.trial, self.monitored, self.rotors = trial, monitored, rotors
        self.events = part_of(clean, np.s_[WARM_UP_EVENTS : WARM_UP_EVENTS + PHASE_EVENTS])
        self._warm = trial.start(monitored)
        trial.run(monitored, self._warm, part_of(clean, np.s_[:WARM_UP_EVENTS]))
        untouched = Intervention(lambda turns, at, rng: turns)
        self._right, self._norms, reasons = self.follow(untouched, seed=0)
        # An alarm that the untouched session raises too is no detection.
        self._quiet = np.convolve(reasons, np.ones(2 * BIN_EVENTS + 1), "same") == 0

    def runs(self, errors: EventErrors, tolerance: float, seed: int) -> dict[str, PhaseRun]:
        """A state that turns by itself has no write side or read side."""
        has_sides = all(isinstance(rotor, Framed) for rotor in self.rotors)
        return {
            name: self._run(name, errors, tolerance, seed)
            for name, intervention in INTERVENTIONS.items()
            if has_sides or not intervention.write_turns
        }

    def follow(
        self, intervention: Intervention, seed: int
    ) -> tuple[Outputs, np.ndarray, np.ndarray]:
        """Each event's outputs, state norm, and the reason of any monitor that fired at it."""
        rng, size = np.random.default_rng(seed), self.trial.anatomy.model_bytes
        state, watched = copy_of(self._warm[:size]), copy_of(self._warm)
        totals = [np.zeros(()) for _ in self.rotors]
        rows, norms, reasons = [], [], []
        for at in range(PHASE_EVENTS):
            event, additions = part_of(self.events, np.s_[at : at + 1]), []
            preview = partial(self._preview, event)
            for layer, rotor in enumerate(self.rotors):  # each changes what the next one sees
                turns = rotor.turns(state, preview)
                totals[layer] = totals[layer] + turns
                rotor.bend(state, intervention.turns(turns, at, rng) - turns)
                if intervention.write_turns and isinstance(rotor, Framed):
                    extra = intervention.write_turns * totals[layer]
                    additions.append((rotor, rotor.rewriting(state, preview, extra)))
            reasons.append(self._alarm(watched, state, event))
            rows.append(self.trial.run(NEVER, state, event).outputs)
            for rotor, addition in additions:
                floats(state, rotor.tensor)[:] += addition
            norms.append(self._norm(state))
        outputs = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        return outputs, np.array(norms), np.array(reasons)

    def _preview(self, event: Outputs, state: np.ndarray) -> np.ndarray:
        self.trial.run(NEVER, after := copy_of(state), event)
        return after

    def _alarm(self, watched: np.ndarray, state: np.ndarray, event: Outputs) -> int:
        """The monitors see a copy, so that their cure does not end the experiment."""
        watched[: len(state)] = state
        self.trial.seal(self.monitored, watched)
        return int(self.trial.run(self.monitored, watched, event).reason[0])

    def _norm(self, state: np.ndarray) -> float:
        values = np.concatenate([floats(state, rotor.tensor).ravel() for rotor in self.rotors])
        return float(np.sqrt(np.square(values, dtype=np.float64).mean()))

    def _run(self, name: str, errors: EventErrors, tolerance: float, seed: int) -> PhaseRun:
        outputs, norms, reasons = self.follow(INTERVENTIONS[name], seed)
        positions = np.arange(BIN_EVENTS, PHASE_EVENTS + 1, BIN_EVENTS)
        binned = _binned(errors(outputs, self._right))
        failure = next(iter(positions[binned > tolerance].tolist()), None)
        alarm = next(iter((np.flatnonzero(reasons * self._quiet) + 1).tolist()), None)
        noisy = name == RISING_NOISE
        budget = BUDGETS_TURNS[(failure - 1) // STEP_EVENTS] if failure and noisy else None
        return PhaseRun(
            first_failure=failure,
            budget_at_failure_turns=budget,
            first_alarm=alarm,
            alarm_reason=Reason(reasons[alarm - 1]).label if alarm else None,
            monitor_first=(alarm is not None and alarm <= failure) if failure else None,
            positions=tuple(positions.tolist()),
            errors=binned.tolist(),
            norms=(_binned(norms) / _binned(self._norms).clip(min=1e-30)).tolist(),
        )


def _binned(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, BIN_EVENTS).mean(axis=1)
