"""Whether a live session forgets as its engine did at calibration."""

from typing import Any, Literal

import numpy as np

from edgessm.bundle.manifest import CLOCK, Manifest
from edgessm.bundle.policy import Forgetting
from edgessm.clock import Clock
from edgessm.errors import EdgessmError, EventError, StateError
from edgessm.harness.forgetting import PROBE_EVENTS, memory_ratio, probe_forgetting
from edgessm.runtime.engine import Outputs, Session
from edgessm.runtime.inputs import check_events
from edgessm.runtime.native import NativeEngine
from edgessm.signature import Record

MOST_PROBES = 8
MARKED_RATIO = 2.0


class Memory(Record):
    """Of one layer's recurrent tensor."""

    forgets: Literal["faster", "as calibrated", "slower"]
    ratio: float  # the length of its memory, over the calibrated one
    left: dict[int, float]  # the share of an event that is left, by its age in events


def check_forgetting(session: Session, **events: Any) -> dict[str, Memory]:
    """Probe copies of `session` on `events`, as for its next `run`. It is not touched itself."""
    engine = session.engine
    calibrated = _calibrated(engine.manifest)
    assert isinstance(engine, NativeEngine)  # no other runs a policy
    state = session.state.copy()
    if not engine.is_finite.after(state):
        raise StateError
    columns, spare = _checked(session, events)
    found = probe_forgetting(engine, state, columns, range(min(spare + 1, MOST_PROBES)))
    return {name: _memory(name, found, calibrated) for name in found.left}


def _calibrated(manifest: Manifest) -> Forgetting:
    limits = manifest.policy.limits if manifest.policy else None
    if not (limits and limits.forgetting):
        raise EdgessmError(
            "This bundle has no calibrated curve of forgetting. Export it with --data, and with "
            "--reset adaptive, rollback or standby."
        )
    return limits.forgetting


def _checked(session: Session, events: dict[str, Any]) -> tuple[Outputs, int]:
    """The events' columns, and how many more there are than one probe needs."""
    clock = Clock(*session.field(CLOCK).view(np.float64).tolist())
    checked = check_events(session.engine.signature, clock, events)
    if checked.length < PROBE_EVENTS:
        raise EventError(f"The probe needs {PROBE_EVENTS} events, and got {checked.length}.")
    contents = [x[:PROBE_EVENTS] for n, x in checked.columns.items() if n not in ("time", "gap")]
    if contents and all((x == x[0]).all() for x in contents):
        raise EventError("The probe swaps one event for another, so pass events that differ.")
    return checked.columns, checked.length - PROBE_EVENTS


def _memory(name: str, found: Forgetting, calibrated: Forgetting) -> Memory:
    ratio = float(memory_ratio(found.left[name], calibrated.left[name]))
    low, high = calibrated.usual[name]
    faster, slower = ratio < min(low, 1 / MARKED_RATIO), ratio > max(high, MARKED_RATIO)
    return Memory(
        forgets="faster" if faster else "slower" if slower else "as calibrated",
        ratio=ratio,
        left=dict(zip(found.ages, found.left[name], strict=True)),
    )
