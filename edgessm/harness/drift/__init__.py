"""`edgessm drift`: how an engine's error moves with the length of a session."""

import math
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from edgessm.bundle import open_bundle
from edgessm.bundle.manifest import Manifest, Outlook, OutputDetail
from edgessm.data import Columns, Events
from edgessm.errors import EdgessmError
from edgessm.harness.drift.measurement import DriftMeter, DriftSpan
from edgessm.harness.drift.verdict import first_break
from edgessm.harness.remote_call import call_on
from edgessm.harness.sweep import Job, Sent, Sweep
from edgessm.measure.stream import Stream, read_fitted, replayed, simulated
from edgessm.runtime import open_engine
from edgessm.runtime.native import NativeEngine
from edgessm.signature import Record
from edgessm.targets.board import processor_name
from edgessm.targets.messages import Progress
from edgessm.targets.remote import Remote
from edgessm.units import check_count

MIN_SESSION_EVENTS, SESSION_EVENTS = 100, 1_000_000
SIMULATED_EVENTS = 100_000

BudgetSource = Literal["option", "bundle", "default"]


class Drift(Record):
    """Errors are fractions, of the worst output. In JSON, one that is not finite is null."""

    events: int
    error: float | None  # None: an engine was its own reference, so nothing was compared
    error_last_tenth: float | None
    state_bytes: int
    passed: bool | None  # None: no verdict
    finite: bool
    first_break: int | None  # counting from 0
    rising: bool | None  # None: not compared, or the session is too short to tell
    budget: float
    budget_source: BudgetSource

    bundle: str
    family: str
    precision: str
    backend: str
    device: str
    reference: Literal["twin", "native"]  # a float32 bundle has only its own native engine
    float64_error: float | None  # of the reference, at export
    float64_events: int
    float32_state_bytes: int | None

    source: str
    simulated: bool
    representative: bool  # whether the events were real, or drawn from a summary of real ones
    source_events: int
    resample: int | None
    seed: int
    resets: bool  # whether each sequence started from a fresh state

    details: dict[str, OutputDetail]  # by output
    whole: DriftSpan
    last_tenth: DriftSpan
    bins: tuple[DriftSpan, ...]
    outlook: Outlook | None  # what the export predicted


def drift(
    bundle: str | PathLike[str],
    data: str | PathLike[str] | Events | None = None,
    *,
    events: int = SESSION_EVENTS,
    backend: str = "native",
    budget: float | None = None,
    resample: int | None = None,
    seed: int = 0,
    columns: Columns | None = None,
    on: str | Remote | None = None,
    on_progress: Progress = lambda stage: None,
) -> Drift:
    """Run a bundle beside its float twin for a session of `events`, in constant memory.

    `data` is looped, or drawn from in blocks of `resample` events. Without it, events are drawn
    from the bundle's summary; with neither, nothing passes. A broken budget raises nothing: see
    `passed`. `on` names a device to run on.
    """
    _check_numbers(events, budget, resample, seed)
    if on is not None:
        sent = None if data is None else read_fitted(data, open_bundle(Path(bundle)), columns)
        options = {"events": events, "backend": backend, "budget": budget, "resample": resample}
        result = call_on(on, "drift", bundle, on_progress, sent, seed=seed, **options)
        return Drift(**result | {"bundle": str(Path(bundle))})
    engine = open_engine(bundle, backend)
    manifest, check = engine.manifest, engine.manifest.check
    budget, budget_source = _choose_budget(manifest, budget)
    representative = data is not None or manifest.signature.summary is not None
    if not representative and manifest.signature.features and manifest.precision != "float32":
        raise EdgessmError(
            f"{bundle} has no summary of real events, and its error depends on the scale of its "
            "features. Pass an event file after it, or export it again with --data."
        )
    if data is None:
        source = simulated(manifest, SIMULATED_EVENTS, seed)
    else:
        source = read_fitted(data, manifest, columns)
    stream = _stream(source, manifest, events, resample, seed)
    decoder = engine if isinstance(engine, NativeEngine) else NativeEngine.open(engine.folder)
    twin = decoder.twin()

    meter = DriftMeter(decoder, twin, stream, budget)
    meter.run(engine, lambda done: on_progress(f"{done:,} of {events:,} events"))
    return Drift(
        **_findings(meter, budget, twin is not engine, representative),
        events=events,
        state_bytes=engine.state_bytes,
        budget=budget,
        budget_source=budget_source,
        bundle=str(Path(bundle)),
        family=manifest.family,
        precision=manifest.precision,
        backend=backend,
        device=processor_name(),
        reference="native" if twin is decoder else "twin",
        float64_error=check.float64_error if check else None,
        float64_events=check.float64_events if check else 0,
        float32_state_bytes=manifest.float32_state_bytes,
        source=Path(source.source).name,
        simulated=data is None,
        representative=representative,
        source_events=len(source),
        resample=resample,
        seed=seed,
        resets=bool(len(stream.resets)),
        outlook=manifest.outlook,
    )


def drift_sweep(
    bundles: Sequence[str | PathLike[str]],
    data: str | PathLike[str] | Events | None = None,
    *,
    columns: Columns | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    on_progress: Progress = lambda stage: None,
    **options: Any,
) -> list[Drift]:
    """`drift` with these `options` on each bundle, on local processes or a Dask `scheduler`."""
    sweep = Sweep(scheduler, workers)
    if options.get("on") is not None:
        if scheduler is not None:
            raise EdgessmError("Pass either --on or --scheduler.")
        sweep = Sweep(workers=workers or 1)  # a login at a time
    paths, jobs = list(map(Path, bundles)), []
    for path in paths:
        manifest = open_bundle(path)
        events = None if data is None else replace(read_fitted(data, manifest, columns), table=None)
        arguments = options | {"bundle": Sent(path), "data": events}
        jobs.append(Job(path.name, f"{__name__}:drift", arguments))
    results = zip(sweep.all(jobs, on_progress), paths, strict=True)
    return [result.model_copy(update={"bundle": str(path)}) for result, path in results]


def _findings(
    meter: DriftMeter, budget: float, compared: bool, representative: bool
) -> dict[str, Any]:
    """The measured fields of `Drift`. An engine that was its own reference has no errors."""
    whole, late = meter.whole(), meter.last_tenth()
    over_budget = max(whole.error, late.error) > budget
    broke_at = first_break(meter.overruns.values(), over_budget, late.start)
    spans = [x if compared else x.uncompared() for x in (whole, late, *meter.bins)]
    return {
        "error": whole.error if compared else None,
        "error_last_tenth": late.error if compared else None,
        "passed": False if broke_at is not None else (compared and representative) or None,
        "finite": math.isfinite(whole.error),
        "first_break": broke_at,
        "rising": meter.rising() if compared else None,
        "details": meter.errors.details() if compared else {},
        "whole": spans[0],
        "last_tenth": spans[1],
        "bins": spans[2:],
    }


def _check_numbers(events: int, budget: float | None, resample: int | None, seed: int) -> None:
    check_count("--events", events, MIN_SESSION_EVENTS)
    check_count("--seed", seed, 0, math.inf)
    if resample is not None:
        check_count("--resample", resample, 1)
    if budget is not None and not 0 < budget < 1:
        raise EdgessmError(f"--budget {budget}: pass a fraction such as 0.03.")


def _choose_budget(manifest: Manifest, asked: float | None) -> tuple[float, BudgetSource]:
    if asked is not None:
        return asked, "option"
    if manifest.budget is not None:
        return manifest.budget, "bundle"
    if manifest.default_budget is not None:
        return manifest.default_budget, "default"
    raise EdgessmError("This bundle records no error budget. Pass one, such as --budget 0.03.")


def _stream(
    source: Events, manifest: Manifest, length: int, resample: int | None, seed: int
) -> Stream:
    stream = replayed(source, manifest, length)
    if len(stream.resets) and resample:
        raise EdgessmError(
            "This model starts afresh at each sequence, and blocks would cut across them. "
            "Leave out --resample."
        )
    return replace(stream, block_events=resample, seed=seed)
