"""What a stress test comes to: where each policy helps, and which to ship."""

from collections.abc import Iterable, Mapping

import numpy as np

from edgessm.harness.intervals import Estimate, mean_of
from edgessm.harness.stress import Cost, Outcome

WORTHWHILE_SHARE = 0.1  # of never resetting's contamination
# A policy ties with the best if it is within this share of what the best gains over doing nothing.
TIE_SHARE = 0.05

Outcomes = Mapping[str, Outcome]  # of one fault, by policy


def helping(outcomes: Outcomes) -> list[str]:
    """The policies that beat never resetting on the same seeds, clearly and by enough."""
    never = outcomes["never"]
    gains = {
        name: mean_of(np.subtract(never.contaminations, outcome.contaminations))
        for name, outcome in outcomes.items()
    }
    enough = WORTHWHILE_SHARE * never.contamination.value
    return [name for name, gain in gains.items() if gain.low > 0 and gain.value >= enough]


def pooled(faults: Iterable[Outcomes]) -> dict[str, Estimate]:
    """Each policy's contamination per fault, with every kind of fault equally likely."""
    faults = list(faults)
    return {
        name: mean_of(np.mean([outcomes[name].contaminations for outcomes in faults], axis=0))
        for name in faults[0]
    }


def recommend(faults: Iterable[Outcomes], costs: Mapping[str, Cost], events_per_fault: int) -> str:
    """The least error from a fault and from the clean events between two; of ties, the lightest."""
    totals = {
        name: estimate.value + costs[name].error_per_thousand * events_per_fault / 1000
        for name, estimate in pooled(faults).items()
    }
    best = min(totals.values())
    ties = [name for name in totals if totals[name] <= best + TIE_SHARE * (totals["never"] - best)]
    # A standby doubles the step. The others go by bytes, which unlike a timing never vary.
    return min(ties, key=lambda name: (name == "standby", costs[name].state_bytes, totals[name]))
