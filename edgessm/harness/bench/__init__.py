"""`edgessm bench`: what an event costs on this machine."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, overload

from edgessm.bundle import open_bundle
from edgessm.data import Columns, Events
from edgessm.errors import CheckError, DataError, EdgessmError, StateError
from edgessm.harness.bench.benchmark import BenchmarkRunner, Footprint, StepLatency, Throughput
from edgessm.harness.bench.energy import Energy
from edgessm.harness.bench.pacing import Pace
from edgessm.harness.emulation import InstructionCount, count_instructions
from edgessm.harness.evaluate import evaluate
from edgessm.harness.remote_call import call_on
from edgessm.measure.latency import PythonStopwatch
from edgessm.measure.stream import read_fitted, replayed, simulated
from edgessm.runtime import Backend, Engine, open_engine
from edgessm.targets.board import power_mode, processor_name, temperature_c
from edgessm.targets.messages import Progress
from edgessm.targets.meters import NoMeterError, find_meter
from edgessm.targets.remote import Remote

SIMULATED_EVENTS = 20_000

BundlePath = str | PathLike[str]
Data = str | PathLike[str] | Events | None


class Benchmark(StepLatency):
    """The inherited latencies are those of `session.step` from Python."""

    native: StepLatency | None  # the same, timed in C
    rate_hz: float | None  # of the paced events, on average
    own_gaps: bool
    run_us: float  # per event of `session.run`
    throughput: tuple[Throughput, ...]
    load_ms: float
    memory: Footprint | None
    state_bytes: int
    energy: Energy | None
    not_measured: dict[str, str]  # why, and the remedy, by the name of a field that is None

    bundle: str
    precision: str
    backend: str
    threads: int = 1  # that shared each step
    path: str | None  # the native engine's instructions
    source: str | None  # None: the events were simulated
    device: str
    gpu: str | None
    power_mode: str | None
    temperature_before_c: float | None
    temperature_after_c: float | None


@contextmanager
def _explaining_overflow() -> Iterator[None]:
    """A refused event returns early, so its time would understate the latency."""
    try:
        yield
    except StateError:
        raise CheckError(
            "The engine's state stopped being finite, so its steps cannot be timed. Pass events "
            "like those that it was trained on; `edgessm drift` shows where it breaks."
        ) from None


@overload
def bench(
    bundle: BundlePath, data: Data = None, *, emulate: Literal[False] = False, **options: Any
) -> Benchmark: ...
@overload
def bench(
    bundle: BundlePath, data: Data = None, *, emulate: bool, **options: Any
) -> Benchmark | InstructionCount: ...
@_explaining_overflow()  # type: ignore[misc]  # the overloads do not repeat the options
def bench(
    bundle: BundlePath,
    data: Data = None,
    *,
    backend: str = "native",
    threads: int = 1,
    seconds: float = 1.0,
    rate: float | None = None,
    paced: bool = False,
    streams: Sequence[int] | None = None,
    meter: str = "auto",
    meter_log: str | PathLike[str] | None = None,
    columns: Columns | None = None,
    on: str | Remote | None = None,
    emulate: bool = False,
    on_progress: Progress = lambda stage: None,
) -> Benchmark | InstructionCount:
    """Measure latency, throughput, memory and energy on `data` or on simulated events.

    Steps from Python are timed for `seconds`, and the other parts in proportion. `rate` adds
    events that come so many times a second, and `paced` those that keep the stream's own gaps.
    With `on`, all this happens on that device, where `meter_log` then lies too.
    With `emulate`, nothing is timed: QEMU counts instructions on the bundle's Cortex-M.
    """
    check_seconds(seconds)
    events = None if data is None else read_fitted(data, open_bundle(Path(bundle)), columns)
    if emulate:
        is_default = (backend, threads, meter) == ("native", 1, "auto")
        if on or rate or paced or streams or meter_log or not is_default:
            raise EdgessmError("--emulate times nothing. Pass it only the bundle and its events.")
        return count_instructions(Path(bundle), events, on_progress)
    if on is not None:
        options: dict[str, Any] = {"backend": backend, "seconds": seconds, "rate": rate}
        options |= {"paced": paced, "streams": streams and list(streams), "meter": meter}
        options |= {"meter_log": meter_log and str(meter_log), "threads": threads}
        result = call_on(on, "bench", bundle, on_progress, events, **options)
        return Benchmark(**result | {"bundle": str(Path(bundle))})

    started_s = perf_counter()
    engine = open_engine(bundle, backend, threads)
    load_ms = (perf_counter() - started_s) * 1e3
    source = simulated(engine.manifest, SIMULATED_EVENTS) if events is None else events
    stream = replayed(source, engine.manifest, sys.maxsize)
    pace = Pace.choose(stream, engine.signature.timing, paced, rate)
    runner, sensor = BenchmarkRunner(engine, stream, seconds, pace, on_progress), None
    try:
        sensor = find_meter(Backend.parse(backend).processor, meter, meter_log, columns)
    except NoMeterError as error:
        runner.not_measured["energy"] = str(error)
    counts, before_c = runner.stream_counts(streams), temperature_c()
    return Benchmark(
        **dict(runner.timed(PythonStopwatch, "from Python", seconds)),
        native=runner.timed_in_c(),
        rate_hz=pace.rate_hz if pace else None,
        own_gaps=paced,
        run_us=runner.run_us(),
        throughput=tuple(map(runner.throughput, counts)),
        energy=runner.energy(sensor, _correct_per_event(engine, backend, events))
        if sensor
        else None,
        temperature_before_c=before_c,
        temperature_after_c=temperature_c(),
        load_ms=load_ms,
        memory=runner.memory(backend),
        state_bytes=engine.state_bytes,
        not_measured=runner.not_measured,
        bundle=str(Path(bundle)),
        precision=engine.manifest.precision,
        backend=backend,
        threads=engine.threads,
        path=getattr(engine, "path", None),
        source=None if events is None else Path(events.source).name,
        device=processor_name(),
        gpu=getattr(engine, "device", None),
        power_mode=power_mode(),
    )


def check_seconds(seconds: float) -> None:
    if not 0 < seconds <= 3600:
        raise EdgessmError(f"--seconds {seconds}: pass a time of up to an hour.")


def _correct_per_event(engine: Engine, backend: str, events: Events | None) -> float | None:
    """A classifier predicts once a sequence, a tagger at each event, others after the first."""
    if events is None:
        return None
    try:
        quality = evaluate(engine.folder, events, backend=backend, points=2)
    except DataError:  # the events hold nothing to predict
        return None
    accuracy = quality.accuracy if quality.type_accuracy is None else quality.type_accuracy
    classifies = quality.type_accuracy is None and "label" in events.columns
    predictions = quality.sequences if classifies else quality.events - quality.sequences
    if classifies and (engine.manifest.meaning.task == "tagger" or events.has_event_labels()):
        predictions = quality.events
    return None if accuracy is None else accuracy * predictions / quality.events
