"""Random drop, from the TIDES paper: accuracy as more and more observations go missing.

python examples/random_drop.py DATA_FOLDER

DATA_FOLDER has a folder for each data set, with the UEA archive's Name_TRAIN.ts and Name_TEST.ts.
Models train with half of the observations dropped. Those that remain keep their times.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from experiment import Results, export, options

import edgessm
from edgessm.data import Splits, read_splits

TRAINED_RATE = 0.5
RATES = (0.1, 0.3, 0.5, 0.7, 0.9)
TRAIN_EVENTS, DEV_EVENTS = 40_000, 4_000  # each series recurs, with other observations dropped

SETTINGS = {"d_model": 32, "n_layers": 1, "d_state": 16}
SETTINGS |= {"epochs": 6, "batch_events": 512, "learning_rate": 0.01}
MODELS = {
    "S5": ("s5", {"gap_input": False}),
    "TIDES": ("tides", {"gap_input": False}),
    "Mamba-1": ("mamba1", {}),
    "Mamba-2": ("mamba2", {}),
    "Mamba-3": ("mamba3", {}),
}


def dropped(events, rate, rng):
    """Each series keeps its first observation, and loses every other with this probability."""
    keep = rng.random(len(events)) >= rate
    keep[events.bounds[:-1]] = True
    return events.select(keep)


def repeated(events, total):
    """Whole copies, enough for about `total` events after the drop of training."""
    copies = max(1, round(total / (1 - TRAINED_RATE) / len(events)))
    columns = {name: np.concatenate([x] * copies) for name, x in events.columns.items()}
    bounds = np.append(0, np.tile(np.diff(events.bounds), copies).cumsum())
    return replace(events, columns=columns, bounds=bounds, table=None)


def thinned(splits, rng):
    train = dropped(repeated(splits.train, TRAIN_EVENTS), TRAINED_RATE, rng)
    dev = dropped(repeated(splits.dev, DEV_EVENTS), TRAINED_RATE, rng)
    return Splits(train, dev, splits.test)


def study(data_set, seeds, folder):
    whole = read_splits(data_set)
    results = Results(f"{data_set.name}: test accuracy by drop rate", "model", "engine")
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        splits = thinned(whole, rng)
        tests = {rate: dropped(splits.test, rate, rng) for rate in RATES}
        for name, (family, own) in MODELS.items():
            path = folder / "model.pt"
            edgessm.train(family, splits, path, settings=SETTINGS | own, seed=seed)
            # Whole series set the clip length, so that no test series is cut short.
            for precision, bundle in export(path, whole.train, folder).items():
                for rate, test in tests.items():
                    results.add((name, precision), rate, edgessm.evaluate(bundle, test).accuracy)
    return results


def main():
    parser = options(__doc__)
    parser.add_argument("data_folder", type=Path)
    arguments = parser.parse_args()
    data_sets = sorted(file.parent for file in arguments.data_folder.glob("**/*_TRAIN.ts"))
    if not data_sets:
        parser.error(f"there is no Name_TRAIN.ts in or below {arguments.data_folder}.")
    with TemporaryDirectory() as scratch:
        for data_set in data_sets:
            study(data_set, arguments.seeds, Path(scratch)).show()


if __name__ == "__main__":
    main()
