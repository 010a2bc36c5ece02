"""What 8 and 4 bits cost trained point processes: over a long session, and by way of rounding.

python benchmarks/low_bits.py MODELS DATA... [--events 10000000] [--table drift|rounding]

MODELS is a folder of `<family>_<name of the data>.pt`. A missing one is trained there.
"""

import argparse
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import edgessm
from edgessm.bundle.formats import StateFormat
from edgessm.export import write_native
from edgessm.measure.error import track
from edgessm.measure.stream import Stream
from edgessm.pipeline.check import check_stream
from edgessm.pipeline.load import load_source, step_graph
from edgessm.quant import Precision, Quantizer
from edgessm.runtime import start

FAMILIES = ["mhp", "amhp", "mamba3", "tides"]
PRECISIONS = ["int8", "int4"]
ROUNDINGS = ["nearest", "stochastic", "dither"]
ROUNDING_EVENTS = 100_000


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


class Scored:
    """A session that sums its `surprise`."""

    def __init__(self, bundle):
        self.session, self.nats = edgessm.load(bundle).session(), 0.0

    def run(self, **columns):
        outputs = self.session.run(**columns)
        self.nats += outputs["surprise"].sum(dtype="float64")
        return outputs


def drift_table(cases, length, folder):
    """What `edgessm drift` measures, with one run of the twin for both precisions."""
    row("model", "precision", "error", "last tenth", "nats lost", "state bytes", "of float32")
    for model, data in cases:
        bundles = [edgessm.convert(model, folder / p, precision=p, data=data) for p in PRECISIONS]
        twin, *engines = map(Scored, [bundles[0].path / "twin", *bundles])
        exact = twin.session.engine
        _, events = load_source(model, None, None, data, None)
        stream = Stream.looping(events, exact.signature, length)
        tracked = track(twin, engines, stream, exact.manifest)
        for bundle, engine, errors in zip(bundles, engines, tracked, strict=True):
            spans = (errors.whole(), errors.last_tenth())
            row(
                model.stem,
                bundle.manifest.precision,
                *(f"{max(span.values()):.2%}" for span in spans),
                f"{(engine.nats - twin.nats) / length:.5f}",
                f"{bundle.manifest.state_bytes:,}",
                f"1/{exact.state_bytes / bundle.manifest.state_bytes:.2f}",
            )


def state_only_errors(model, data, precisions):
    """The worst output's error when all but the recurrent state is float32, and the engines."""
    loaded, events = load_source(model, None, None, data, None)
    quantizer = Quantizer(graph := step_graph(loaded))
    exact, stream = quantizer.plan("float32"), check_stream(graph, events, ROUNDING_EVENTS, False)
    plans = [
        exact | {part: f for part, f in quantizer.plan(p).items() if isinstance(f, StateFormat)}
        for p in precisions
    ]
    with tempfile.TemporaryDirectory() as folder:
        twin, *engines = (
            start(path, write_native(quantizer.apply(plan), "model", path), "native")
            for at, plan in enumerate([exact, *plans])
            if (path := Path(folder, str(at)))
        )
        sessions = [engine.session() for engine in engines]
        errors = track(twin.session(), sessions, stream, twin.manifest)
    return [max(x.whole().values()) for x in errors], engines


def rounding_table(cases):
    precisions = [Precision(state_bits=b, rounding=r) for b in (8, 4) for r in ROUNDINGS]
    row("model", *(f"{p.state_bits}-bit {p.rounding}" for p in precisions))
    columns = []
    for model, data in cases:
        errors, _ = state_only_errors(model, data, precisions)
        row(model.stem, *(f"{x:.2%}" if math.isfinite(x) else "diverges" for x in errors))
        columns.append([min(x, 1) for x in errors])  # a diverged engine counts as 100%
    means = (math.prod(column) ** (1 / len(column)) for column in zip(*columns, strict=True))
    row("geometric mean", *(f"{x:.2%}" for x in means))


def buffering_table(cases):
    four = Precision(state_bits=4)
    precisions = [four, *(replace(four, round_every=k) for k in (4, 8)), Precision(state_bits=8)]
    row("model", "bits", "rounded every", "error", "state bytes")
    for model, data in cases:
        errors, engines = state_only_errors(model, data, precisions)
        for p, error, engine in zip(precisions, errors, engines, strict=True):
            row(model.stem, p.state_bits, p.round_every, f"{error:.2%}", f"{engine.state_bytes:,}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--families", nargs="+", default=FAMILIES)
    parser.add_argument("--table", choices=["drift", "rounding", "buffering"], default="drift")
    parser.add_argument("--events", type=int, default=10_000_000)
    arguments = parser.parse_args()
    cases = []
    for family in arguments.families:
        for data in arguments.data:
            model = arguments.models / f"{family}_{data.name.partition('.')[0]}.pt"
            if not model.exists():
                edgessm.train(family, data, model)
            cases.append((model, data))
    if arguments.table == "drift":
        with tempfile.TemporaryDirectory() as folder:
            drift_table(cases, arguments.events, Path(folder))
    else:
        {"rounding": rounding_table, "buffering": buffering_table}[arguments.table](cases)


if __name__ == "__main__":
    main()
