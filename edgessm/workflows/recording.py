"""What `--evidence` adds to a run, of a file or of a live stream."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path

import numpy as np

from edgessm.bundle.policy import Reason
from edgessm.data import Columns, Events
from edgessm.data.values import one_spelling, text
from edgessm.errors import DataError
from edgessm.live.evidence.originals import Originals
from edgessm.live.evidence.rebuilding import Rebuilt
from edgessm.live.evidence.recorder import Recorder
from edgessm.live.settings import Live, Notice, Notify
from edgessm.runtime import Engine
from edgessm.runtime.engine import Outputs
from edgessm.runtime.inputs import check_values
from edgessm.runtime.rows import part_of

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
