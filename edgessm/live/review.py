"""Signs that a live stream is not what its model expects: a wrong key, or another unit of time."""

import math
from collections.abc import Callable

import numpy as np

from edgessm.data.fitting import check_times
from edgessm.data.keys import check_key
from edgessm.live.batch import Batch
from edgessm.live.settings import Notice, Notify
from edgessm.runtime import Engine
from edgessm.runtime.engine import Outputs
from edgessm.time_checks import (
    MIN_ALARM_EVENTS,
    MIN_QUIET_EVENTS,
    doubt_about_alarms,
    in_finer_unit,
)

SAMPLE_GAPS, MAX_SAMPLE = 100, 20_000
MIN_KEY_SAMPLE = 100


class Review:
    """What the first events prove ends the run. What later ones suggest is told once."""

    def __init__(self, engine: Engine, notify: Notify, is_judged: bool) -> None:
        self._signature, self._meaning = engine.signature, engine.manifest.meaning
        self._notify = notify
        self.is_judged = is_judged  # enough events have shown that the unit is right
        self._sample: Batch | None = None
        self._anomalies: np.ndarray | None = np.empty(0)  # None once they have been remarked on

    def admit(self, batch: Batch, latest: float, refuse: Callable[[int, str], object]) -> Batch:
        """The events whose times are not of the wrong size. `latest` is the last that was not."""
        wrong = {}
        if self._signature.timing and "time" in batch.inputs:
            wrong = in_finer_unit(self._signature, batch.times, latest)
        if len(wrong) == len(batch) and math.isnan(latest):
            check_times(batch.as_events(), self._signature)  # the whole stream is so
        for at, reason in wrong.items():
            remedy = "restart with --time-scale if all lines are now so"
            refuse(int(batch.table.rows[at]), f"time {batch.times[at]:.15g} {reason}, or {remedy}.")
        if wrong:
            batch = batch.take(np.delete(np.arange(len(batch)), list(wrong)))
        if batch and not self.is_judged:
            self._gather(batch)
        return batch

    def watch(self, outputs: Outputs) -> None:
        """Compare the share of alarms with that of training, one stretch of events at a time."""
        anomaly = self._meaning.by_role(outputs).get("anomaly")
        if anomaly is None or self._anomalies is None:
            return
        stretch = np.append(self._anomalies, anomaly)
        is_whole = len(stretch) >= 2 * MIN_QUIET_EVENTS  # first events of keys do not count
        is_due = is_whole or len(self._anomalies) < MIN_ALARM_EVENTS <= len(stretch)
        self._anomalies = np.empty(0) if is_whole else stretch
        if is_due and (doubt := doubt_about_alarms(stretch)):
            self._anomalies = None
            self._notify(Notice("note", doubt))

    def finish(self) -> None:
        """Judge what there is. A later run will judge again."""
        if self._sample:
            check_key(self._sample.table, self._signature)
            if doubt := check_times(self._sample.as_events(), self._signature):
                self._notify(Notice("note", doubt))
        self._sample = None

    def _gather(self, batch: Batch) -> None:
        self._sample = sample = self._sample + batch if self._sample else batch
        if len(sample) - len(set(sample.keys)) >= SAMPLE_GAPS or len(sample) >= MAX_SAMPLE:
            self.finish()
            self.is_judged = True
        elif len(sample) - len(batch) < MIN_KEY_SAMPLE <= len(sample):  # a counter gives no gaps
            check_key(sample.table, self._signature)
