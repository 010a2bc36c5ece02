"""The loop of a live run: read, reorder, step, write, and now and then take a snapshot."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from threading import Event

import numpy as np

from edgessm.data import Columns
from edgessm.data.fitting import check_times
from edgessm.errors import DataError
from edgessm.live.batch import Batch
from edgessm.live.evidence.recorder import Recorder
from edgessm.live.following import FollowedFile
from edgessm.live.jumps import Undone
from edgessm.live.lines import Lines, LineSource
from edgessm.live.output import Output
from edgessm.live.reader import Reader
from edgessm.live.sessions import KeyedSessions
from edgessm.live.settings import Live, Notice, Notify
from edgessm.live.store import Checkpoint, Store
from edgessm.live.window import Window
from edgessm.runtime import Engine
from edgessm.runtime.engine import Outputs, width
from edgessm.runtime.streams import Fed

MAX_VALUES = 2**20  # outputs held at once
REPLAYED_AT_ONCE = 4096
SAMPLE_GAPS, MAX_SAMPLE = 100, 20_000


class Runner:
    def __init__(
        self, engine: Engine, store: Store, name: str, columns: Columns, live: Live, notify: Notify
    ) -> None:
        self._engine, self._store, self._live, self._notify = engine, store, live, notify
        self._sessions = KeyedSessions(engine, store, live.max_keys, live.max_jump)
        self._reader = Reader(name, engine.signature, columns, self._refuse)
        self.counts: Counter[str] = Counter()  # of this run: events, refused and overdue
        self.resumed = store.checkpoint()
        self._saved = self.resumed or Checkpoint(fingerprint=engine.manifest.fingerprint)
        self._events, self._judged = self._saved.events, self._saved.judged
        self._sample: Batch | None = None
        self._latest = math.nan if self._saved.latest is None else self._saved.latest
        self._latest_at_s = time.monotonic()
        self._reader.dated = self._saved.dated
        if self._saved.header:
            self._reader.use(self._saved.header)
        if self._saved.fingerprint != engine.manifest.fingerprint:
            self._warm_up()
        self._window = Window(live.reorder, self._reader.reread(self._saved.held, self._refuse))

    def run(
        self, source: LineSource, output: Output, recorder: Recorder | None, stop: Event
    ) -> None:
        """Until the input ends or `stop` is set."""
        self._source, self._output = source, output
        self._recorder = self._sessions.recorder = recorder
        if recorder and self._saved.recorded and isinstance(source, FollowedFile):
            recorder.resume(self._saved.recorded)
        self._snapshot()
        while not stop.is_set() and (lines := source.read()) is not None:
            self._take(lines)
            if self._changed and time.monotonic() - self._saved_at_s >= self._live.snapshot_seconds:
                self._snapshot()
        if not stop.is_set():
            self._reader.finish()
            self._judge()
        if not (stop.is_set() and self._live.state):
            self._answer(self._window.release(math.inf))
        self._snapshot()

    def _take(self, lines: Lines) -> None:
        self._changed |= bool(lines.texts)
        if batch := self._reader.read(lines):
            self._inspect(batch)
            self._latest, self._latest_at_s = batch.times[-1], time.monotonic()
            self._answer(self._window.admit(batch))
        now = self._latest if lines.texts else self._latest + self._quiet_time()
        if not lines.texts:
            self._answer(self._window.release(now))
        if self._live.overdue_gaps:
            self._report_overdue(now - self._live.reorder)

    def _quiet_time(self) -> float:
        """How long no event has come, in the model's unit if its length is known."""
        timing = self._engine.signature.timing
        unit_s = self._live.unit_seconds or (1 if timing and timing.unit == "s" else math.inf)
        return (time.monotonic() - self._latest_at_s) / unit_s

    def _answer(self, batch: Batch | None) -> None:
        for part in self._parts(batch):
            (outputs, refused), undone = self._step(part)
            if self._recorder:  # first, so that every row that was seen can be explained
                self._recorder.commit()
            self._report_undone(part, undone)
            for at, reason in refused.items():
                self._refuse(int(part.table.rows[at]), reason)
            if refused:
                taken = np.delete(np.arange(len(part)), list(refused))
                part, outputs = part.take(taken), {name: x[taken] for name, x in outputs.items()}
            if part:
                self._deliver(part, outputs)
            self._changed = True

    def _parts(self, batch: Batch | None) -> Iterator[Batch]:
        """Pieces whose outputs fit in memory."""
        if not batch:
            return
        size = max(1, MAX_VALUES // width(self._engine.outputs))
        for start in range(0, len(batch), size):
            yield batch.take(np.arange(start, min(start + size, len(batch))))

    def _deliver(self, batch: Batch, outputs: Outputs) -> None:
        assert self._reader.header
        self._output.write(batch, outputs, came_as_json=not self._reader.header.separator)
        if self._live.state and (kept := self._live.history):
            records = [text for _, text in batch.records()]
            self._store.remember(batch.keys.tolist(), records, self._events, kept)
        self._events += len(batch)
        self.counts["events"] += len(batch)

    def _step(self, batch: Batch) -> tuple[Fed, Undone]:
        def due(part: slice, outputs: Outputs) -> np.ndarray:
            return batch.times[part] + self._live.overdue_gaps * self._expected_gaps(outputs)

        watched = self._live.overdue_gaps and self._engine.signature.timing
        return self._sessions.feed(batch, due if watched else None)

    def _expected_gaps(self, outputs: Outputs) -> np.ndarray:
        """The model's forecast of the next gap, or else the typical gap of its training."""
        timing, forecast = self._engine.signature.timing, outputs.get("time_pred", np.zeros(1))
        assert timing
        forecast = forecast.reshape(len(forecast), -1)[:, 0].astype(np.float64)
        return np.where(forecast > 0, forecast, timing.typical_gap)

    def _report_undone(self, batch: Batch, undone: Undone) -> None:
        for at, given_up in undone.items():
            line, key = int(batch.table.rows[at]), batch.keys[at]
            message = (
                f"{self._reader.source}, line {line}: time {batch.times[at]:.15g} contradicts the "
                f"jump to {given_up:.15g}, so {repr(key) if key else 'the stream'} goes on from "
                "its state before that jump. Disregard its rows from the jump up to this line."
            )
            self._notify(Notice("undone", message, line, key))

    def _report_overdue(self, now: float) -> None:
        for key, due in self._sessions.pop_overdue(now):
            self.counts["overdue"] += 1
            self._changed = True
            who = repr(key) if key else "The stream"
            message = f"{who} is overdue: an event was due by {due:.15g}, and it is {now:.15g}."
            self._notify(Notice("overdue", message, key=key))

    def _inspect(self, batch: Batch) -> None:
        """Gather the first events, until they can show a wrong unit of time."""
        if (self._live.reorder or self._live.overdue) and np.isnan(batch.times[0]):
            raise DataError("--reorder and --overdue need times. Name them with --time-column.")
        if not self._judged:
            self._sample = sample = self._sample + batch if self._sample else batch
            if len(sample) - len(set(sample.keys)) >= SAMPLE_GAPS or len(sample) >= MAX_SAMPLE:
                self._judge()

    def _judge(self) -> None:
        if self._sample:
            if doubt := check_times(self._sample.as_events(), self._engine.signature):
                self._notify(Notice("note", doubt))
            self._sample, self._judged = None, True

    def _warm_up(self) -> None:
        """Another model's states mean nothing to this one, so rebuild them from the history."""
        self._store.drop_sessions()
        self._judged, replayed, skipped = False, 0, Counter[str]()
        for records in self._store.history(REPLAYED_AT_ONCE):
            for part in self._parts(self._reader.reread(records, lambda _, x: skipped.update([x]))):
                (_, refused), _ = self._step(part)
                skipped.update(refused.values())
                replayed += len(part) - len(refused)
        message = f"The bundle has changed, and warmed up on {replayed:,} recent events."
        if skipped:
            message += f" It refused {skipped.total():,}: {next(iter(skipped))}"
        if skipped and not replayed:
            raise DataError(f"{message} Pass another --state file to start afresh.")
        self._notify(Notice("note", message))

    def _snapshot(self) -> None:
        """Rows and evidence reach the disk first: a resumed run can drop them, not redo them."""
        if self._live.state:
            self._sessions.save()
            source, held = self._source, self._window.held
            checkpoint = Checkpoint(
                fingerprint=self._engine.manifest.fingerprint,
                events=self._events,
                header=self._reader.header,
                dated=self._reader.dated,
                latest=self._latest,
                judged=self._judged,
                position=source.position if isinstance(source, FollowedFile) else None,
                held=held.records() if held else [],
                written=self._output.sync(),
                recorded=self._recorder.sync() if self._recorder else None,
            )
            self._store.commit(checkpoint)
        self._changed, self._saved_at_s = False, time.monotonic()

    def _refuse(self, line: int, reason: str) -> None:
        self.counts["refused"] += 1
        self._notify(Notice("refused", f"{self._reader.source}, line {line}: {reason}", line))
