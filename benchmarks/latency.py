"""Time per event, from Python, of edgessm and of general runtimes on the same model in one run.

python benchmarks/latency.py [--families mhp mamba3] [--sizes 64 128] [--peers onnxruntime]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from peers import Peers, first_outputs

import edgessm
from edgessm.data import simulate
from edgessm.models import tasks
from edgessm.models.families import FAMILIES
from edgessm.models.imported import ReleasedHawkes
from edgessm.models.streaming import ModelSession
from edgessm.signature import Ids, Signature, Timing
from edgessm.targets.host import processor_name

TYPES = 22
LAYERS = 4
ROUNDS = 15
ROUND_SECONDS = 0.03
SIGNATURE = Signature(ids=Ids(name="type", count=TYPES), timing=Timing())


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
        parameter.add_(0.01 * torch.randn_like(parameter))
    return model.eval()


def engine_step(model, path, precision, backend):
    if not path.exists():
        edgessm.convert(model, path, precision=precision, budget=None, check_events=0)
    session = edgessm.load(path, backend).session()
    step, first = session.step, next(iter(session.engine.outputs))
    return lambda event: step(type=event[0], gap=event[1])[first]


def median_latencies_us(steps, events):
    """The contestants take turns, so that a busy moment slows them all alike."""
    rounds = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            count = int(np.clip(ROUND_SECONDS * 1e6 / latency_us(step, events[:8]), 8, len(events)))
            rounds[name].append(latency_us(step, events[:count]))
    return {name: statistics.median(times) for name, times in rounds.items()}


def latency_us(step, events):
    started_ns = time.perf_counter_ns()
    for event in events:
        step(event)
    return (time.perf_counter_ns() - started_ns) / len(events) / 1e3


def compare(family, d_model, peer_names, backends, folder):
    model = random_model(family, d_model)
    stream = simulate(SIGNATURE, 4097)
    columns = {"type": stream.columns["type"][1:], "gap": stream.gaps()}
    events = list(zip(*(x.tolist() for x in columns.values()), strict=True))
    steps = {
        f"edgessm {precision} {backend}": engine_step(model, folder / precision, precision, backend)
        for backend in backends
        for precision in ("int8", "float32")
    }
    peers = Peers(model, folder)
    steps |= {name: peers.build(name) for name in peer_names}

    expected, *_ = ModelSession(model).run(**{k: x[:64] for k, x in columns.items()}).values()
    errors = {
        name: np.std(first_outputs(step, events[:64]) - expected) / np.std(expected)
        for name, step in steps.items()
    }
    latencies = median_latencies_us(steps, events)
    ours = latencies["edgessm int8 native"]
    print(f"\n{family}, d_model {d_model}")
    for name, us in latencies.items():
        print(f"  {name:24} {us:9.2f} µs {us / ours:7.1f}x   error {errors[name]:.1e}", flush=True)


@torch.no_grad()
def main():
    families = ["mhp-released", *FAMILIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=families, default=families[:2])
    parser.add_argument("--sizes", nargs="+", type=int, default=[64, 128, 512])
    parser.add_argument("--peers", nargs="*", choices=Peers.NAMES, default=Peers.NAMES)
    parser.add_argument("--onnx", action="store_true", help="also time edgessm's ONNX graphs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{processor_name()}, one thread. Ratios are to edgessm int8 native.")
    for family in arguments.families:
        for d_model in arguments.sizes:
            with tempfile.TemporaryDirectory() as folder:
                backends = ["native", "onnx"] if arguments.onnx else ["native"]
                compare(family, d_model, arguments.peers, backends, Path(folder))


if __name__ == "__main__":
    main()
