"""`edgessm stress`: which reset policy suits a bundle on a stream."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from edgessm.bundle import Manifest
from edgessm.bundle.policy import Forgetting, Limits, Policy
from edgessm.data import Columns, Events, simulate
from edgessm.errors import EdgessmError
from edgessm.harness.stress.faults import faults_for
from edgessm.harness.stress.injection import (
    NEVER,
    WARM_UP_EVENTS,
    FaultOutcome,
    PolicyCost,
    StressSettings,
    StressTest,
)
from edgessm.harness.stress.phase import PhaseRun, PhaseTest, find_rotors
from edgessm.harness.stress.policies import (
    calibrate_policy_set,
    helping,
    own_limits,
    parse_policy_set,
    pooled,
    recommend,
)
from edgessm.harness.sweep import Job, Sent, Sweep
from edgessm.measure.forgetting import probe_forgetting
from edgessm.measure.intervals import Estimate
from edgessm.measure.policies import MAX_CALIBRATION_EVENTS, MIN_CALIBRATION_EVENTS, PolicyRunner
from edgessm.measure.stream import Stream, read_fitted, replayed
from edgessm.runtime import Backend, open_engine
from edgessm.runtime.engine import Outputs
from edgessm.runtime.native import NativeEngine
from edgessm.runtime.rows import part_of
from edgessm.signature import Record
from edgessm.targets.board import processor_name
from edgessm.targets.messages import Progress
from edgessm.units import check_count

SIMULATED_EVENTS = 40_000
MIN_HORIZON = 512


class FaultResult(Record):
    description: str
    damages_state: bool  # so that a reset can repair it
    helped_by: tuple[str, ...]
    policies: dict[str, FaultOutcome]


class Stress(Record):
    """An event's error is in units of the output's spread, and counts as 1 at most."""

    recommended: str | None  # None: the features were simulated at an arbitrary scale
    state_fault_contamination: dict[str, Estimate]  # by policy, over the faults of the state
    costs: dict[str, PolicyCost]
    faults: dict[str, FaultResult]
    forgetting: Forgetting
    phase: dict[str, PhaseRun]  # by intervention; empty unless the model rotates

    bundle: str
    family: str
    precision: str
    backend: str = "native"
    device: str
    source: str
    simulated: bool
    representative: bool  # whether the events were real, or drawn from a summary of real ones
    calibration_events: int  # from the start of the source; 0 if the bundle brought its limits
    events: int  # tested on, after those
    limits: Limits
    seeds: int
    seed: int
    horizon: int
    tolerance: float
    events_per_fault: int


def stress(
    bundle: str | PathLike[str],
    data: str | PathLike[str] | Events | None = None,
    *,
    policies: Sequence[str] = (),
    backend: str = "native",
    seeds: int = 20,
    seed: int = 0,
    horizon: int = 1000,
    tolerance: float = 0.1,
    events_per_fault: int = 10_000,
    columns: Columns | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    on_progress: Progress = lambda stage: None,
) -> Stress:
    """Inject each fault at `seeds` places in a stream, and follow each policy for `horizon` events.

    Monitors are calibrated on the first half of `data` and tested on the rest, unless the bundle
    has limits of its own. The recommendation supposes one fault in `events_per_fault`.
    Every trial runs on `backend`; calibration and the probes of memory and phase run natively.
    The faults are shared among local `workers`, or those of a Dask `scheduler`.
    """
    settings = StressSettings(seeds, seed, horizon, tolerance)
    _check_numbers(settings, events_per_fault)
    if workers is None and scheduler is None and Backend.parse(backend).processor == "gpu":
        workers = 1  # several processes would only take turns on it
    sweep, engine = Sweep(scheduler, workers), NativeEngine.open(Path(bundle))
    computing = engine if backend == engine.backend else open_engine(bundle, backend)
    manifest = engine.manifest
    asked = parse_policy_set(policies, manifest)
    if data is None:
        source = simulate(manifest.signature, SIMULATED_EVENTS, seed)
    else:
        source = read_fitted(data, manifest, columns)
    early, clean = _split(source, manifest, settings)

    on_progress("calibrating")
    monitored, settled = calibrate_policy_set(asked, engine, early)
    on_progress("running the clean stream")
    test = StressTest(PolicyRunner(computing, settled), clean, settings)
    costs, faults = test.costs(), _inject_all(test, Path(bundle), backend, sweep, on_progress)
    on_progress("probing memory and phase")
    representative = data is not None or manifest.signature.summary is not None
    best = recommend((f.policies for f in faults.values()), costs, events_per_fault)
    return Stress(
        recommended=best if representative or not manifest.signature.features else None,
        state_fault_contamination=pooled(f.policies for f in faults.values() if f.damages_state),
        costs=costs,
        faults=faults,
        forgetting=probe_forgetting(engine, engine.initial_state, clean, test.onsets),
        phase=_phase_runs(engine, monitored, test),
        bundle=str(Path(bundle)),
        family=manifest.family,
        precision=manifest.precision,
        backend=backend,
        device=getattr(computing, "device", None) or processor_name(),
        source=Path(source.source).name,
        simulated=data is None,
        representative=representative,
        calibration_events=0 if own_limits(manifest) else early.length,
        events=test.length,
        limits=monitored.limits or Limits(),
        events_per_fault=events_per_fault,
        **vars(settings),
    )


def _check_numbers(settings: StressSettings, events_per_fault: int) -> None:
    check_count("--seeds", settings.seeds, 2)
    check_count("--seed", settings.seed, 0, np.inf)
    check_count("--horizon", settings.horizon, MIN_HORIZON)
    check_count("--events-per-fault", events_per_fault, 1)
    if not 0 < settings.tolerance < 1:
        raise EdgessmError(f"--tolerance {settings.tolerance}: pass a fraction such as 0.1.")


def _split(source: Events, manifest: Manifest, settings: StressSettings) -> tuple[Stream, Outputs]:
    """The events to calibrate on, and those to test on, with times in place of gaps."""
    stream = replayed(source, manifest, len(source))
    if len(stream.resets) or manifest.window or not manifest.slots:
        raise EdgessmError(
            "This model keeps no state from one sequence or window to the next, so there is no "
            "long session to stress. `edgessm drift` checks it."
        )
    calibrates = not own_limits(manifest)
    first = min(len(source) // 2, MAX_CALIBRATION_EVENTS) * calibrates
    needed = WARM_UP_EVENTS + settings.horizon + settings.seeds
    needed = 2 * max(needed, MIN_CALIBRATION_EVENTS) if calibrates else needed
    if len(source) < needed:
        raise EdgessmError(
            f"{source.source} has {len(source):,} events, and this test needs {needed:,}. "
            "Pass a longer stream, or none for a simulated one."
        )
    clean = part_of(stream.columns, np.s_[first : first + MAX_CALIBRATION_EVENTS])
    if timing := manifest.signature.timing:
        clean["time"] = (timing.origin or 0.0) + np.cumsum(clean.pop("gap"))
    return replace(stream, length=first or len(source)), clean


def _inject_all(
    test: StressTest, bundle: Path, backend: str, sweep: Sweep, on_progress: Progress
) -> dict[str, FaultResult]:
    """Each fault has seeds of its own, so its outcomes do not depend on where it is injected."""
    names = [fault.name for fault in faults_for(test.runner.layout)]
    # Each job repeats the clean run, so make no more jobs than can run at once.
    shares = len(names) if sweep.scheduler is not None else sweep.processes_for(len(names))
    if shares == 1:
        return _inject(test, names, on_progress)
    common = {"bundle": Sent(bundle), "policies": test.runner.policies, "clean": test.clean}
    common |= {"backend": backend, "settings": test.settings}
    parts = [common | {"names": names[n::shares]} for n in range(shares)]
    jobs = [Job(f"share {n}", f"{__name__}:inject_in_worker", x) for n, x in enumerate(parts, 1)]
    results = ChainMap(*sweep.all(jobs, on_progress))
    return {name: results[name] for name in names}


def inject_in_worker(
    bundle: str,
    backend: str,
    policies: Sequence[Policy],
    clean: Outputs,
    settings: StressSettings,
    names: Sequence[str],
    on_progress: Progress,
) -> dict[str, FaultResult]:
    runner = PolicyRunner(open_engine(bundle, backend), policies)
    return _inject(StressTest(runner, clean, settings), names, on_progress)


def _inject(
    test: StressTest, names: Sequence[str], on_progress: Progress
) -> dict[str, FaultResult]:
    results = {}
    for fault in faults_for(test.runner.layout):
        if fault.name in names:
            on_progress(f"injecting: {fault.name}")
            outcomes = test.outcomes(fault)
            results[fault.name] = FaultResult(
                description=fault.description,
                damages_state=fault.damage is not None,
                helped_by=tuple(helping(outcomes)),
                policies=outcomes,
            )
    return results


def _phase_runs(engine: NativeEngine, monitored: Policy, test: StressTest) -> dict[str, PhaseRun]:
    """These run on the float twin, whose state can be rotated exactly."""
    twin = engine.twin()
    rotors = find_rotors(engine.manifest, twin.manifest)
    if not rotors:
        return {}
    events = part_of(test.clean, np.s_[test.onsets[len(test.onsets) // 2] - WARM_UP_EVENTS :])
    phase_test = PhaseTest(PolicyRunner(twin, [NEVER, monitored]), monitored, rotors, events)
    return phase_test.runs(test.errors, test.settings.tolerance, test.settings.seed)
