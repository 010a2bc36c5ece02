"""Time per event, from Python, of edgessm and of general runtimes on the same model in one run.

python benchmarks/latency.py [--families mhp mamba3] [--sizes 64 128] [--peers onnxruntime]

With ATEN_CPU_CAPABILITY=avx2 in the environment, the engines and the peers keep to AVX2.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from peers import ONLY_AVX2, Peers, first_outputs

import edgessm
from edgessm.data import simulate
from edgessm.models import FAMILIES, tasks
from edgessm.models.base import SIGNALS, listening
from edgessm.models.imported import ReleasedHawkes
from edgessm.models.streaming import ModelSession
from edgessm.signature import Ids, Signature, Timing
from edgessm.targets.board import processor_name

TYPES = 22
LAYERS = 4
ROUNDS = 9
ROUND_SECONDS = 0.015
STREAMS = 256
SIGNATURE = Signature(ids=Ids(name="type", count=TYPES), timing=Timing())
STREAM = simulate(SIGNATURE, 4097)
COLUMNS = {"type": STREAM.columns["type"][1:], "gap": STREAM.gaps()}
EVENTS = list(zip(*(x.tolist() for x in COLUMNS.values()), strict=True))


def random_model(family, d_model):
    """A point process as `edgessm train` builds it, or the MHP of its authors' code."""
    torch.manual_seed(0)
    settings = {"d_model": d_model, "n_layers": LAYERS}
    if family == "mhp-released":
        config = FAMILIES["mhp"](**settings, form="released", final_norm=False)
        model = ReleasedHawkes(config, TYPES, Timing(), time_scale=1.0)
    else:
        spec = tasks.Spec(
            family=family, task="point-process", settings=settings, signature=SIGNATURE
        )
        model = tasks.build(spec)
    for parameter in model.parameters():  # as after training: no two layers share a constant
        parameter.add_(0.1 / d_model**0.5 * torch.randn_like(parameter))
    model.eval()
    if family == "hybrid":  # its gate opens for the default share of events
        with listening() as readings:
            ModelSession(model).run(**COLUMNS)
        model.backbone.calibrate(readings[SIGNALS][0])
    return model


def load(bundle):
    engine = edgessm.load(bundle)
    if ONLY_AVX2:
        engine.path = "avx2"
    return engine


def engine_step(engine):
    step, first = engine.session().step, next(iter(engine.outputs))
    return lambda event: step(type=event[0], gap=event[1])[first]


def stepping(step, events):
    """A contestant takes a number of events, and says how many it took."""

    def contestant(count):
        for event in events[:count]:
            step(event)
        return min(count, len(events))

    return contestant


def in_one_call(call, events=STREAMS):
    def contestant(count):
        call(**{name: x[:events] for name, x in COLUMNS.items()})
        return events

    return contestant


def reading(size_bytes):
    """The least that a step can take: one pass over as many bytes, in NumPy's vector code."""
    words = np.ones(size_bytes // 4, np.float32)
    empty = stepping(lambda _: words[:1].max(), range(4096))
    return {"read": stepping(lambda _: words.max(), range(4096)), "no read": empty}


def median_latencies_us(contestants):
    """They take turns, so that a busy moment slows them all alike. Each warms the cache first."""
    rounds = {name: [] for name in contestants}
    for _ in range(ROUNDS):
        for name, contestant in contestants.items():
            count = max(int(ROUND_SECONDS * 1e6 / latency_us(contestant, 8)), 8)
            rounds[name].append(latency_us(contestant, count))
    return {name: statistics.median(times) for name, times in rounds.items()}


def latency_us(contestant, count):
    started_ns = time.perf_counter_ns()
    taken = contestant(count)
    return (time.perf_counter_ns() - started_ns) / taken / 1e3


def measure(family, d_model, peer_names, folder, peers_folder):
    model = random_model(family, d_model)
    for precision in ("int8", "int4"):
        edgessm.convert(model, folder / precision, precision=precision, budget=None, check_events=0)
    paths = {"int8": folder / "int8", "int4": folder / "int4", "float32": folder / "int8/twin"}
    steps = {name: engine_step(load(path)) for name, path in paths.items()}
    peers = Peers(model, peers_folder)
    for name in peer_names:
        try:
            steps[name] = peers.build(name)
        except Exception as failure:  # IREE's compiler fails on attention
            print(f"{name} cannot run {family}: {str(failure).splitlines()[0]}")

    expected, *_ = ModelSession(model).run(**{k: x[:32] for k, x in COLUMNS.items()}).values()
    for name, step in steps.items():  # everyone must be running the same model
        error = np.std(first_outputs(step, EVENTS[:32]) - expected) / np.std(expected)
        if not error < (0.5 if "int" in name else 1e-3):
            assert name in peer_names, (name, error)
            print(f"{name} is {error:.1%} off on {family}, and is timed all the same.")

    engine = load(paths["int8"])
    contestants = {name: stepping(step, EVENTS) for name, step in steps.items()}
    contestants["run"] = in_one_call(engine.session().run)
    contestants["streams"] = in_one_call(engine.streams(STREAMS).step)
    for name in ("int8", "float32"):  # the graph alone, as the peers' are timed
        graph = edgessm.load(paths[name], "onnx").session()
        contestants[f"our ONNX {name}"] = in_one_call(graph.run, 32)
    size_bytes = (paths["int8"] / "c/weights.bin").stat().st_size + engine.state_bytes
    return median_latencies_us(contestants | reading(size_bytes))


def row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def figures(us, peer_names):
    """Times in µs, then ratios."""
    peers = {name: us[name] for name in peer_names if name in us}
    exact_peers = [peers[name] for name in peers if "int8" not in name]
    times = {name: us[name] for name in us if "read" not in name and name not in peers}
    times |= {name: peers.get(name, np.nan) for name in peer_names}
    return times, {
        "fastest peer / int8": min(peers.values()) / us["int8"],
        "fastest float32 peer / float32": min(exact_peers, default=np.nan) / us["float32"],
        "int8 / reading its bytes": us["int8"] / (us["read"] - us["no read"]),
    }


@torch.no_grad()
def main():
    families = ["mhp-released", *FAMILIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    parser.add_argument("--sizes", nargs="+", type=int, default=[64, 100, 128, 512])
    parser.add_argument("--peers", nargs="+", choices=Peers.NAMES, default=Peers.NAMES)
    parser.add_argument("--keep", type=Path, help="a folder for the peers' slow builds")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{processor_name()}, one thread, µs per event.")
    for d_model in arguments.sizes:
        ratios = []
        for family in arguments.families:
            with tempfile.TemporaryDirectory() as folder:
                kept = (arguments.keep or Path(folder)) / f"{family}-{d_model}"
                kept.mkdir(parents=True, exist_ok=True)
                us = measure(family, d_model, arguments.peers, Path(folder), kept)
            times, shares = figures(us, arguments.peers)
            if not ratios:
                row([f"d_model {d_model}", *times, *shares])
            ratios.append(list(shares.values()))
            row([family, *(f"{x:.1f}" for x in times.values()), *(f"{x:.1f}x" for x in ratios[-1])])
        means = np.exp(np.log(ratios).mean(axis=0))
        row(["geometric mean", *[""] * len(times), *(f"{x:.1f}x" for x in means)])


if __name__ == "__main__":
    main()
