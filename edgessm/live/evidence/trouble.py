"""One event that was refused, met a reset, or left a state that is not finite."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgessm.bundle.policy import Action, Reason
from edgessm.errors import EventError, StateError
from edgessm.live.evidence.history import replay
from edgessm.live.evidence.rebuilding import Rebuilt, rebuilds
from edgessm.live.evidence.store import Store
from edgessm.meaning import REPORT, Meaning
from edgessm.runtime.engine import Fed, Outputs

HARMFUL = "the event makes the state overflow, so it was left out."


class HarmfulEventError(StateError):
    """An event would have left a state that is not finite. The session is as it was before it."""

    def __init__(self, index: int | None, served: Outputs) -> None:
        EventError.__init__(self, HARMFUL.capitalize(), index)
        self.served = served


class Outcome(NamedTuple):
    fed: Fed
    state: np.ndarray
    reason: Reason
    rebuilt: Rebuilt | None = None  # what took the place of the state before the event


def resets(outputs: Outputs, meaning: Meaning) -> np.ndarray:
    return np.asarray(meaning.by_role(outputs).get("action", 0) == Action.RESET)


@dataclass(frozen=True)
class Trouble:
    store: Store
    key: str
    event: Outputs
    fed: Fed
    before: np.ndarray
    after: np.ndarray

    def resolve(self, max_replay: int) -> Outcome:
        """Answer from a rebuilt state, or else as the policy did, or else refuse the event."""
        engine, fed = self.store.engine, self.fed
        meaning, was_finite = engine.manifest.meaning, engine.is_finite.after(self.before)
        was_reset = bool(resets(fed.outputs, meaning).any())
        if fed.refused and was_finite and np.array_equal(self.before, self.after):
            return Outcome(fed, self.before, Reason.NONE)  # only its time was wrong
        reason = Reason(int(fed.outputs["reason"][0])) if was_reset else Reason.NOT_FINITE
        best = None
        for rebuilt in rebuilds(self.store, self.key, reason, max_replay) if max_replay else ():
            best = best or rebuilt
            outputs, state, healthy = replay(engine, rebuilt.state, self.event)
            # A state that was rebuilt on no events has no clock, and would take any time.
            healthy = healthy and not resets(outputs, meaning).any()
            if healthy and (rebuilt.events or not self._is_late()):
                outputs |= {name: fed.outputs[name] for name in REPORT if was_reset}
                return Outcome(Fed(outputs, {}), state, reason, rebuilt)
        if was_reset and engine.is_finite.after(self.after):
            return Outcome(fed, self.after, reason)
        if best and not was_finite:
            return Outcome(self._refusal(is_harmful=not self._is_late()), best.state, reason, best)
        return Outcome(self._refusal(was_finite and not self._is_late()), self.before, reason)

    def _refusal(self, is_harmful: bool) -> Fed:
        blank = {name: np.full_like(x, np.nan) for name, x in self.fed.outputs.items()}
        return Fed(blank, self.fed.refused if self.fed.refused and not is_harmful else {0: HARMFUL})

    def _is_late(self) -> bool:
        latest = self.store.retrievable(self.key, 1).inputs
        return "time" in latest and bool((self.event["time"] < latest["time"]).any())
