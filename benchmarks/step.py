"""Three questions about the native int8 step, each as two contestants that take turns.

python benchmarks/step.py [python] [threads] [weights] [--families mhp mamba2] [--size 512]

python    what a call from Python adds to the C step, at d_model 64 by default
threads   two threads against one, and the CPU that the worker takes between slow events
weights   4-bit weights with block scales against 8-bit ones
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from latency import COLUMNS, EVENTS, engine_step, median_latencies_us, random_model, stepping

import edgessm
from edgessm.measure.latency import NativeStopwatch
from edgessm.measure.stream import Chunk
from edgessm.targets.board import processor_name

SLOW_EVENTS, SLOW_GAP_S = 30, 0.01


def bundle(folder, family, d_model, weight_bits=8):
    path = folder / f"{family}-{d_model}-{weight_bits}"
    if not path.exists():
        options = {"weight_bits": weight_bits, "budget": None, "check_events": 0}
        edgessm.convert(random_model(family, d_model), path, precision="int8", **options)
    return path


def stepping_in_c(engine, empty):
    """The loop of `edgessm bench`. An `empty` one only reads its clock."""
    stopwatch = NativeStopwatch(engine, empty)
    stopwatch.load(Chunk(0, COLUMNS, afresh=False))
    return lambda count: len(stopwatch.time_ns(slice(count)))


def python(folder, family, d_model):
    engine = edgessm.load(bundle(folder, family, d_model or 64))
    step = engine.session().step

    def dropping(count):
        for id, gap in EVENTS[:count]:
            step(type=id, gap=gap)
        return min(count, len(EVENTS))

    def keeping(count):
        return len([step(type=id, gap=gap) for id, gap in EVENTS[:count]])

    in_c = {"C": stepping_in_c(engine, False), "clock": stepping_in_c(engine, True)}
    us = median_latencies_us(in_c | {"dropping": dropping, "keeping": keeping})
    c_us = us["C"] - us["clock"]
    return (
        f"{c_us:.2f} µs in C. With {len(engine.outputs)} outputs Python adds "
        f"{us['dropping'] - c_us:.2f} µs, or {us['keeping'] - c_us:.2f} if they are all kept."
    )


def threads(folder, family, d_model):
    path = bundle(folder, family, d_model or 512)
    one, two = (engine_step(edgessm.load(path, threads=count)) for count in (1, 2))
    assert all(np.array_equal(one(event), two(event)) for event in EVENTS[:32])
    us = median_latencies_us({1: stepping(one, EVENTS), 2: stepping(two, EVENTS)})
    others_before_s, started_s = time.process_time() - time.thread_time(), time.perf_counter()
    for event in EVENTS[:SLOW_EVENTS]:
        two(event)
        time.sleep(SLOW_GAP_S)
    others_s = time.process_time() - time.thread_time() - others_before_s
    busy = others_s / (time.perf_counter() - started_s)
    return (
        f"{us[1]:.1f} µs on one thread, {us[2]:.1f} on two, {us[1] / us[2]:.2f}x. "
        f"At {1 / SLOW_GAP_S:.0f} events a second the worker takes {busy:.1%} of a core."
    )


def weights(folder, family, d_model):
    engines = {bits: edgessm.load(bundle(folder, family, d_model or 512, bits)) for bits in (8, 4)}
    us = median_latencies_us({n: stepping(engine_step(x), EVENTS) for n, x in engines.items()})
    return f"{us[8]:.1f} µs with 8-bit weights, {us[4]:.1f} with 4-bit ones, {us[8] / us[4]:.2f}x."


@torch.no_grad()
def main():
    questions = {question.__name__: question for question in (python, threads, weights)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("questions", nargs="*", default=list(questions))
    parser.add_argument("--families", nargs="+", default=["mhp", "mamba1", "mamba2", "s5"])
    parser.add_argument("--size", type=int, help="d_model")
    parser.add_argument("--keep", type=Path, help="a folder for the bundles, which are then reused")
    options = parser.parse_args()
    print(processor_name())
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.questions:
            for family in options.families:
                answer = questions[name](options.keep or Path(scratch), family, options.size)
                print(f"{family}: {answer}", flush=True)


if __name__ == "__main__":
    main()
