"""Choosing formats: a first plan from calibration, then a search for the parts that need more bits.

One engine that can switch each part between its formats measures each part's error alone. Rounding
errors are close to independent, so their squares add up; a full run corrects that sum.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from edgessm.bundle.formats import MatrixFormat
from edgessm.export import write_native
from edgessm.measure.error import Errors, run_chunk, track
from edgessm.measure.silence import Silence
from edgessm.measure.stream import Chunk, Stream
from edgessm.quant import Plan, Precision, Quantizer
from edgessm.quant.quantizer import allocate, drop_costly_angle_formats
from edgessm.quant.rewriting import SWITCHES
from edgessm.runtime import Engine, Session, start
from edgessm.runtime.engine import Outputs

# Other back ends round ties differently, and other stretches of a stream are a little harder, so
# the native engine must leave this much of the budget.
BUDGET_MARGIN = 0.2
HUM_SHARE = 1 / 3  # of the allowed hum, which varies with the scales that a signal leaves behind
MAX_SEARCHED_PARTS = 64  # beyond this, a part is widened in all layers at once
PROBE_SHARE = 1 / 16  # of the stream, for measuring one part
STATE_BYTE_COST = 32  # against a byte of weights, which all streams share

Levels = dict[str, int]  # for each group of parts, how many times it is widened


class Demand(Protocol):
    """A limit on an engine's error. A share is a squared error over the largest that is allowed."""

    # Whether to use the widest formats even if they, too, miss the demand.
    widens_if_unreachable: bool

    def shares(self, session: Session) -> np.ndarray:
        """The engine meets the demand if none of them is over 1."""

    def probe(self, session: Session) -> np.ndarray:
        """A cheap estimate of `shares`, for trying many plans."""


def initial_plan(quantizer: Quantizer, asked: Precision, budget: float | None) -> Plan:
    """The formats that calibration suggests. Without a budget, those that were asked for."""
    plan = quantizer.plan(asked, by_memory=budget is not None)
    return allocate(quantizer, plan, asked.preset, budget) if budget else plan


def list_demands(
    twin: Engine, streams: Sequence[Stream], budget: float | None, silence: Silence | None
) -> list[Demand]:
    """Silence comes first, since its remedy lowers the error too. It is tried again last."""
    if budget is None:
        return []
    quiet = [Quiet(silence)] if silence else []
    return [*quiet, *(WithinBudget(twin, stream, budget) for stream in streams), *quiet]


def search_precision(quantizer: Quantizer, plan: Plan, demand: Demand, scratch: Path) -> Plan:
    """A plan at least as wide as `plan` that meets the `demand`, if any does."""
    search = _PrecisionSearch(quantizer, plan, demand, scratch)
    if not demand.widens_if_unreachable and search.measure(search.top).max() > 1:
        return drop_costly_angle_formats(quantizer, plan)
    levels = dict.fromkeys(search.groups, 0)
    rounds = 0
    while search.steps(levels) and (measured := search.measure(levels)).max() > 1:
        levels, rounds = search.improve(levels, measured), rounds + 1
    if rounds > 1:  # the short probes misjudged something, so some steps may have been in vain
        levels = search.trim(levels)
    return drop_costly_angle_formats(quantizer, search.plan(levels))


class WithinBudget:
    """An engine must follow `twin` through `stream`."""

    widens_if_unreachable = True

    def __init__(self, twin: Engine, stream: Stream, budget: float) -> None:
        self.twin, self.stream = twin, stream
        self.allowed = (budget * (1 - BUDGET_MARGIN)) ** 2

    def shares(self, session: Session) -> np.ndarray:
        (errors,) = track(self.twin.session(), [session], self.stream, self.twin.manifest)
        return _bounded(errors.squared() / self.allowed)

    def probe(self, session: Session) -> np.ndarray:
        errors = Errors(self.twin.manifest, self._start[-1][0].stop)
        for chunk, expected in self._start:
            errors.add(run_chunk(session, chunk), expected)
        return _bounded(errors.squared(with_last_tenth=False) / self.allowed)

    @cached_property
    def _start(self) -> list[tuple[Chunk, Outputs]]:
        start = replace(self.stream, length=max(int(self.stream.length * PROBE_SHARE), 32))
        exact = self.twin.session()
        return [(chunk, run_chunk(exact, chunk)) for chunk in start.chunks(start.length)]


class Quiet:
    """On zero input, dither must not make the outputs vary (hum)."""

    widens_if_unreachable = False  # bits that the user named may hum whatever else is widened

    def __init__(self, silence: Silence) -> None:
        self.silence = silence

    def shares(self, session: Session) -> np.ndarray:
        added = np.maximum(self.silence.hums(session) - self.silence.float_hums, 0)
        return _bounded(added / HUM_SHARE**2)

    probe = shares


class _PrecisionSearch:
    def __init__(self, quantizer: Quantizer, plan: Plan, demand: Demand, scratch: Path) -> None:
        self.quantizer, self.demand = quantizer, demand
        self.ladders = {part: quantizer.parts[part].ladder_from(plan[part]) for part in plan}
        # Each part can be switched to its exact format, even if the user has ruled that out.
        self.options = {
            part: list(dict.fromkeys([*ladder, type(ladder[0])()]))
            for part, ladder in self.ladders.items()
        }
        self.groups: dict[str, list[str]] = defaultdict(list)
        for part in plan:
            group = quantizer.parts[part].in_any_layer if len(plan) > MAX_SEARCHED_PARTS else part
            self.groups[group].append(part)
        self.top = {g: max(len(self.ladders[p]) for p in ps) - 1 for g, ps in self.groups.items()}
        manifest = write_native(quantizer.switchable(self.options), "search", scratch)
        self.engine = start(scratch, manifest, "native")
        self._alone: dict[tuple[str, int], np.ndarray] = {}

    def plan(self, levels: Levels) -> Plan:
        """The groups that `levels` leaves out are exact."""
        plan = {part: options[-1] for part, options in self.options.items()}
        for group, level in levels.items():
            plan |= {part: self.ladders[part][: level + 1][-1] for part in self.groups[group]}
        return plan

    def _session(self, levels: Levels) -> Session:
        """A session of the switchable engine that keeps its switches when it is reset."""
        session = self.engine.session()
        choices = [self.options[part].index(format) for part, format in self.plan(levels).items()]
        session.field(SWITCHES).view(np.float32)[:] = choices
        self.engine.initial_state[:] = session.state
        return session

    def measure(self, levels: Levels) -> np.ndarray:
        return self.demand.shares(self._session(levels))

    def alone(self, group: str, level: int) -> np.ndarray:
        """The shares that come from one group, with all others exact."""
        if (group, level) not in self._alone:
            is_exact = self.plan({group: level}) == self.plan({})
            shares = np.zeros(1) if is_exact else self.demand.probe(self._session({group: level}))
            self._alone[group, level] = shares
        return self._alone[group, level]

    def steps(self, levels: Levels) -> list[tuple[str, int]]:
        return [(g, at) for g, now in levels.items() for at in range(now + 1, self.top[g] + 1)]

    def improve(self, levels: Levels, measured: np.ndarray) -> Levels:
        """Widen what gains the most for its cost until the demand should be met."""

        def predicted(levels: Levels) -> np.ndarray:
            shares = [self.alone(*pair) for pair in levels.items()]
            return sum(shares, np.full_like(measured, 1e-20))

        correction = measured / predicted(levels)

        def excess(levels: Levels) -> float:
            return float(np.maximum(predicted(levels) * correction - 1, 0).sum())

        while excess(levels) > 0 and (steps := self.steps(levels)):
            group, level = max(
                steps,
                key=lambda step: (
                    (excess(levels) - excess(levels | dict([step])))
                    / (self._cost(*step) - self._cost(step[0], levels[step[0]]))
                ),
            )
            levels = levels | {group: level}
        return levels

    def trim(self, levels: Levels) -> Levels:
        """Take back each step that full runs show is not needed, the costliest first."""
        for group in sorted(levels, key=lambda g: self._cost(g, 0) - self._cost(g, levels[g])):
            lower = (levels | {group: level} for level in range(levels[group]))
            levels = next((x for x in lower if self.measure(x).max() <= 1), levels)
        return levels

    def _cost(self, group: str, level: int) -> float:
        """About the bytes read per event. A second row of inputs finds its weights in the cache."""
        cost = 0.0
        for part in self.groups[group]:
            format, values = self.ladders[part][: level + 1][-1], self.quantizer.parts[part].values
            if isinstance(format, MatrixFormat):
                cost += values * format.weight_bits / 8 * (1.5 if format.input_bits == 16 else 1)
            else:
                cost += values * format.bits / 8 * STATE_BYTE_COST
        return cost


def _bounded(shares: np.ndarray) -> np.ndarray:
    return np.fmin(shares, 1e12)  # an output that is not finite counts as very wrong
