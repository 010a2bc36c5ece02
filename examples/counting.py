"""Counting with Mamba-3: by damping regime, under phase interventions, and by angle width.

python examples/counting.py

A model reads random bits, and says after each how many ones it has seen, modulo 2 or 3.
"""

import math
from collections import defaultdict
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from experiment import Results, as_events, export, options, run_each

import edgessm
import edgessm.nn
from edgessm.data import Splits
from edgessm.harness.stress.phase import INTERVENTIONS, RISING_NOISE, UNTOUCHED, intervene
from edgessm.report.tables import print_table, say

TASKS = {"parity": 2, "modulo 3": 3}
DAMPINGS = ("underdamped", "critical", "overdamped")
SIZES = {"d_model": 32, "n_layers": 1, "d_state": 16, "expand": 1, "headdim": 4}
SIZES |= {"rope_fraction": 1, "a_activation": "softplus"}
# Lengths, steps and learning rates. A wrong angle costs more the longer the sequence is.
CURRICULUM = [(4, 100, 1e-2), (8, 300, 1e-2), (16, 150, 5e-3)]
CURRICULUM += [(32, 150, 3e-3), (80, 150, 1e-3), (160, 200, 5e-4)]
TRAINED_LENGTH, TEST_LENGTH = 160, 224
BATCH_EVENTS, DEV_SEQUENCES, TEST_SEQUENCES, INTERVENED_SEQUENCES = 320, 32, 512, 32

ANGLES = {"float32": {}, "float32, unwrapped": {"angle_form": "unwrapped"}} | {
    f"{bits} bits, {form}": {"angle_bits": bits, "angle_form": form}
    for form in ("accumulated", "stored")
    for bits in (16, 8, 4)
}
LONGEST, CHUNK_EVENTS, LONG_STREAMS = 10**8, 50_000, 3


class ExactCounter(torch.nn.Module):
    """A third of a turn for each one, and no decay, so that only the angle's format can fail."""

    def __init__(self):
        super().__init__()
        self.turns = torch.nn.Embedding.from_pretrained(torch.tensor([[0.0], [1 / 3]]))
        self.phase = edgessm.nn.Phase()

    def forward(self, token):
        return {"y": torch.cos(math.tau * (self.phase(self.turns(token)) - torch.arange(3) / 3))}


def draw(modulus, sequences, length, rng):
    """Bits, and the count after each."""
    bits = rng.integers(2, size=(sequences, length), dtype=np.int32)
    return bits, bits.cumsum(axis=1) % modulus


def draw_events(modulus, sequences, length, rng):
    bits, counts = draw(modulus, sequences, length, rng)
    return as_events(token=bits, y=np.eye(modulus, dtype=np.float32)[counts])


def train(modulus, damping, seed, path):
    """Each stage of the curriculum fine-tunes the one before. Gives the last, and its events."""
    rng, trained = np.random.default_rng(1 + seed), None
    for length, steps, learning_rate in CURRICULUM:
        sizes = (steps * BATCH_EVENTS // length, DEV_SEQUENCES, DEV_SEQUENCES)
        splits = Splits(*(draw_events(modulus, size, length, rng) for size in sizes))
        settings = {"epochs": 1, "batch_events": BATCH_EVENTS, "window": length}
        settings |= {"learning_rate": learning_rate, "weight_decay": 0}
        settings |= {} if trained else SIZES | {"damping": damping}
        output, init = path.with_stem(f"{path.stem}-{length}"), trained and trained.path
        trained = edgessm.train("mamba3", splits, output, init=init, settings=settings, seed=seed)
    return trained, splits.train


def add_accuracies(results, row, modulus, bundles):
    bits, counts = draw(modulus, TEST_SEQUENCES, TEST_LENGTH, np.random.default_rng(0))
    for precision, bundle in bundles.items():
        right = run_each(bundle, token=bits)["y"].argmax(axis=-1) == counts
        results.add(row, precision, right[:, TRAINED_LENGTH:].mean())


def by_damping(seeds, folder):
    """Gives each task's rotating model with the best loss on dev."""
    title = f"Accuracy on events {TRAINED_LENGTH + 1} to {TEST_LENGTH}"
    results, rotating = Results(title, "task", "damping", "formats"), defaultdict(list)
    for (task, modulus), damping, seed in product(TASKS.items(), DAMPINGS, range(seeds)):
        trained, events = train(modulus, damping, seed, folder / f"{damping}-{modulus}-{seed}.pt")
        as_asked = export(trained.path, events, folder)
        add_accuracies(results, (task, damping, "as asked"), modulus, as_asked)
        if damping == "underdamped":
            widened = export(trained.path, events, folder, budget="default")
            add_accuracies(results, (task, damping, "widened"), modulus, widened)
            rotating[task].append(trained)
    results.show()
    return {task: min(runs, key=lambda run: run.dev_loss).path for task, runs in rotating.items()}


def by_intervention(models):
    interventions = {"none": UNTOUCHED} | INTERVENTIONS
    del interventions[RISING_NOISE]
    rows = []
    for task, model in models.items():
        engine = edgessm.load(edgessm.convert(model, model.with_suffix(".float32"), check_events=0))
        rng = np.random.default_rng(0)
        bits, counts = draw(TASKS[task], INTERVENED_SEQUENCES, TEST_LENGTH, rng)
        for name, intervention in interventions.items():
            runs = [intervene(engine, intervention, {"token": x}, n) for n, x in enumerate(bits)]
            right = np.array([outputs["y"].argmax(axis=-1) for outputs, _ in runs]) == counts
            norm = np.mean([norms[-1] for _, norms in runs])
            rows.append([task, name, f"{right[:, TRAINED_LENGTH:].mean():.1%}", f"{norm:.3g}"])
    say("\nPhase interventions on float32 engines; a side is the one that loses its rotation")
    print_table(["task", "intervention", "accuracy", "last state's RMS"], rows)


def first_miscount(engine, modulus, rng):
    """The position of the first wrong answer in an endless stream."""
    session, count = engine.session(), 0
    for start in range(0, LONGEST, CHUNK_EVENTS):
        (bits,), (counts,) = draw(modulus, 1, CHUNK_EVENTS, rng)
        counts = (count + counts) % modulus
        wrong = session.run(token=bits)["y"].argmax(axis=-1) != counts
        if wrong.any():
            return start + wrong.argmax() + 1
        count = counts[-1]
    return math.inf


def counts_until(model, modulus, angle, bundle):
    engine = edgessm.load(edgessm.convert(model, bundle, budget=None, check_events=0, **angle))
    streams = map(np.random.default_rng, range(LONG_STREAMS))
    median = np.median([first_miscount(engine, modulus, rng) for rng in streams])
    return f"{median:,.0f}" if median <= LONGEST else f"over {LONGEST:,}"


def by_angle_width(models, folder):
    counters = {task: (model, TASKS[task]) for task, model in models.items()}
    counters["modulo 3, exact angle"] = ExactCounter(), 3
    rows = [
        [name, *(counts_until(*x, angle, folder / "angle.edgessm") for x in counters.values())]
        for name, angle in ANGLES.items()
    ]
    say(f"\nThe first wrong count, as the median of {LONG_STREAMS} streams; all else is float32")
    print_table(["angle", *counters], rows)


def main(seeds, folder):
    models = by_damping(seeds, folder)
    by_intervention(models)
    by_angle_width(models, folder)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(options(__doc__).parse_args().seeds, Path(scratch))
