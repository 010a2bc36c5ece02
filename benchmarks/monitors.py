"""What a reset policy adds to a step: python benchmarks/monitors.py PLAIN_BUNDLE BUNDLE...

The bundles take turns on the same events, and each counts by its best round.
"""

import sys
from time import thread_time_ns

import numpy as np

import edgessm
from edgessm.data import simulate
from edgessm.measure.latency import NativeStopwatch
from edgessm.measure.stream import Chunk

EVENTS, ROUNDS = 512, 150


def runners(engine, columns):
    """The same events through `_step` in a C loop, and through `session.step` from Python."""
    session, stopwatch = engine.session(), NativeStopwatch(engine)
    stopwatch.load(Chunk(0, columns, afresh=False))
    events = [{name: x[at].tolist() for name, x in columns.items()} for at in range(EVENTS)]

    def from_python():
        for event in events:
            session.step(**event)

    return stopwatch.time_ns, from_python


def main(bundles):
    engines = [edgessm.load(bundle) for bundle in bundles]
    columns = simulate(engines[0].signature, EVENTS).inputs(engines[0].signature)
    if "time" in columns:
        columns["gap"] = np.diff(columns.pop("time"), prepend=0.0)
    calls = [runners(engine, columns) for engine in engines]
    times_ns = np.empty((ROUNDS, len(engines), 2))
    for round, at, caller in np.ndindex(times_ns.shape):
        started_ns = thread_time_ns()
        calls[at][caller]()
        times_ns[round, at, caller] = thread_time_ns() - started_ns
    best_us = times_ns.min(axis=0) / EVENTS / 1e3
    for engine, (c, python), (c_share, python_share) in zip(
        engines, best_us, best_us / best_us[0] - 1, strict=True
    ):
        print(
            f"{engine.manifest.policy or 'never'!s:12} C {c:.2f} µs ({c_share:+.1%})  "
            f"Python {python:.2f} µs ({python_share:+.1%})  {engine.state_bytes:,} bytes"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
