"""The table of the Mamba Hawkes paper (arXiv 2407.05302), at a small size and on deployed engines.

python examples/hawkes_table.py ../shared/data/events

Whatever is finished stays in the work folder, and the same command goes on from there.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from released_score import released_score

import edgessm
from edgessm.data import Columns, Splits, read_splits
from edgessm.files import replacing
from edgessm.harness.compare.report import print_comparison, shown
from edgessm.measure.intervals import Mean
from edgessm.report.tables import print_table, say

TIME_SCALES = {"financial": 1.0, "stackoverflow": 1e-6, "synthetic_subset": 1.0}  # the paper's
MODELS = {
    "THP": ("thp", {}),
    "MHP": ("mhp", {}),
    "A-MHP": ("amhp", {}),
    "A-MHP, time scaling only": ("amhp", {"ablation_mode": "time_scaling_only"}),
    "A-MHP, dual channel only": ("amhp", {"ablation_mode": "dual_channel_only"}),
    "Mamba-3": ("mamba3", {}),
    "Hybrid": ("hybrid", {}),
}
PAPER = {  # by the released code's score
    "financial": dict(zip(MODELS, (-1.11, 1.247, 1.327, 1.325, 1.315), strict=False)),
    "stackoverflow": {"THP": -0.04, "MHP": 0.40, "A-MHP": 0.42},
    "synthetic_subset": {"THP": 0.79, "MHP": 1.05, "A-MHP": 1.08},
}
SEEDS = (0, 1, 2)
SIZES = {"d_model": 32, "n_layers": 2, "batch_events": 512, "window": 32}
MOST_EVENTS = Splits(train=204_800, dev=10_000, test=25_000)  # 400 steps
ENGINES = {
    "precisions": ("float32", "int8", "int4"),
    "budget": None,  # so that int4 stays 4 bits, whatever that costs
    "check_events": 2048,
    "events": 20_000,
    "seconds": 0.05,
}


def some_sequences(events, most_events):
    """Whole sequences, drawn at random but the same each time."""
    lengths = np.diff(events.bounds)
    order = np.random.default_rng(0).permutation(len(lengths))
    chosen = order[np.cumsum(lengths[order]) <= most_events]
    return events.select(np.isin(events.sequence_ids(), chosen))


def read(folder):
    splits = read_splits(folder, Columns(time_scale=TIME_SCALES[folder.name]))
    return Splits(*map(some_sequences, splits, MOST_EVENTS))


def settings_of(name, splits):
    epochs = round(MOST_EVENTS.train / len(splits.train))
    return SIZES | MODELS[name][1] | {"epochs": epochs, "patience": epochs}


def stem(name, seed):
    return f"{name.lower().replace(',', '').replace(' ', '-')}-{seed}"


def trained(name, seed, splits, work):
    path = work / f"{stem(name, seed)}.pt"
    if not path.exists():
        print(f"{work.name}: training {name}, seed {seed}", flush=True)
        settings = settings_of(name, splits)
        edgessm.train(MODELS[name][0], splits, path, settings=settings, seed=seed, device="cpu")
    return path


def released(name, seed, splits, work):
    path = work / f"{stem(name, seed)}.released.json"
    if not path.exists():
        print(f"{work.name}: training {name}, seed {seed}, for the released score", flush=True)
        checkpoint, settings = path.with_suffix(".resume"), settings_of(name, splits)
        score = released_score(MODELS[name][0], settings, splits, seed, checkpoint)
        with replacing(path) as draft:
            draft.write_text(json.dumps(score))
    return json.loads(path.read_text())


def constant_rates(splits):
    """Both scores of a model that learns only the rates of the training events."""
    train, test = splits.train, splits.test
    gaps = test.gaps()
    rate = 1 / train.gaps().mean()
    counts = np.bincount(train.columns["type"], minlength=test.columns["type"].max() + 1) + 1
    shares = (counts / counts.sum())[np.delete(test.columns["type"], test.bounds[:-1])]
    return np.mean(np.log(rate * shares) - rate * gaps), np.log(rate) - rate * gaps.sum() / len(
        test
    )


def run(folder, names, work):
    splits, paper = read(folder), PAPER[folder.name]
    models = {name: [trained(name, seed, splits, work) for seed in SEEDS] for name in names}
    scores = {
        name: Mean.over([released(name, seed, splits, work) for seed in SEEDS])
        for name in names
        if name in paper
    }
    result = edgessm.compare(models, splits, keep=work / "engines", **ENGINES)
    for file in ("comparison.html", "comparison.csv"):
        edgessm.compare_report(result, work / file)
    print_comparison(result)
    say("")
    rows = [(name, shown("log_likelihood", mean), paper[name]) for name, mean in scores.items()]
    print_table(["trained for it, in torch", "the released code's score", "paper"], rows)
    say(
        "Constant rates: log-likelihood {:.4f}, released score {:.4f}.".format(
            *constant_rates(splits)
        )
    )
    say(f"Train, dev and test had {', '.join(f'{len(part):,}' for part in splits)} events.\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help=f"holds the folders {', '.join(TIME_SCALES)}")
    parser.add_argument("--work", type=Path, default=Path("hawkes-table"), help="for the results")
    parser.add_argument("--sets", nargs="+", choices=TIME_SCALES, default=list(TIME_SCALES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    for name in options.sets:
        run(options.data / name, options.models, options.work / name)


if __name__ == "__main__":
    main()
