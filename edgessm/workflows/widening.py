"""Finds the cheapest parts to give more bits, so that an engine meets its error budget.

One engine that can switch each part between its formats measures what each costs alone. Rounding
errors are close to independent, so their squares add up; a full run corrects that sum.
"""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from edgessm.export.engine_files import write_native
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import Errors, run_chunk, track
from edgessm.quant import Format, MatrixFormat, Plan, Quantizer
from edgessm.quant.quantizer import SWITCHES
from edgessm.runtime import Engine, Session, start
from edgessm.runtime.engine import width

MOST_PARTS = 48  # beyond this, a part is widened in all layers at once
PROBE_SHARE = 1 / 16  # of the stream, for measuring one part
STATE_BYTE_COST = 32  # against a byte of weights, which all streams share

Levels = dict[str, int]  # for each group of parts, how many times it is widened


def widen(
    quantizer: Quantizer, plan: Plan, twin: Engine, stream: Stream, target: float, scratch: Path
) -> Plan:
    """A plan at least as wide as `plan`, whose error against `twin` is within `target`."""
    search = _Search(quantizer, plan, twin, stream, scratch)
    levels = dict.fromkeys(search.groups, 0)
    while search.steps(levels):
        measured = search.measure(levels)
        if measured.max() <= target**2:
            break
        levels = search.improve(levels, measured, target**2)
    return search.plan(levels)


def ladder(format: Format) -> list[Format]:
    wider = format.wider()
    return [format, *ladder(wider)] if wider else [format]


class _Search:
    """All errors here are squared, with one entry per output."""

    def __init__(
        self, quantizer: Quantizer, plan: Plan, twin: Engine, stream: Stream, scratch: Path
    ) -> None:
        self.quantizer, self.twin, self.stream = quantizer, twin, stream
        self.ladders = {part: ladder(format) for part, format in plan.items()}
        self.groups: dict[str, list[str]] = defaultdict(list)
        for part in plan:
            self.groups[re.sub(r"\.\d+\.", ".*.", part) if len(plan) > MOST_PARTS else part].append(
                part
            )
        self.top = {g: max(len(self.ladders[p]) for p in ps) - 1 for g, ps in self.groups.items()}
        manifest = write_native(quantizer.switchable(self.ladders), "search", scratch)
        self.engine = start(scratch, manifest, "native")
        probe = replace(stream, length=max(int(stream.length * PROBE_SHARE), 32))
        self.probe = list(probe.chunks(probe.length))
        exact = twin.session()
        self.expected = [run_chunk(exact, chunk) for chunk in self.probe]
        self.alone = cache(self._alone)

    def plan(self, levels: Levels) -> Plan:
        return {part: self.ladders[part][at] for part, at in self._rungs(levels).items()}

    def _rungs(self, levels: Levels) -> dict[str, int]:
        level_of = {part: levels[group] for group, parts in self.groups.items() for part in parts}
        return {part: min(level_of[part], len(rungs) - 1) for part, rungs in self.ladders.items()}

    def _session(self, levels: Levels) -> Session:
        """A session of the switchable engine that keeps its switches when it is reset."""
        field = next(f for f in self.engine.manifest.state if f.name == SWITCHES)
        switches = self.engine.initial_state[field.offset_bytes :][: field.size_bytes]
        switches.view(np.float32)[:] = list(self._rungs(levels).values())
        return self.engine.session()

    def measure(self, levels: Levels) -> np.ndarray:
        runners = [self._session(levels)]
        (errors,) = track(self.twin.session(), runners, self.stream, width(self.twin.outputs))
        return _squared(list(errors.worst().values()))

    def _alone(self, group: str, level: int) -> np.ndarray:
        session, errors = self._session(self.top | {group: level}), Errors()
        for chunk, expected in zip(self.probe, self.expected, strict=True):
            errors.add(run_chunk(session, chunk), expected, late_from=0)
        return _squared([meter.error for meter in errors.whole.values()])

    def _share(self, group: str, level: int) -> np.ndarray | float:
        return 0.0 if level == self.top[group] else self.alone(group, level)

    def steps(self, levels: Levels) -> list[tuple[str, int]]:
        return [(g, at) for g, now in levels.items() for at in range(now + 1, self.top[g] + 1)]

    def improve(self, levels: Levels, measured: np.ndarray, target: float) -> Levels:
        """Widen what gains the most for its cost until the target should be met."""

        def predicted(levels: Levels) -> np.ndarray:
            return sum(
                (self._share(*pair) for pair in levels.items()), np.full_like(measured, 1e-20)
            )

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

    def _cost(self, group: str, level: int) -> float:
        """Bytes read per event."""
        cost = 0.0
        for part in self.groups[group]:
            format = self.ladders[part][min(level, len(self.ladders[part]) - 1)]
            if isinstance(format, MatrixFormat):
                passes = 2 if format.input_bits == 16 else 1
                cost += self.quantizer.matrices[part].weights.size * format.weight_bits / 8 * passes
            else:
                values = self.quantizer.graph.slots[part].initial.size
                cost += values * format.bits / 8 * STATE_BYTE_COST
        return cost


def _squared(errors: list[float]) -> np.ndarray:
    return np.minimum(errors, 1e3) ** 2  # an output that is not finite counts as very wrong
