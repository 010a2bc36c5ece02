"""The table of the Mamba Hawkes paper (arXiv 2407.05302), on deployed engines.

python examples/hawkes_table.py ../shared/data/events [--size small]

The `full` size has the paper's depth and all the events, and takes hours. It stops early, while
the learning rate is still high; `annealed` lowers that within ten epochs. `small` takes minutes,
and adds the paper's ablations and the score of its released code. Whatever is finished stays in
the work folder, and the same command goes on from there.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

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
    "No memory": ("thp", {"max_span": 1}),  # it sees the latest type and gap alone
}
PAPER = {  # by the released code's score
    "financial": dict(zip(MODELS, (-1.11, 1.247, 1.327, 1.325, 1.315), strict=False)),
    "stackoverflow": {"THP": -0.04, "MHP": 0.40, "A-MHP": 0.42},
    "synthetic_subset": {"THP": 0.79, "MHP": 1.05, "A-MHP": 1.08},
}
SEEDS = (0, 1, 2)
ENGINES = {
    "precisions": ("float32", "int8", "int4"),
    "budget": None,  # so that int4 stays 4 bits, whatever that costs
    "check_events": 2048,
    "events": 20_000,
    "seconds": 0.05,
}


class Size(NamedTuple):
    sets: list[str]
    models: list[str]
    settings: dict
    max_events: Splits | None = None  # training then passes over exactly that many
    has_released_score: bool = False


FULL = Size(
    ["financial", "stackoverflow"],
    ["No memory", "THP", "MHP", "A-MHP"],
    {"d_model": 64, "n_layers": 4, "window": 64, "epochs": 40, "patience": 2},
)
SIZES = {
    "full": FULL,
    "annealed": FULL._replace(settings=FULL.settings | {"epochs": 10}),
    "small": Size(
        list(TIME_SCALES),
        list(MODELS),
        {"d_model": 32, "n_layers": 2, "window": 32, "batch_events": 512},
        max_events=Splits(train=204_800, dev=10_000, test=25_000),  # 400 steps
        has_released_score=True,
    ),
}


def some_sequences(events, max_events):
    """Whole sequences, drawn at random but the same each time."""
    lengths = np.diff(events.bounds)
    order = np.random.default_rng(0).permutation(len(lengths))
    chosen = order[np.cumsum(lengths[order]) <= max_events]
    return events.select(np.isin(events.sequence_ids(), chosen))


def read(folder, size):
    splits = read_splits(folder, Columns(time_scale=TIME_SCALES[folder.name]))
    return Splits(*map(some_sequences, splits, size.max_events)) if size.max_events else splits


def settings_of(name, size, splits):
    settings = size.settings | MODELS[name][1]
    if size.max_events:
        epochs = round(size.max_events.train / len(splits.train))
        settings |= {"epochs": epochs, "patience": epochs}
    return settings


def stem(name, seed):
    return f"{name.lower().replace(',', '').replace(' ', '-')}-{seed}"


def trained(name, seed, size, splits, work):
    path = work / f"{stem(name, seed)}.pt"
    if not path.exists():
        print(f"{work.name}: training {name}, seed {seed}", flush=True)
        family, settings = MODELS[name][0], settings_of(name, size, splits)
        result = edgessm.train(family, splits, path, settings=settings, seed=seed, device="cpu")
        print(f"The best of {len(result.dev_losses)} epochs was number {result.best_epoch}.")
    return path


def released(name, seed, size, splits, work):
    path = work / f"{stem(name, seed)}.released.json"
    if not path.exists():
        print(f"{work.name}: training {name}, seed {seed}, for the released score", flush=True)
        checkpoint, settings = path.with_suffix(".resume"), settings_of(name, size, splits)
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
    log_likelihood = np.mean(np.log(rate * shares) - rate * gaps)
    return log_likelihood, np.log(rate) - rate * gaps.sum() / len(test)


def print_released_scores(names, paper, size, splits, work):
    rows = []
    for name in filter(paper.get, names):
        mean = Mean.over([released(name, seed, size, splits, work) for seed in SEEDS])
        rows.append((name, shown("log_likelihood", mean), paper[name]))
    print_table(["trained for it, in torch", "the released code's score", "paper"], rows)


def run(folder, names, size, work):
    splits = read(folder, size)
    models = {name: [trained(name, seed, size, splits, work) for seed in SEEDS] for name in names}
    result = edgessm.compare(models, splits, keep=work / "engines", **ENGINES)
    for file in ("comparison.html", "comparison.csv"):
        edgessm.compare_report(result, work / file)
    print_comparison(result)
    say("")
    if size.has_released_score:
        print_released_scores(names, PAPER[folder.name], size, splits, work)
    log_likelihood, score = constant_rates(splits)
    say(f"Constant rates: log-likelihood {log_likelihood:.4f}, released score {score:.4f}.")
    say(f"Train, dev and test had {', '.join(f'{len(part):,}' for part in splits)} events.\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help=f"holds the folders {', '.join(TIME_SCALES)}")
    parser.add_argument("--work", type=Path, default=Path("hawkes-table"), help="for the results")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--sets", nargs="+", choices=TIME_SCALES)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    options = parser.parse_args()
    size = SIZES[options.size]
    for name in options.sets or size.sets:
        work = options.work / options.size / name
        run(options.data / name, options.models or size.models, size, work)


if __name__ == "__main__":
    main()
