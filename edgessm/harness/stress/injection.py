"""Seeded faults against reset policies.

Each policy first runs through the clean stream. Every trial then branches off that session, so all
policies meet the same fault at the same event, each with the history that it really has there.
"""

import zlib
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from time import thread_time_ns
from typing import NamedTuple

import numpy as np

from edgessm.bundle.policy import Action, Policy, Reason
from edgessm.harness.stress.faults import FaultedEvents, InjectedFault
from edgessm.meaning import Meaning
from edgessm.measure.error import Spread, squared_differences
from edgessm.measure.intervals import Estimate, mean_of, share_of
from edgessm.measure.policies import PolicyRunner
from edgessm.measure.states import copy_of
from edgessm.runtime.engine import Outputs
from edgessm.runtime.rows import joined, length_of, part_of
from edgessm.signature import Record

RECOVERY_EVENTS = 64

NEVER = Policy(kind="never")
WARM_UP_EVENTS = 512
TIMED_EVENTS, TIMED_ROUNDS = 256, 20


@dataclass(frozen=True)
class StressSettings:
    seeds: int
    seed: int
    horizon: int  # the events that a trial lasts
    tolerance: float


class PolicyCost(Record):
    """What a policy costs when nothing is wrong."""

    false_resets: int  # actions of any kind that change the state
    false_resets_per_million: Estimate
    false_reasons: dict[str, int]
    alerts: int  # actions that leave the state alone
    error_per_thousand: float  # against never resetting, summed over 1,000 clean events
    latency_us: float
    state_bytes: int


class FaultOutcome(Record):
    """How one policy does against one fault, over the seeds."""

    recovery_rate: Estimate
    events_to_recover: Estimate | None  # from the fault's end, in the trials that recovered
    contamination: Estimate  # the events' errors, summed until recovery
    recall: Estimate  # the share of faults that it acted on in time
    precision: Estimate | None  # the share of its actions that were in time for a fault
    caught_at_once: int  # trials with an action at the very next event
    reasons: dict[str, int]  # of each trial's first action
    contaminations: tuple[float, ...]  # by seed


class _CleanRun(NamedTuple):
    """One policy through the stream with no fault."""

    states: list[np.ndarray]  # before each onset
    reasons: list[str]  # of each recovery
    alerts: int
    mean_error: float


class _Case(NamedTuple):
    """One fault at one onset."""

    at: int  # among the onsets
    events: FaultedEvents
    expected: Outputs  # for the events that were not inserted


class _Result(NamedTuple):
    contamination: float
    events_to_recover: int | None
    actions: np.ndarray  # their positions
    timely: int  # how many of them
    reason: str | None


class EventErrors:
    """An event's error is the worst of its outputs', against their spread in a clean session.

    It stops at 1, where an answer is no better than the mean. An event with no answer counts as 1.
    """

    def __init__(self, clean: Outputs, meaning: Meaning) -> None:
        self._spreads = {x: Spread(meaning.role(x), clean[x]) for x in meaning.predictions(clean)}

    def __call__(self, actual: Outputs, expected: Outputs) -> np.ndarray:
        squares = [
            spread.relative(squared_differences(actual[name], expected[name])).max(axis=1)
            for name, spread in self._spreads.items()
        ]
        return np.fmin(np.sqrt(np.max(squares, axis=0)), 1)


class StressTest:
    """`runner` must include `NEVER`, whose clean session gives the right answers."""

    def __init__(self, runner: PolicyRunner, clean: Outputs, settings: StressSettings) -> None:
        self.runner, self.clean, self.settings = runner, clean, settings
        self.length = length_of(clean)
        room = self.length - WARM_UP_EVENTS - settings.horizon
        draws = np.random.default_rng(settings.seed).choice(room, settings.seeds, replace=False)
        self.onsets: list[int] = sorted((WARM_UP_EVENTS + draws).tolist())
        self._expected = runner.run(NEVER, runner.start(NEVER), clean).outputs
        self.errors = EventErrors(self._expected, runner.engine.manifest.meaning)
        self._clean_runs = {str(policy): self._run_clean(policy) for policy in runner.policies}

    def costs(self) -> dict[str, PolicyCost]:
        costs = {}
        for policy, latency_us in zip(self.runner.policies, self._latencies_us(), strict=True):
            _, reasons, alerts, mean_error = self._clean_runs[str(policy)]
            costs[str(policy)] = PolicyCost(
                false_resets=len(reasons),
                false_resets_per_million=share_of(len(reasons), self.length).scaled(1e6),
                false_reasons=Counter(reasons),
                alerts=alerts,
                error_per_thousand=1000 * mean_error,
                latency_us=latency_us,
                state_bytes=self.runner.layout.state_bytes(policy),
            )
        return costs

    def outcomes(self, fault: InjectedFault) -> dict[str, FaultOutcome]:
        cases = [self._case(fault, at) for at in range(len(self.onsets))]
        return {
            str(policy): _outcome([self._try(policy, fault, case) for case in cases])
            for policy in self.runner.policies
        }

    def _run_clean(self, policy: Policy) -> _CleanRun:
        state, parts, kept = self.runner.start(policy), [], []
        for start, stop in pairwise([0, *self.onsets, self.length]):
            parts.append(self.runner.run(policy, state, part_of(self.clean, np.s_[start:stop])))
            kept.append(copy_of(state))
        errors = self.errors(joined([part.outputs for part in parts]), self._expected)
        reasons = [_name(reason) for p in parts for reason in p.reason[p.action > Action.ALERT]]
        alerts = sum(int((p.action == Action.ALERT).sum()) for p in parts)
        return _CleanRun(kept[:-1], reasons, alerts, errors.mean())

    def _state_before(self, policy: Policy, at: int) -> np.ndarray:
        return copy_of(self._clean_runs[str(policy)].states[at])

    def _latencies_us(self) -> list[float]:
        """The policies take turns, and each counts by its best round: others may share the CPU."""
        events, policies = part_of(self.clean, np.s_[:TIMED_EVENTS]), self.runner.policies
        times_ns = np.empty((TIMED_ROUNDS, len(policies)))
        for round, at in np.ndindex(times_ns.shape):
            state, started_ns = self.runner.start(policies[at]), thread_time_ns()
            self.runner.run(policies[at], state, events)
            times_ns[round, at] = thread_time_ns() - started_ns
        return list(times_ns.min(axis=0) / TIMED_EVENTS / 1e3)

    def _rng(self, fault: InjectedFault, at: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, at, zlib.crc32(fault.name.encode())])

    def _case(self, fault: InjectedFault, at: int) -> _Case:
        ahead = np.s_[self.onsets[at] : self.onsets[at] + self.settings.horizon]
        events = FaultedEvents(part_of(self.clean, ahead), np.arange(self.settings.horizon), end=0)
        if fault.corrupt:
            events = fault.corrupt(events.columns, self._rng(fault, at))
        expected = part_of(self._expected, ahead)
        if fault.real:
            expected = self.runner.run(NEVER, self._state_before(NEVER, at), events.columns).outputs
        return _Case(at, events, part_of(expected, events.origins[events.origins >= 0]))

    def _try(self, policy: Policy, fault: InjectedFault, case: _Case) -> _Result:
        state, events = self._state_before(policy, case.at), case.events
        if fault.damage:
            fault.damage(state, self.runner.layout, self._rng(fault, case.at))
        if not fault.stored:
            self.runner.seal(policy, state)
        answers, scored = self.runner.run(policy, state, events.columns), events.origins >= 0
        errors = self.errors(part_of(answers.outputs, scored), case.expected)
        end = int(scored[: events.end].sum())
        recovered = recovery_point(errors, end, self.settings.tolerance)
        actions = np.flatnonzero(answers.action > Action.ALERT)
        return _Result(
            contamination=float(errors[:recovered].sum()),
            events_to_recover=None if recovered is None else recovered - end,
            actions=actions,
            timely=int((actions < events.end + RECOVERY_EVENTS).sum()),
            reason=_name(answers.reason[actions[0]]) if len(actions) else None,
        )


def recovery_point(errors: np.ndarray, start: int, tolerance: float) -> int | None:
    """The first event from `start` on that begins `RECOVERY_EVENTS` within the tolerance."""
    edges = np.r_[-1, np.flatnonzero(errors[start:] > tolerance), len(errors) - start]
    calm = np.flatnonzero(np.diff(edges) > RECOVERY_EVENTS)
    return start + int(edges[calm[0]]) + 1 if len(calm) else None


def _outcome(results: list[_Result]) -> FaultOutcome:
    delays = [r.events_to_recover for r in results if r.events_to_recover is not None]
    actions = sum(len(r.actions) for r in results)
    return FaultOutcome(
        recovery_rate=share_of(len(delays), len(results)),
        events_to_recover=mean_of(delays) if delays else None,
        contamination=mean_of([r.contamination for r in results]),
        recall=share_of(sum(r.timely > 0 for r in results), len(results)),
        precision=share_of(sum(r.timely for r in results), actions) if actions else None,
        caught_at_once=sum(0 in r.actions for r in results),
        reasons=Counter(r.reason for r in results if r.reason),
        contaminations=tuple(r.contamination for r in results),
    )


def _name(reason: int) -> str:
    return Reason(int(reason)).label
