"""Reset policies on any bundle, run by the same C that an export would put inside it."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgessm.bundle.manifest import C_PROJECT
from edgessm.bundle.policy import Policy
from edgessm.export.guard import SOURCES, write_guard
from edgessm.health.anatomy import READINGS, Anatomy
from edgessm.meaning import REPORT
from edgessm.runtime.engine import Outputs
from edgessm.runtime.native import NativeEngine, event_records
from edgessm.runtime.rows import aligned_bytes, length_of, split, width
from edgessm.targets.compiler import build_library

_DECLARATIONS = """
typedef struct { const void *model, *step, *decode, *initial; int lanes; } guarded;
void trial_reset(const guarded *, int, void *);
void trial_seal(const guarded *, int, void *);
void trial_run(const guarded *, int, void *, const void *, size_t, void *, void *, void *, size_t);
"""
_LANES = {"avx512": 16, "avx2": 8}


class Answers(NamedTuple):
    """A row per event."""

    outputs: Outputs  # NaN where the event got no answer
    action: np.ndarray
    reason: np.ndarray
    layers: np.ndarray
    readings: np.ndarray  # the change detector's, then each watched tensor's; if asked for


class Trial:
    """The model of a native engine, whatever its own policy, under each of `policies`."""

    def __init__(self, engine: NativeEngine, policies: Sequence[Policy]) -> None:
        self.engine, self.policies = engine, list(policies)
        self.anatomy = Anatomy(engine.manifest)
        self._ffi = type(engine.ffi)()
        self._ffi.cdef(_DECLARATIONS)
        self._library = self._build()
        step = "step_without_policy" if engine.manifest.policy else "step"
        decode = engine.function("decode") if engine.manifest.slots else self._ffi.NULL
        addresses = [engine.model, engine.function(step), decode]
        self._guarded = self._ffi.new(
            "guarded *",
            [
                *(self._ffi.cast("void *", address) for address in addresses),
                engine.pointer(engine.initial_state),
                _LANES.get(engine.path, 4),
            ],
        )

    def _build(self) -> Any:
        with tempfile.TemporaryDirectory() as project:
            sources, library = Path(project, "src"), Path(project, "trial.so")
            sources.mkdir()
            write_guard(self.anatomy, self.policies, sources)
            shutil.copy(SOURCES / "trial.c", sources)
            shutil.copy(self.engine.folder / C_PROJECT / "src/portable.h", sources)
            build_library(sources.parent, library)
            return self._ffi.dlopen(str(library))

    def start(self, policy: Policy) -> np.ndarray:
        """The state of a new stream. The model's bytes come first."""
        state = aligned_bytes(self.anatomy.state_bytes(policy))
        self._call("reset", policy, state)
        return state

    def seal(self, policy: Policy, state: np.ndarray) -> None:
        """Pass off a change to `state` as the model's own work, which no checksum can question."""
        self._call("seal", policy, state)

    def run(
        self, policy: Policy, state: np.ndarray, columns: Outputs, readings: bool = False
    ) -> Answers:
        """Advance `state`. An event that the engine refuses is passed over."""
        count, shapes = length_of(columns), self.anatomy.outputs
        records = event_records(self.engine.signature, columns, count)
        rows = np.zeros((count, width(shapes) + len(REPORT)), np.float32)
        statuses = np.empty(count, np.int32)
        read = np.empty((count * readings, 1 + READINGS * len(self.anatomy.watches)), np.float32)
        events = self.engine.pointer(records), records.itemsize
        results = [
            self.engine.pointer(x) if x.size else self._ffi.NULL for x in (rows, statuses, read)
        ]
        self._call("run", policy, state, *events, *results, count)
        action, reason, layers = rows[:, -len(REPORT) :].T.astype(np.int32)
        rows[statuses != 0] = np.nan
        return Answers(split(rows, shapes), action, reason, layers, read)

    def _call(self, name: str, policy: Policy, state: np.ndarray, *arguments: object) -> None:
        function, at = getattr(self._library, f"trial_{name}"), self.policies.index(policy)
        function(self._guarded, at, self.engine.pointer(state), *arguments)


def copy_of(state: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(len(state))
    copy[:] = state
    return copy
