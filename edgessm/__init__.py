"""Checked, per-event step engines for trained state-space models."""

from importlib import import_module
from typing import Any

from edgessm.errors import EdgessmError

# Imported on first use, so that running a bundle never loads torch.
_HOMES = {
    "bench": "edgessm.workflows.bench",
    "convert": "edgessm.workflows.convert",
    "demo": "edgessm.workflows.demo",
    "evaluate": "edgessm.workflows.evaluate",
    "inspect": "edgessm.workflows.inspect",
    "load": "edgessm.runtime",
    "run": "edgessm.workflows.run",
    "train": "edgessm.workflows.train",
}

__all__ = ["EdgessmError"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'edgessm' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
