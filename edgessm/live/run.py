"""Running a bundle over a whole event file, or over audio."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from os import PathLike
from pathlib import Path
from threading import Event

import numpy as np
import polars as pl

from edgessm.data import Columns, Events, fit_to, read_events
from edgessm.data.formats.audio import has_audio_name, is_audio, open_audio, open_raw
from edgessm.data.formats.source import STANDARD_STREAM
from edgessm.data.reading import data_files, event_file
from edgessm.data.writing import ResultLayout, is_csv, write_table, writer_for
from edgessm.errors import DataError, EventError
from edgessm.files import is_among
from edgessm.live.audio import AudioRun
from edgessm.live.evidence.recording import RecordedSequences, recording
from edgessm.live.settings import LiveSettings, Notice, Notify, print_notice
from edgessm.runtime import Engine, open_engine
from edgessm.runtime.engine import Outputs
from edgessm.runtime.rows import answers, joined, part_of
from edgessm.time_checks import doubt_about_alarms

CHUNK_VALUES = 2**22  # outputs held at once: 16 MiB


@dataclass(frozen=True)
class RunResult:
    events: int
    sequences: int
    unknown_events: int  # those with a type that the model did not see in training
    columns: list[str]
    table: pl.DataFrame | None  # the rows, unless they were written to `output`
    last_recorded: int | None = None  # the number of the last event in the evidence store
    samples: int | None = None  # of each channel, if the output is audio


def run(
    bundle: str | PathLike[str],
    events: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    *,
    backend: str = "native",
    threads: int = 1,
    columns: Columns | None = None,
    evidence: str | PathLike[str] | None = None,
    retain_mib: float | None = None,
    max_replay: int | None = None,
    notify: Notify = print_notice,
    pcm: str | None = None,
    channels: int | None = None,
    stop: Event | None = None,
) -> RunResult:
    """Step each sequence of `events` in a fresh session, giving one row of outputs per event.

    The rows go to `output`, where `-` is standard output. Without it they are in the result.
    Audio may also give audio. With `pcm`, `events` holds raw samples of so many `channels`, which
    are answered as they come, until they end or `stop` is set.
    """
    if output is not None:
        check_output(Path(output), Path(events), Path(bundle))
    check_database("--evidence", evidence, Path(bundle), [Path(events), Path(output or "-")])
    settings = LiveSettings(evidence=evidence, retain_mib=retain_mib, max_replay=max_replay)
    engine, columns = open_engine(bundle, backend, threads), columns or Columns()
    file, stopped = event_file(Path(events), "test"), (stop or Event()).is_set
    if pcm or channels is not None:
        opened = open_raw(file, pcm, channels, columns.sample_rate, stopped)
    elif is_audio(file):
        opened = open_audio(file, stopped)
    else:
        return _run_table(engine, events, output, columns, settings, notify)
    if evidence:
        raise DataError("--evidence keeps the events of a table, and not audio.")
    with opened as audio:
        return _run_audio(AudioRun(engine, audio, columns, notify), output, is_raw=bool(pcm))


def _run_audio(job: AudioRun, output: str | PathLike[str] | None, is_raw: bool) -> RunResult:
    table = None
    if output is None:
        table = pl.concat(job.rows(typed=True))
    else:
        job.write(Path(output), is_raw)
    samples = None if job.columns else job.samples
    return RunResult(job.events * job.streams, job.streams, 0, job.columns, table, samples=samples)


def _run_table(
    engine: Engine,
    events: str | PathLike[str],
    output: str | PathLike[str] | None,
    columns: Columns,
    settings: LiveSettings,
    notify: Notify,
) -> RunResult:
    if output is not None and has_audio_name(Path(output)):
        raise DataError(f"{output} is audio, which needs audio in: WAV, FLAC, or raw with --pcm.")
    signature = engine.signature
    stream = read_events(events, columns.only_for(signature))
    stream = fit_to(stream, signature, on_doubt=lambda doubt: notify(Notice("note", doubt)))
    if doubt := engine.manifest.doubt_about_length(np.diff(stream.bounds).max()):
        notify(Notice("note", f"{stream.source}: {doubt}"))
    as_text = output is not None and is_csv(Path(output))
    meaning = engine.manifest.meaning
    layout = ResultLayout(stream, signature, engine.outputs, meaning, typed=not as_text)
    anomalies = [np.empty(0, np.float32)]

    def review(outputs: Outputs) -> None:
        anomalies.extend(outputs[x].ravel() for x in meaning.having("anomaly"))

    with recording(engine, settings, columns, notify) as recorder:
        sequences = RecordedSequences(recorder, stream) if recorder else _Sequences(engine, stream)
        answer = partial(_answers, sequences, stream, engine.delay)
        parts, table = _parts(answer, stream, layout, review), None
        if output is None:
            table = pl.concat(parts)
        else:
            write_table(parts, Path(output))
    if doubt := doubt_about_alarms(np.concatenate(anomalies)):
        notify(Notice("note", f"{stream.source}: {doubt}"))
    count, last = len(stream.bounds) - 1, recorder.store.last if recorder else None
    return RunResult(len(stream), count, layout.unknown_count, layout.columns, table, last)


def check_output(output: Path, events: Path, bundle: Path) -> None:
    if output == STANDARD_STREAM:
        return
    if output.is_dir() or not has_audio_name(output):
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

    def flush(self) -> Outputs:
        return self._session.flush()


def _answers(
    sequences: _Sequences | RecordedSequences, events: Events, delay: int, start: int, stop: int
) -> Outputs:
    """For events of one sequence. Each gets its own answer, though the model may look ahead."""
    at = int(np.searchsorted(events.bounds, start, side="right"))
    first, end = events.bounds[at - 1 : at + 1].tolist()

    def run(part: slice) -> Outputs:
        try:
            return sequences.run(slice(first + part.start, first + part.stop), not part.start)
        except EventError as error:
            place = events.place(first + part.start + (error.index or 0))
            raise DataError(f"{place}: {error.reason}") from error

    return answers(run, sequences.flush, delay, slice(start - first, stop - first), end - first)


def _parts(
    run: Callable[[int, int], Outputs],
    events: Events,
    layout: ResultLayout,
    review: Callable[[Outputs], None],
) -> Iterator[pl.DataFrame]:
    """The result, a bounded number of values at a time, however long or short the sequences."""
    chunk_rows = max(1, CHUNK_VALUES // layout.values_per_row)
    for first in range(0, len(events), chunk_rows):
        last = min(first + chunk_rows, len(events))
        inside = events.bounds[slice(*np.searchsorted(events.bounds, [first + 1, last]))]
        pieces = [run(*bounds) for bounds in pairwise([first, *inside.tolist(), last])]
        review(outputs := joined(pieces))
        yield layout.rows(first, last, outputs)


def check_database(
    option: str, path: str | PathLike[str] | None, bundle: Path, streams: list[Path]
) -> None:
    if path is None:
        return
    place = Path(path).resolve()
    if place in map(Path.resolve, streams):
        raise DataError(f"{option} {path} is the input or the output. Give it a name of its own.")
    if place.is_relative_to(bundle.resolve()):
        raise DataError(f"{option} {path} is inside the bundle. Keep it elsewhere.")
