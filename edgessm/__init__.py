"""Checked, per-event step engines for trained state-space models."""

from importlib import import_module
from typing import Any

from edgessm.errors import EdgessmError
from edgessm.targets.packages import naming_missing_packages

# Imported on first use, so that running a bundle never loads torch.
# `__init__.pyi` has the same names for type checkers.
_HOMES = {
    "EvidenceStore": "edgessm.live.evidence.session",
    "Remote": "edgessm.targets.remote",
    "bench": "edgessm.workflows.bench",
    "bench_report": "edgessm.report.bench_page",
    "check_forgetting": "edgessm.workflows.forgetting",
    "compare": "edgessm.workflows.compare",
    "compare_report": "edgessm.report.compare_page",
    "convert": "edgessm.workflows.convert",
    "demo": "edgessm.workflows.demo",
    "deploy": "edgessm.workflows.deploy",
    "doctor": "edgessm.workflows.doctor",
    "drift": "edgessm.workflows.drift",
    "drift_report": "edgessm.report.drift_page",
    "drift_sweep": "edgessm.workflows.drift_sweep",
    "evaluate": "edgessm.workflows.evaluate",
    "explain": "edgessm.workflows.explain",
    "inspect": "edgessm.workflows.inspect",
    "load": "edgessm.runtime",
    "run": "edgessm.workflows.run",
    "run_live": "edgessm.workflows.run_live",
    "stress": "edgessm.workflows.stress",
    "stress_report": "edgessm.report.stress_page",
    "train": "edgessm.workflows.train",
    "tune": "edgessm.workflows.tune",
    "tune_report": "edgessm.report.tune_page",
    "verify": "edgessm.workflows.verify",
}

__all__ = ["EdgessmError"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'edgessm' has no attribute '{name}'")
    with naming_missing_packages():
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
