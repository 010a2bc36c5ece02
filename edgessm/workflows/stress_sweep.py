"""The faults of a stress test, shared out among processes."""

from collections.abc import Sequence
from pathlib import Path

from edgessm.bundle.policy import Policy
from edgessm.harness.faults import faults_for
from edgessm.harness.stress import Outcome, Settings, StressTest
from edgessm.harness.trial import Trial
from edgessm.runtime.engine import Outputs
from edgessm.runtime.native import NativeEngine
from edgessm.targets.messages import Progress
from edgessm.workflows.sweep import Job, Sent, Sweep

Outcomes = dict[str, dict[str, Outcome]]  # by fault, then by policy


def inject_all(test: StressTest, bundle: Path, sweep: Sweep, on_progress: Progress) -> Outcomes:
    """Each fault has seeds of its own, so its outcomes do not depend on where it is injected."""
    names = [fault.name for fault in faults_for(test.trial.anatomy)]
    # Each job runs the clean stream again, so there are no more of them than can run at once.
    shares = len(names) if sweep.scheduler is not None else sweep.processes_for(len(names))
    if shares == 1:
        return _inject(test, names, on_progress)
    common = {"bundle": Sent(bundle), "policies": test.trial.policies, "clean": test.clean}
    common["settings"] = test.settings
    jobs = [
        Job(f"share {at + 1}", f"{__name__}:inject_afresh", common | {"names": names[at::shares]})
        for at in range(shares)
    ]
    return {name: x for share in sweep.all(jobs, on_progress) for name, x in share.items()}


def inject_afresh(
    bundle: str,
    policies: Sequence[Policy],
    clean: Outputs,
    settings: Settings,
    names: Sequence[str],
    on_progress: Progress,
) -> Outcomes:
    engine = NativeEngine.open(Path(bundle))
    test = StressTest(Trial(engine, policies), clean, settings)
    test.costs()  # which leaves each policy's state at each onset
    return _inject(test, names, on_progress)


def _inject(test: StressTest, names: Sequence[str], on_progress: Progress) -> Outcomes:
    outcomes = {}
    for fault in faults_for(test.trial.anatomy):
        if fault.name in names:
            on_progress(f"injecting: {fault.name}")
            outcomes[fault.name] = test.outcomes(fault)
    return outcomes
