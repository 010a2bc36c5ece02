"""Quality against the share of events that use attention, on a stream with planted causes.

python examples/planted_causes.py [--seeds N] [--keep hybrid.pt]

The stream is the log of a cache: the answer to a `get` is the value that was set up to 48 events
earlier. Every figure comes from a native engine, on events that nothing was fitted to.
"""

import shutil
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from experiment import export, options

import edgessm
from edgessm.data import Splits, simulate_planted
from edgessm.data.simulation import REACH_EVENTS
from edgessm.report.tables import print_table, say

TRAIN_EVENTS, DEV_EVENTS, TEST_EVENTS = 1_200_000, 20_000, 100_000
SETTINGS = {
    "d_model": 32,
    "n_layers": 1,
    "d_state": 4,
    "max_span": REACH_EVENTS,
    "epochs": 1,
    "learning_rate": 0.01,
}
PLAIN, ALWAYS, GATED = "plain SSM", "always attending", "gated, share 0.15"
MODELS = {
    PLAIN: {"attention": "never"},
    "plain SSM, d_state 32": {"attention": "never", "d_state": 32},
    ALWAYS: {"attention": "always"},
    GATED: {"share": 0.15},
}
OTHER_SHARES = (0.10, 0.05)
FORMATS = {
    "state bytes": "{:,.0f}",
    "attended": "{:.1%}",
    "answers right": "{:.1%}",
    "log-likelihood": "{:.3f}",
    "gap closed": "{:.0%}",
}


def train_all(splits, seed, folder):
    """Model files by name. Other shares only move the trained gate's thresholds, on dev."""
    paths = {}
    for name, settings in MODELS.items():
        say(f"seed {seed}: training {name}")
        path = folder / f"model{len(paths)}.pt"
        edgessm.train("hybrid", splits, path, settings=SETTINGS | settings, seed=seed)
        paths[name] = path
    brief = splits._replace(train=splits.train.select(np.arange(TRAIN_EVENTS) < 1024))
    for share in OTHER_SHARES:
        path = folder / f"model{len(paths)}.pt"
        edgessm.train(None, brief, path, init=paths[GATED], settings={"share": share, "epochs": 1})
        paths[f"gated, share {share:.2f}"] = path
    return paths


def score(bundle, test):
    engine, effects = edgessm.load(bundle), test.effects
    outputs = engine.session().run(**test.events.columns)
    answers = outputs["type_logits"][effects - 1].argmax(axis=1)
    return {
        "state bytes": engine.state_bytes,
        "attended": outputs["attended"].mean(),
        "answers right": np.mean(answers == test.events.columns["type"][effects]),
        "log-likelihood": -outputs["surprise"][1:].mean(dtype=np.float64),
    }


def run_seed(seed, folder, keep):
    """Figures by model and precision. Each seed has its own events and first weights."""
    train, dev, test = (
        simulate_planted(count, 100 + 3 * seed + part)
        for part, count in enumerate((TRAIN_EVENTS, DEV_EVENTS, TEST_EVENTS))
    )
    paths = train_all(Splits(train.events, dev.events, test.events), seed, folder)
    if keep:
        shutil.copy(paths[GATED], keep)
    figures = {
        (name, precision): score(bundle, test)
        for name, path in paths.items()
        for precision, bundle in export(path, dev.events, folder).items()
    }
    for (_, precision), row in figures.items():
        low, high = (figures[name, precision]["log-likelihood"] for name in (PLAIN, ALWAYS))
        row["gap closed"] = (row["log-likelihood"] - low) / (high - low)
    return figures


def summary(values, form):
    mean, low, high = (form.format(x) for x in (np.mean(values), min(values), max(values)))
    return mean if low == high else f"{mean} ({low} to {high})"


def main(seeds, keep):
    rows = defaultdict(list)
    for seed in range(seeds):
        with TemporaryDirectory() as folder:
            for key, row in run_seed(seed, Path(folder), keep if seed == 0 else None).items():
                rows[key].append(row)
    say(
        "\nThe mean over seeds, and their range. The gap is from the plain SSM to always attending."
    )
    table = [
        [*key, *(summary([row[name] for row in found], form) for name, form in FORMATS.items())]
        for key, found in rows.items()
    ]
    print_table(["model", "precision", *FORMATS], table)


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--keep", type=Path, help="Save the first seed's gated model here.")
    chosen = parser.parse_args()
    main(chosen.seeds, chosen.keep)
