"""Running a bundle over an event file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from edgessm.data import Columns, Events, fit_to, read_events
from edgessm.data.formats.source import STANDARD_STREAM
from edgessm.data.reading import data_files
from edgessm.data.results import ResultLayout
from edgessm.data.writing import is_csv, write_table, writer_for
from edgessm.errors import DataError, EventError
from edgessm.files import is_among
from edgessm.live.settings import Live, Notice, Notify, print_notice
from edgessm.runtime import Engine, load
from edgessm.runtime.engine import Outputs
from edgessm.runtime.rows import joined, part_of
from edgessm.time_checks import doubt_about_alarms
from edgessm.workflows.recording import RecordedSequences, check_own_file, recording

CHUNK_VALUES = 2**22  # outputs held at once: 16 MiB


@dataclass(frozen=True)
class RunResult:
    events: int
    sequences: int
    unknown_events: int  # those with a type that the model did not see in training
    columns: list[str]
    table: pl.DataFrame | None  # the rows, unless they were written to `output`
    last_recorded: int | None = None  # the number of the last event in the evidence store


def run(
    bundle: str | PathLike[str],
    events: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    *,
    backend: str = "native",
    columns: Columns | None = None,
    evidence: str | PathLike[str] | None = None,
    retain_mib: float | None = None,
    max_replay: int | None = None,
    notify: Notify = print_notice,
) -> RunResult:
    """Step each sequence of `events` in a fresh session, giving one row of outputs per event.

    The rows go to `output`, where `-` is standard output. Without it they are in the result.
    """
    if output is not None:
        check_output(Path(output), Path(events), Path(bundle))
    check_own_file("--evidence", evidence, Path(bundle), [Path(events), Path(output or "-")])
    settings = Live(evidence=evidence, retain_mib=retain_mib, max_replay=max_replay)
    engine = load(Path(bundle), backend=backend)
    signature, engine.awaits_review = engine.signature, False  # the whole file gets one
    stream = read_events(events, (columns or Columns()).only_for(signature))
    stream = fit_to(stream, signature, on_doubt=lambda doubt: notify(Notice("note", doubt)))
    as_text = output is not None and is_csv(Path(output))
    layout = ResultLayout(stream, signature, engine.outputs, typed=not as_text)
    anomalies = [np.empty(0, np.float32)]

    def review(outputs: Outputs) -> None:
        anomalies.extend(outputs[x].ravel() for x in engine.manifest.meaning.having("anomaly"))

    with recording(engine, settings, columns, notify) as recorder:
        sequences = RecordedSequences(recorder, stream) if recorder else _Sequences(engine, stream)
        parts, table = _parts(sequences.run, stream, layout, review), None
        if output is None:
            table = pl.concat(parts)
        else:
            write_table(parts, Path(output))
    if doubt := doubt_about_alarms(np.concatenate(anomalies)):
        notify(Notice("note", f"{stream.source}: {doubt}"))
    return RunResult(
        len(stream),
        len(stream.bounds) - 1,
        layout.unknown_count,
        layout.columns,
        table,
        recorder.store.last if recorder else None,
    )


def check_output(output: Path, events: Path, bundle: Path) -> None:
    if output == STANDARD_STREAM:
        return
    writer_for(output)
    if output.resolve().is_relative_to(bundle.resolve()):
        raise DataError(f"{output} is inside the bundle. Write it elsewhere.")
    inputs = [Path("/dev/stdin")] if events == STANDARD_STREAM else data_files(events)
    if output.is_file() and is_among(output, inputs):
        raise DataError(f"{output} is the input. Choose another name for the output.")


class _Sequences:
    def __init__(self, engine: Engine, events: Events) -> None:
        self._session, self._inputs = engine.session(), events.inputs(engine.signature)

    def run(self, part: slice, is_start: bool) -> Outputs:
        if is_start:
            self._session.reset()
        return self._session.run(**part_of(self._inputs, part))


def _parts(
    run: Callable[[slice, bool], Outputs],
    events: Events,
    layout: ResultLayout,
    review: Callable[[Outputs], None],
) -> Iterator[pl.DataFrame]:
    """The result, a bounded number of values at a time, however long or short the sequences."""
    starts = set(events.bounds.tolist())
    chunk_rows = max(1, CHUNK_VALUES // layout.values_per_row)
    for first in range(0, len(events), chunk_rows):
        last = min(first + chunk_rows, len(events))
        inside = events.bounds[slice(*np.searchsorted(events.bounds, [first + 1, last]))]
        pieces = []
        for start, stop in pairwise([first, *inside.tolist(), last]):
            try:
                pieces.append(run(slice(start, stop), start in starts))
            except EventError as error:
                place = events.place(start + (error.index or 0))
                raise DataError(f"{place}: {error.reason}") from error
        review(outputs := joined(pieces))
        yield layout.rows(first, last, outputs)
