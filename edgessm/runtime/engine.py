"""What every back end offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from edgessm.bundle.manifest import CLOCK, INITIAL_STATE, Manifest, Shape
from edgessm.bundle.seal import pack_session, unpack_session
from edgessm.clock import Clock
from edgessm.errors import EdgessmError, EventError, PolicyError, StateError
from edgessm.meaning import REPORT
from edgessm.runtime.finite import FiniteTest
from edgessm.runtime.inputs import MIN_REVIEWED_EVENTS, Checked, check_events, check_gap, review

if TYPE_CHECKING:
    from edgessm.runtime.streams import Streams

Outputs = dict[str, np.ndarray]


class Engine(ABC):
    """A loaded bundle. Its sessions share its weights, and may run in different threads."""

    backend: ClassVar[str]
    runs_policies: ClassVar[bool] = False
    awaits_review = False  # whether its first long run should warn of a doubtful unit or stream

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        if manifest.policy and not self.runs_policies:
            raise PolicyError(
                f"The {self.backend} back end cannot run this bundle's reset policy, "
                f"{manifest.policy}. Use the native back end, or export without --reset."
            )
        self.folder = folder
        self.manifest = manifest
        self.signature = manifest.signature
        self.outputs = manifest.outputs["step"]  # the shape of each
        self.state_bytes = manifest.state_bytes  # all that one stream keeps
        self.initial_state = np.fromfile(folder / INITIAL_STATE, np.uint8)
        self.is_finite = FiniteTest(manifest)

    def session(self, saved: bytes | None = None) -> "Session":
        """A new stream, or the one that `Session.save` stored."""
        session = self._new_session()
        if saved is None:
            session.reset()
        else:
            state = unpack_session(self.manifest.fingerprint, saved, self.state_bytes)
            session.state[:] = np.frombuffer(state, np.uint8)
        return session

    def streams(self, count: int, *, reset: bool = True) -> "Streams":
        """`count` new streams. Without `reset`, one takes no memory until reset or loaded."""
        if not isinstance(count, int | np.integer) or count < 1:
            raise EdgessmError(f"streams({count!r}): pass a whole number from 1 up.")
        streams = self._new_streams(int(count))
        if reset:
            streams.reset()
        return streams

    @abstractmethod
    def _new_session(self) -> "Session": ...

    def _new_streams(self, count: int) -> "Streams":
        from edgessm.runtime.streams import Streams  # which builds on this module

        return Streams(self, count)

    def __repr__(self) -> str:
        return f"<{self.backend} engine of {self.folder}, {self.manifest.precision}>"


class Session(ABC):
    """One stream of events. A refused event raises `EventError` and changes nothing."""

    state: np.ndarray  # bytes, laid out as the manifest says

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def step(self, **event: Any) -> Outputs:
        """Take one event: `type`, `token` or `x`, and `time` or `gap`, as the model needs."""
        rows = self.run(**{name: None if x is None else [x] for name, x in event.items()})
        return {name: values[0, ...] for name, values in rows.items()}

    def run(self, **columns: Any) -> Outputs:
        """Take many events, or none if one is refused. Each output has a row per event."""
        clock = Clock(*self._clock().tolist())
        events = check_events(self.engine.signature, clock, columns)
        rows = np.empty((events.length, width(self.engine.outputs)), np.float32)
        if events.length:
            self._run(events, rows)
        outputs = {name: x.copy() for name, x in split(rows, self.engine.outputs).items()}
        if self.engine.awaits_review and events.length >= MIN_REVIEWED_EVENTS:
            self.engine.awaits_review = False
            review(self.engine.signature, events, self.engine.manifest.meaning.by_role(outputs))
        return outputs if events.unknown is None else outputs | {"unknown": events.unknown}

    def peek(self, gap: float) -> Outputs:
        """What the model expects `gap` after the last event. The state is not touched."""
        shapes, timing = self.engine.manifest.outputs.get("peek"), self.engine.signature.timing
        if shapes is None or timing is None:
            raise EventError("This model cannot look ahead, so it has no peek.")
        row = np.empty(width(shapes), np.float32)
        self._peek(check_gap(timing, gap), row)
        return split(row, shapes)

    def explain(self, outputs: Outputs) -> str:
        """What the reset policy did at the `step` that gave `outputs`, and why; else empty."""
        policy = self.engine.manifest.policy
        return policy.explain(*(float(outputs[name]) for name in REPORT)) if policy else ""

    def save(self) -> bytes:
        """The state, for `Engine.session` to resume on any back end or machine."""
        return pack_session(self.engine.manifest.fingerprint, self.state.tobytes())

    def reset(self) -> None:
        """Forget every event, and the time."""
        self.state[:] = self.engine.initial_state

    def __deepcopy__(self, memo: object = None) -> "Session":
        return self.engine.session(self.save())

    __copy__ = __deepcopy__

    def field(self, name: str) -> np.ndarray:
        """The bytes of one field of the manifest's `state`; none if there is no such field."""
        for field in self.engine.manifest.state:
            if field.name == name:
                return self.state[field.offset_bytes :][: field.size_bytes]
        return self.state[:0]

    def _fail_from(self, index: int, rows: np.ndarray) -> NoReturn:
        """Report that the state was not finite at event `index` of a run."""
        raise StateError(index if len(rows) > 1 else None, split(rows[:index], self.engine.outputs))

    def _check_after(self, rows: np.ndarray) -> None:
        """Outputs that are not finite are a fault only if the state is not finite either."""
        finite = np.isfinite(rows)
        if not finite.all() and not self.engine.is_finite.after(self.state):
            self._fail_from(int(finite.all(axis=1).argmin()), rows)

    def _clock(self) -> np.ndarray:
        return self.field(CLOCK).view(np.float64)

    @abstractmethod
    def _run(self, events: Checked, rows: np.ndarray) -> None:
        """Step through the events, writing the outputs of each side by side in its row."""

    @abstractmethod
    def _peek(self, gap: float, row: np.ndarray) -> None: ...


def width(shapes: Mapping[str, Shape]) -> int:
    return sum(map(math.prod, shapes.values()))


def split(rows: np.ndarray, shapes: Mapping[str, Shape]) -> Outputs:
    """Views of the outputs that lie side by side along the last axis."""
    outputs, start = {}, 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        outputs[name] = rows[..., start:stop].reshape((*rows.shape[:-1], *shape))
        start = stop
    return outputs


def aligned_bytes(count: int) -> np.ndarray:
    """Zeroed bytes that start on a cache line, with room for a C struct's trailing padding."""
    block = np.zeros(count + 72, np.uint8)
    return block[-block.ctypes.data % 64 :][:count]
