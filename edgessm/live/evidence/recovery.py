"""Recovery: rebuilding a lost state from stored events."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgessm.bundle.policy import Action, Reason
from edgessm.errors import EventError, StateError
from edgessm.live.evidence.store import EventLog, replay
from edgessm.meaning import REPORT, Meaning
from edgessm.runtime.engine import Fed, Outputs

MAX_REPLAY = 2048
CALM_SHARE = 1 / 16  # of `max_replay`: the budget after events of no risk
HALF_LIFE_EVENTS = 128
USUAL_ANOMALY, RARE_ANOMALY = 1e-2, 1e-4  # the tail probabilities of risk 0 and 1

HARMFUL = "the event makes the state overflow, so it was left out."


class Rebuilt(NamedTuple):
    state: np.ndarray
    events: int  # that were replayed
    since: int | None = None  # replay began from a fresh state after this event; None: a checkpoint
    floor: int | None = None  # this event or an earlier one did harm

    def __str__(self) -> str:
        start = "a checkpoint" if self.since is None else "a fresh state"
        return f"rebuilt from {start} and {self.events:,} stored events"


class Recovery(NamedTuple):
    fed: Fed
    state: np.ndarray
    reason: Reason
    rebuilt: Rebuilt | None = None  # what took the place of the state before the event


class HarmfulEventError(StateError):
    """An event would have left a state that is not finite. The session is as it was before it."""

    def __init__(self, index: int | None, served: Outputs) -> None:
        EventError.__init__(self, HARMFUL.capitalize(), index)
        self.served = served


@dataclass(frozen=True)
class FailedStep:
    """One event that was refused, met a reset, or left a state that is not finite."""

    store: EventLog
    key: str
    event: Outputs
    fed: Fed
    before: np.ndarray
    after: np.ndarray

    def recover(self, max_replay: int) -> Recovery:
        """Answer from a rebuilt state, or else as the policy did, or else refuse the event."""
        engine, fed = self.store.engine, self.fed
        meaning, was_finite = engine.manifest.meaning, engine.is_finite.after(self.before)
        was_reset = bool(resets(fed.outputs, meaning).any())
        if fed.refused and was_finite and np.array_equal(self.before, self.after):
            return Recovery(fed, self.before, Reason.NONE)  # only its time was wrong
        report = {x: fed.outputs[x] for x in meaning.having(*REPORT)} if was_reset else {}
        reason = Reason(int(meaning.by_role(report)["reason"][0])) if report else Reason.NOT_FINITE
        best = None
        for rebuilt in rebuilds(self.store, self.key, reason, max_replay) if max_replay else ():
            best = best or rebuilt
            outputs, state, healthy = replay(engine, rebuilt.state, self.event)
            # A state that was rebuilt on no events has no clock, and would take any time.
            healthy = healthy and not resets(outputs, meaning).any()
            if healthy and (rebuilt.events or not self._is_late()):
                return Recovery(Fed(outputs | report, {}), state, reason, rebuilt)
        if was_reset and engine.is_finite.after(self.after):
            return Recovery(fed, self.after, reason)
        if best and not was_finite:
            return Recovery(self._refusal(is_harmful=not self._is_late()), best.state, reason, best)
        return Recovery(self._refusal(was_finite and not self._is_late()), self.before, reason)

    def _refusal(self, is_harmful: bool) -> Fed:
        blank = {name: np.full_like(x, np.nan) for name, x in self.fed.outputs.items()}
        return Fed(blank, self.fed.refused if self.fed.refused and not is_harmful else {0: HARMFUL})

    def _is_late(self) -> bool:
        latest = self.store.retrievable(self.key, 1).inputs
        return "time" in latest and bool((self.event["time"] < latest["time"]).any())


def rebuilds(store: EventLog, key: str, reason: Reason, max_replay: int) -> Iterator[Rebuilt]:
    """Healthy states to replace a lost one, best first.

    Replay is deterministic, so a fault that comes again from a checkpoint is the events' doing. A
    monitor needs many events to see it, and might pass a short replay that holds its cause: the
    policy's reset then stands. So does a reset that was meant to forget what came before a silence.
    """
    if reason not in (Reason.PERIOD, Reason.SILENCE):
        yield from from_checkpoint(store, key)
    if reason in (Reason.PERIOD, Reason.NOT_FINITE, Reason.CHECKSUM):
        yield from from_fresh(store, key, max_replay)


def from_checkpoint(store: EventLog, key: str) -> Iterator[Rebuilt]:
    if checkpoint := store.checkpoint(key):
        history = store.history(key, checkpoint.after)
        replayed = replay(store.engine, checkpoint.state, history.inputs)
        if replayed.healthy:
            yield Rebuilt(replayed.state, len(history))


def from_fresh(store: EventLog, key: str, max_replay: int) -> Iterator[Rebuilt]:
    """Replay the budget's latest events, then half as many, and so on, to shed a harmful one."""
    engine, history = store.engine, store.retrievable(key, max_replay)
    count = min(replay_budget(history.risks, max_replay), len(history))
    if (policy := engine.manifest.policy) and policy.period_events:
        count = min(count, policy.period_events // 2)  # they count towards the next reset
    for halvings in range(count.bit_length() + 1):
        recent = history.last(count >> halvings)
        since = int(recent.numbers[0]) - 1 if len(recent) else store.last
        replayed = replay(engine, engine.initial_state, recent.inputs)
        if replayed.healthy:
            yield Rebuilt(replayed.state, len(recent), since, since if halvings else None)


def risks(outputs: Outputs, count: int, meaning: Meaning) -> np.ndarray:
    """From 0 to 1 for each event. A policy's report of a fault counts as 1."""
    risk = np.zeros(count)
    found = meaning.by_role(outputs)
    if (stated := found.get("risk", found.get("gate_risk"))) is not None:
        risk = stated.reshape(count, -1).max(axis=1)
    elif "anomaly" in found:
        tail = np.maximum(found["anomaly"].reshape(count, -1).min(axis=1), RARE_ANOMALY)
        risk = np.log(tail / USUAL_ANOMALY) / np.log(RARE_ANOMALY / USUAL_ANOMALY)
    if "reason" in found:
        risk = np.where(found["reason"].reshape(count) >= Reason.NOT_FINITE, 1, risk)
    return np.fmax(np.fmin(risk, 1), 0)


def replay_budget(recent_risks: np.ndarray, max_replay: int) -> int:
    """How many stored events a rebuild may replay: more after risky events, and fewer in calm.

    It depends on the stored events alone, so that a resumed run decides as an unbroken one would.
    """
    ages = np.arange(len(recent_risks))[::-1]
    level = (recent_risks * 0.5 ** (ages / HALF_LIFE_EVENTS)).max(initial=0)
    return round(max_replay * CALM_SHARE ** (1 - float(level)))


def resets(outputs: Outputs, meaning: Meaning) -> np.ndarray:
    return np.asarray(meaning.by_role(outputs).get("action", 0) == Action.RESET)
