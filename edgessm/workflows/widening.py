"""Finds the cheapest parts to give more bits, so that an engine meets its error budget.

One engine that can switch each part between its formats measures what each costs alone. Rounding
errors are close to independent, so their squares add up; a full run corrects that sum.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgessm.bundle.formats import MatrixFormat
from edgessm.bundle.manifest import in_any_layer
from edgessm.export.engine_files import write_native
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import Errors, run_chunk, track
from edgessm.quant import Plan, Quantizer
from edgessm.quant.rewriting import SWITCHES
from edgessm.runtime import Engine, Session, start

MOST_PARTS = 64  # beyond this, a part is widened in all layers at once
PROBE_SHARE = 1 / 16  # of the stream, for measuring one part
STATE_BYTE_COST = 32  # against a byte of weights, which all streams share

Levels = dict[str, int]  # for each group of parts, how many times it is widened


def widen(
    quantizer: Quantizer, plan: Plan, twin: Engine, stream: Stream, target: float, scratch: Path
) -> Plan:
    """A plan at least as wide as `plan`, whose error against `twin` is within `target`."""
    search = _Search(quantizer, plan, twin, stream, scratch)
    levels = dict.fromkeys(search.groups, 0)
    rounds = 0
    while search.steps(levels) and (measured := search.measure(levels)).max() > target**2:
        levels, rounds = search.improve(levels, measured, target**2), rounds + 1
    if rounds > 1:  # the short probes misjudged something, so some steps may have been in vain
        levels = search.trim(levels, target**2)
    return search.plan(levels)


class _Search:
    """All errors here are squared, with one entry per output."""

    def __init__(
        self, quantizer: Quantizer, plan: Plan, twin: Engine, stream: Stream, scratch: Path
    ) -> None:
        self.quantizer, self.twin, self.stream = quantizer, twin, stream
        self.ladders = {part: quantizer.parts[part].ladder_from(plan[part]) for part in plan}
        # Each part can be switched to its exact format, even if the user has ruled that out.
        self.options = {
            part: list(dict.fromkeys([*ladder, type(ladder[0])()]))
            for part, ladder in self.ladders.items()
        }
        self.groups: dict[str, list[str]] = defaultdict(list)
        for part in plan:
            group = in_any_layer(part) if len(plan) > MOST_PARTS else part
            self.groups[group].append(part)
        self.top = {g: max(len(self.ladders[p]) for p in ps) - 1 for g, ps in self.groups.items()}
        manifest = write_native(quantizer.switchable(self.options), "search", scratch)
        self.engine = start(scratch, manifest, "native")
        probe = replace(stream, length=max(int(stream.length * PROBE_SHARE), 32))
        self.probe = list(probe.chunks(probe.length))
        exact = twin.session()
        self.expected = [run_chunk(exact, chunk) for chunk in self.probe]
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
        runners = [self._session(levels)]
        (errors,) = track(self.twin.session(), runners, self.stream, self.twin.manifest)
        return _squared(list(errors.worst().values()))

    def alone(self, group: str, level: int) -> np.ndarray:
        if (group, level) not in self._alone:
            self._alone[group, level] = self._probe(group, level)
        return self._alone[group, level]

    def _probe(self, group: str, level: int) -> np.ndarray:
        if self.plan({group: level}) == self.plan({}):
            return _squared([0.0])
        session, errors = self._session({group: level}), Errors(self.twin.manifest.meaning)
        for chunk, expected in zip(self.probe, self.expected, strict=True):
            errors.add(run_chunk(session, chunk), expected, late_from=0)
        return _squared([meter.error for meter in errors.whole.values()])

    def steps(self, levels: Levels) -> list[tuple[str, int]]:
        return [(g, at) for g, now in levels.items() for at in range(now + 1, self.top[g] + 1)]

    def improve(self, levels: Levels, measured: np.ndarray, target: float) -> Levels:
        """Widen what gains the most for its cost until the target should be met."""

        def predicted(levels: Levels) -> np.ndarray:
            shares = [self.alone(*pair) for pair in levels.items()]
            return sum(shares, np.full_like(measured, 1e-20))

        correction = measured / predicted(levels)

        def excess(levels: Levels) -> float:
            return float(np.maximum(predicted(levels) * correction - target, 0).sum())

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

    def trim(self, levels: Levels, target: float) -> Levels:
        """Take back each step that full runs show is not needed, the dearest first."""
        for group in sorted(levels, key=lambda g: self._cost(g, 0) - self._cost(g, levels[g])):
            lower = (levels | {group: level} for level in range(levels[group]))
            levels = next((x for x in lower if self.measure(x).max() <= target), levels)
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


def _squared(errors: list[float]) -> np.ndarray:
    return np.minimum(errors, 1e3) ** 2  # an output that is not finite counts as very wrong
