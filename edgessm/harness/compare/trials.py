"""A trial is one model at one precision: exported, scored and timed. A row averages its seeds."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgessm.bundle.manifest import StoredFormat
from edgessm.data import Events
from edgessm.errors import CheckError, EventError, StateError
from edgessm.harness.bench.benchmark import BenchmarkRunner
from edgessm.harness.compare.assessment import Assessment, Measured, Slice, assess
from edgessm.harness.compare.entrants import Entrant
from edgessm.harness.drift import drift
from edgessm.harness.sweep import Job, Returned
from edgessm.measure.intervals import Mean
from edgessm.measure.latency import PythonStopwatch
from edgessm.measure.records import digest_of
from edgessm.measure.stream import replayed
from edgessm.runtime import open_engine
from edgessm.signature import Record
from edgessm.targets.messages import Progress
from edgessm.targets.meters import Meter
from edgessm.targets.packages import installed_version

_FORMAT = 2  # of the kept scores


class Scores(Record):
    """All of a trial that does not depend on the machine's speed."""

    assessment: Assessment
    drift: float | None  # None: a float32 engine on the native back end is the reference
    formats: tuple[StoredFormat, ...]  # those really used
    widened: int  # parts that got more bits to meet the budget


class Costs(Measured):
    always_listed = ("energy_j",)
    figures: dict[str, float]


class Run(Scores):
    """All that was measured of one trial."""

    source: str
    costs: Costs

    @property
    def figures(self) -> dict[str, float]:
        drift = {} if self.drift is None else {"drift": self.drift}
        return self.assessment.figures | drift | self.costs.figures


class MeanSlice(Record):
    lowest: float
    highest: float
    predictions: int  # of each seed
    figures: dict[str, Mean]


class ComparisonRow(Measured):
    always_listed = ("drift", "energy_j")
    name: str
    precision: str
    figures: dict[str, Mean]  # those that every seed has
    by_history: tuple[MeanSlice, ...]
    by_gap: tuple[MeanSlice, ...]
    runs: tuple[Run, ...]  # one for each seed

    @staticmethod
    def of(name: str, precision: str, runs: Sequence[Run]) -> "ComparisonRow":
        reasons = [part.not_measured for run in runs for part in (run.assessment, run.costs)]
        return ComparisonRow(
            name=name,
            precision=precision,
            figures=_means([run.figures for run in runs]),
            not_measured={figure: why for found in reasons for figure, why in found.items()},
            by_history=_mean_slices([run.assessment.by_history for run in runs]),
            by_gap=_mean_slices([run.assessment.by_gap for run in runs]),
            runs=tuple(runs),
        )


@dataclass(frozen=True)
class Trial:
    name: str  # of its row
    entrant: Entrant
    precision: str
    folder: Path  # for its work
    export_options: dict[str, Any]
    score_options: dict[str, Any]

    @staticmethod
    def within(root: Path, name: str, entrant: Entrant, precision: str, **options: Any) -> "Trial":
        """Its folder is named by all that its scores depend on."""
        facts = _FORMAT, installed_version("edgessm"), entrant.digest, entrant.signature, options
        folder = root / f"{digest_of(facts, *entrant.parts)}-{precision}"
        return Trial(name, entrant, precision, folder, options["export"], options["score"])

    @property
    def title(self) -> str:
        return f"{self.entrant.path} at {self.precision}"

    @property
    def bundle(self) -> Path:
        return Path(self.entrant.path) if self.entrant.manifest else self.folder / "model.edgessm"

    @property
    def scores_file(self) -> Path:
        return self.folder / "scores.json"

    def job(self) -> Job:
        calibration, scored = self.entrant.parts
        arguments = self.score_options | {"scored": scored}
        if self.entrant.manifest:
            return Job(self.title, f"{__name__}:score", arguments | self.entrant.files)
        export = self.entrant.files | self.export_options
        export |= {"precision": self.precision, "data": calibration}
        arguments |= {"bundle": Returned(self.bundle), "export": export}
        return Job(self.title, f"{__name__}:export_and_score", arguments)


def export_and_score(
    bundle: str, export: dict[str, Any], on_progress: Progress, **options: Any
) -> Scores:
    from edgessm.pipeline import convert  # which loads torch

    convert(bundle=bundle, on_progress=on_progress, **export)
    return score(bundle, on_progress=on_progress, **options)


def score(bundle: str, scored: Events, backend: str, events: int, on_progress: Progress) -> Scores:
    engine, error = open_engine(bundle, backend), None
    manifest = engine.manifest
    on_progress("scoring")
    try:
        assessment = assess(engine, scored)
    except EventError as refusal:
        raise CheckError(f"The engine refused an event. {refusal}") from None
    if manifest.precision != "float32" or backend != "native":
        on_progress(f"measuring drift over {events:,} events")
        error = drift(bundle, scored, events=events, backend=backend).error_last_tenth
    formats = tuple(dict.fromkeys(manifest.formats.values()))
    return Scores(
        assessment=assessment, drift=error, formats=formats, widened=len(manifest.widened)
    )


def costs(trial: Trial, backend: str, seconds: float, meter: Meter | None) -> Costs:
    """Latency, energy and state bytes, as `edgessm bench` measures them."""
    engine = open_engine(trial.bundle, backend)
    stream = replayed(trial.entrant.parts.scored, engine.manifest, sys.maxsize)
    runner = BenchmarkRunner(engine, stream, seconds, None, lambda stage: None)
    figures: dict[str, float] = {"state_bytes": engine.state_bytes}
    try:
        timed = runner.timed(PythonStopwatch, "from Python", seconds)
        energy = runner.energy(meter, None) if meter else None
    except StateError:  # a refused event returns early, so its time would understate the latency
        why = "Its state stopped being finite when the sequences were joined."
        return Costs(
            figures=figures, not_measured=dict.fromkeys(("p50_us", "p95_us", "energy_j"), why)
        )
    figures |= {"p50_us": timed.p50_us, "p95_us": timed.p95_us}
    if energy:
        figures["energy_j"] = energy.per_event_j.median
    failure = runner.not_measured.get("energy")
    return Costs(figures=figures, not_measured={"energy_j": failure} if failure else {})


def _means(seeds: Sequence[Mapping[str, float]]) -> dict[str, Mean]:
    shared = [name for name in seeds[0] if all(name in figures for figures in seeds)]
    return {name: Mean.over([figures[name] for figures in seeds]) for name in shared}


def _mean_slices(seeds: Sequence[Sequence[Slice]]) -> tuple[MeanSlice, ...]:
    return tuple(
        MeanSlice.model_validate(dict(same[0]) | {"figures": _means([x.figures for x in same])})
        for same in zip(*seeds, strict=False)
    )
