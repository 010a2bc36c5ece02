"""Recording the events of a run or of a Python session."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from edgessm.bundle.policy import Reason
from edgessm.data import Columns, Events
from edgessm.data.values import one_spelling, text
from edgessm.errors import DataError
from edgessm.live.evidence.recorder import Recorder
from edgessm.live.evidence.recovery import Rebuilt, budget, from_checkpoint, from_fresh
from edgessm.live.evidence.store import Originals
from edgessm.live.settings import Live, Notice, Notify
from edgessm.runtime import Engine, Session
from edgessm.runtime.engine import Outputs, split
from edgessm.runtime.inputs import Checked, check_values
from edgessm.runtime.rows import part_of

# What `--evidence` adds to a run, of a file or of a live stream.


OptionalPath = str | PathLike[str] | None


@contextmanager
def recording(
    engine: Engine, settings: Live, columns: Columns | None, notify: Notify
) -> Iterator[Recorder | None]:
    if settings.evidence is None:
        yield None
        return

    def report(key: str, rebuilt: Rebuilt, reason: Reason) -> None:
        if reason != Reason.PERIOD:  # that one is routine
            whose = f"The state of {key!r}" if key else "The state"
            notify(
                Notice("rebuilt", f"{whose} failed ({reason.label}), and was {rebuilt}.", key=key)
            )

    path = Path(settings.evidence)
    with closing(Recorder(path, engine, settings.retain_mib, settings.max_replay)) as recorder:
        recorder.on_rebuild = report
        recorder.time_factor = (columns or Columns()).only_for(engine.signature).time_factor
        yield recorder
        recorder.commit()


def check_own_file(
    option: str, path: OptionalPath, bundle: Path, streams: list[Path], state: OptionalPath = None
) -> None:
    """A database must be none of a run's other files."""
    if path is None:
        return
    place = Path(path).resolve()
    if place in map(Path.resolve, streams):
        raise DataError(f"{option} {path} is the input or the output. Give it a name of its own.")
    if state and place == Path(state).resolve():
        raise DataError(f"{option} {path} is the state file. Give it a name of its own.")
    if place.is_relative_to(bundle.resolve()):
        raise DataError(f"{option} {path} is inside the bundle. Keep it elsewhere.")


class RecordedSequences:
    """The sequences of a file, one after another, each under its key."""

    def __init__(self, recorder: Recorder, events: Events) -> None:
        assert events.table
        self._recorder, self._table, engine = recorder, events.table, recorder.store.engine
        self._streams, self._signature = engine.streams(1), engine.signature
        self._inputs = events.inputs(engine.signature)
        key = self._table.roles.get("sequence")
        self._keys = text(self._table, key[0]) if key else None

    def run(self, part: slice, is_start: bool) -> Outputs:
        key = "" if self._keys is None else one_spelling(self._keys[part.start])
        if is_start:
            self._streams.reset()
            self._recorder.keep(key, self._streams.states()[0])
        events = check_values(self._signature, part_of(self._inputs, part))
        table = self._table.take(np.arange(part.start, part.stop))
        given = Originals.of_table([key] * events.length, table)
        return self._recorder.run(self._streams, events.columns, given)


# Sessions that record as they step.


class EvidenceStore:
    """A file of the events that its sessions take. One thread at a time may use it.

    By default, the events of each call outlast a kill. With `commit_seconds`, a call commits only
    if the last commit was that long ago.
    """

    def __init__(
        self,
        engine: Engine,
        path: str | PathLike[str],
        *,
        retain_mib: float | None = None,
        max_replay: int | None = None,
        commit_seconds: float = 0.0,
    ) -> None:
        self.engine, self._commit_seconds = engine, commit_seconds
        self.recorder = Recorder(Path(path), engine, retain_mib, max_replay)
        self.recorder.on_rebuild = self._note_rebuild
        self._sessions = WeakValueDictionary[str, RecordingSession]()
        self._committed_at_s = -math.inf

    @property
    def events(self) -> int:
        """How many have been recorded, which is also the number of the last."""
        return self.recorder.store.last

    def session(self, key: str = "") -> "RecordingSession":
        """The key's stream, which goes on from its stored events."""
        if (session := self._sessions.get(str(key))) is None:
            session = self._sessions[str(key)] = RecordingSession(self, str(key))
        return session

    def commit(self, if_due: bool = False) -> None:
        if not if_due or time.monotonic() - self._committed_at_s >= self._commit_seconds:
            self.recorder.commit()
            self._committed_at_s = time.monotonic()

    def close(self) -> None:
        self.commit()
        self.recorder.close()

    def __enter__(self) -> "EvidenceStore":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _note_rebuild(self, key: str, rebuilt: Rebuilt, _: Reason) -> None:
        self._sessions[key].last_rebuild = rebuilt


class RecordingSession(Session):
    def __init__(self, evidence: EvidenceStore, key: str) -> None:
        super().__init__(evidence.engine)
        self.key, self._evidence, self._recorder = key, evidence, evidence.recorder
        self._streams, self._plain = self.engine.streams(1), self.engine.session()
        self.last_rebuild: Rebuilt | None = None
        self._columns: dict[str, Any] = {}  # of the call in hand, as they were given
        store, most = self._recorder.store, self._recorder.max_replay
        if store.checkpoint(key) or store.retrievable(key, 1):
            self._adopt(next(chain(from_checkpoint(store, key), from_fresh(store, key, most))))

    @property
    def state(self) -> np.ndarray:  # type: ignore[override]
        return self._streams.states()[0]

    @property
    def replay_budget(self) -> int:
        """How many events a rebuild from a fresh state could retrieve now."""
        most = self._recorder.max_replay
        return budget(self._recorder.store.retrievable(self.key, most).risks, most)

    def run(self, **columns: Any) -> Outputs:
        self._columns = columns
        return super().run(**columns)

    def reset(self, replay: bool = True) -> None:
        """Start from a fresh state, and with `replay`, take the latest stored events again."""
        store, most = self._recorder.store, self._recorder.max_replay
        forgotten = Rebuilt(self.engine.initial_state, 0, store.last, store.last)
        self._adopt(next(from_fresh(store, self.key, most)) if replay else forgotten)

    def _adopt(self, rebuilt: Rebuilt) -> None:
        self.state[:], self.last_rebuild = rebuilt.state, rebuilt
        self._recorder.keep(self.key, self.state, rebuilt)
        self._evidence.commit(if_due=True)

    def _run(self, events: Checked, rows: np.ndarray) -> None:
        given = Originals.of_call([self.key] * events.length, self._columns)
        try:
            outputs = self._recorder.run(self._streams, events.columns, given)
        finally:
            self._evidence.commit(if_due=True)
        for name, target in split(rows, self.engine.outputs).items():
            target[:] = outputs[name]

    def _clock(self) -> np.ndarray:
        return self._lent()._clock()  # a back end may have to mend it first

    def _peek(self, gap: float, row: np.ndarray) -> None:
        self._lent()._peek(gap, row)

    def _lent(self) -> Session:
        self._plain.state[:] = self.state
        return self._plain
