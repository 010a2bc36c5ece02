"""`edgessm bench`: what an event costs on this machine."""

import sys
from os import PathLike
from time import perf_counter

import numpy as np

from edgessm.data import simulate
from edgessm.errors import EdgessmError
from edgessm.harness.latency import run_latency_us, step_latencies_us
from edgessm.harness.stream import Stream
from edgessm.runtime import load
from edgessm.signature import Record
from edgessm.targets.host import processor_name
from edgessm.targets.messages import Progress
from edgessm.targets.remote import Remote
from edgessm.workflows.remote_call import call_on

SIMULATED_EVENTS = 20_000


class Benchmark(Record):
    """Latencies are of `session.step` from Python, back to back, on simulated events."""

    backend: str
    path: str | None  # the native engine's instructions
    device: str
    precision: str
    events: int
    p50_us: float
    p95_us: float
    p99_us: float
    max_us: float
    run_us: float  # per event of `session.run`
    load_ms: float
    state_bytes: int


def bench(
    bundle: str | PathLike[str],
    *,
    backend: str = "native",
    seconds: float = 1.0,
    on: str | Remote | None = None,
    on_progress: Progress = lambda stage: None,
) -> Benchmark:
    """Time single steps, then long runs, for about `seconds` each, perhaps `on` a device."""
    if not 0 < seconds <= 3600:
        raise EdgessmError(f"--seconds {seconds}: pass a time of up to an hour.")
    if on is not None:
        return Benchmark(
            **call_on(on, "bench", bundle, on_progress, backend=backend, seconds=seconds)
        )
    started_s = perf_counter()
    engine = load(bundle, backend)
    load_ms = (perf_counter() - started_s) * 1e3

    events, timing = simulate(engine.signature, SIMULATED_EVENTS), engine.signature.timing
    bounded = bool(timing and timing.max_time is not None and not timing.restarts)
    stream = Stream.looping(events, engine.signature, len(events) if bounded else sys.maxsize)
    latencies_us = step_latencies_us(engine, stream, seconds)
    p50_us, p95_us, p99_us = np.percentile(latencies_us, [50, 95, 99])
    block_events = int(np.clip(seconds * 1e5 / p50_us, 16, 4096))
    return Benchmark(
        backend=backend,
        path=getattr(engine, "path", None),
        device=processor_name(),
        precision=engine.manifest.precision,
        events=len(latencies_us),
        p50_us=p50_us,
        p95_us=p95_us,
        p99_us=p99_us,
        max_us=latencies_us.max(),
        run_us=run_latency_us(engine, stream, seconds, block_events),
        load_ms=load_ms,
        state_bytes=engine.state_bytes,
    )
