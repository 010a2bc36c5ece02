"""Which measured candidate is best within the limits, and what stands in the way if none is."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, field_serializer

from edgessm.errors import EdgessmError
from edgessm.harness.intervals import measured
from edgessm.harness.quality import Quality
from edgessm.signature import Record
from edgessm.units import BYTES, JOULES, MICROSECONDS, Units

# 1 where more is better. The default is the first that a model has: a loss is less noisy than
# an accuracy.
METRICS = {
    "log_likelihood": 1,
    "cross_entropy": -1,
    "standardized_rmse": -1,
    "rmse": -1,
    "type_accuracy": 1,
    "accuracy": 1,
    "gap_rmse": -1,
}


class Cost(NamedTuple):
    option: str
    title: str
    units: Units


COSTS = {
    "p95_us": Cost("--max-p95", "p95", MICROSECONDS),
    "memory_bytes": Cost("--max-memory", "memory", BYTES),
    "state_bytes": Cost("--max-state", "state", BYTES),
    "energy_j": Cost("--max-energy", "energy", JOULES),
}

Limits = Mapping[str, float]  # by the name of a cost


class Candidate(Record):
    format: str
    policy: str
    backend: str
    widened: tuple[str, ...]  # the parts that export gave more bits
    quality: Quality  # on dev
    score: float
    costs: Annotated[dict[str, float], BeforeValidator(measured)]
    over: tuple[str, ...] = ()  # the limits that it breaks, or whose cost is not measured
    on_frontier: bool = False

    @field_serializer("costs", when_used="json")
    def _with_nulls(self, costs: dict[str, float]) -> dict[str, float | None]:
        return {name: costs.get(name) for name in COSTS}

    @property
    def name(self) -> str:
        return f"{variant_name(self.format, self.policy)} on {self.backend}"


def variant_name(format: str, policy: str) -> str:
    return format if policy == "never" else f"{format}+{policy}"


def choose_metric(quality: Quality, asked: str | None) -> str:
    scored = [name for name in METRICS if getattr(quality, name) is not None]
    if asked is not None and asked not in scored:
        raise EdgessmError(f"--metric {asked}: this model's are {', '.join(scored)}.")
    return asked or scored[0]


def rank(candidates: Sequence[Candidate], metric: str, limits: Limits) -> list[Candidate]:
    """The best first, and of equals the fastest, each marked with its standing."""
    costs = [name for name in COSTS if all(name in x.costs for x in candidates)]

    def penalties(candidate: Candidate) -> tuple[float, ...]:
        return -METRICS[metric] * candidate.score, *(candidate.costs[name] for name in costs)

    def marked(candidate: Candidate) -> Candidate:
        over = tuple(x for x, most in limits.items() if candidate.costs.get(x, math.inf) > most)
        beaten = any(dominates(penalties(x), penalties(candidate)) for x in candidates)
        return candidate.model_copy(update={"over": over, "on_frontier": not beaten})

    return [marked(candidate) for candidate in sorted(candidates, key=penalties)]


def dominates(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return ours != theirs and all(a <= b for a, b in zip(ours, theirs, strict=True))


def unmet_limits(ranked: Sequence[Candidate], limits: Limits) -> dict[str, str]:
    """When nothing fits: the limits that nothing meets, or else those that clash."""
    if not all(candidate.over for candidate in ranked):
        return {}
    alone = {
        name: _shortfall(name, limits, ranked, "cannot be met")
        for name in limits
        if all(name in candidate.over for candidate in ranked)
    }
    near = {name: [x for x in ranked if x.over == (name,)] for name in limits}
    clashing = {
        name: _shortfall(name, limits, missing, "cannot be met within the other limits")
        for name, missing in near.items()
        if missing
    }
    broken = [name for name in limits if any(name in candidate.over for candidate in ranked)]
    clash = "can be met alone, but several limits must give way"
    return alone or clashing or {x: f"{_asked(x, limits)} {clash}." for x in broken}


def _shortfall(name: str, limits: Limits, candidates: Sequence[Candidate], verdict: str) -> str:
    measured = [candidate for candidate in candidates if name in candidate.costs]
    if not measured:
        return f"{_asked(name, limits)} cannot be checked: {COSTS[name].title} is not measured."
    closest = min(measured, key=lambda candidate: candidate.costs[name])
    least = COSTS[name].units.show(closest.costs[name])
    return f"{_asked(name, limits)} {verdict}: the least is {least}, for {closest.name}."


def _asked(name: str, limits: Limits) -> str:
    return f"{COSTS[name].option} {COSTS[name].units.show(limits[name])}"
