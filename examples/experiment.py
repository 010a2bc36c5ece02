"""What the experiments share: their options, the engines of a model, and their tables."""

import argparse
from collections import defaultdict

import numpy as np

import edgessm
from edgessm.bundle.manifest import TWIN
from edgessm.data import Events
from edgessm.report.tables import print_table, say

CALIBRATION_EVENTS = 2048


def options(description):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--seeds", type=int, choices=range(1, 101), default=3, metavar="N")
    return parser


def as_events(**columns):
    """From columns shaped [sequences, length, ...]."""
    count, length = next(iter(columns.values())).shape[:2]
    rows = {name: x.reshape(count * length, *x.shape[2:]) for name, x in columns.items()}
    return Events(rows, length * np.arange(count + 1), "simulated events")


def export(model, events, folder, budget=None):
    """A bundle of the model by precision. With no `budget`, no format is widened."""
    checked = {"data": events, "budget": budget, "check_events": CALIBRATION_EVENTS}
    bundles = {name: folder / name / "model.edgessm" for name in ("int8", "int4")}
    for precision, bundle in bundles.items():
        bundle.parent.mkdir(exist_ok=True)
        edgessm.convert(model, bundle, precision=precision, **checked)
    return {"float32": bundles["int8"] / TWIN} | bundles


def run_each(bundle, **columns):
    """The native engine's outputs for columns [sequences, length, ...], each in its own stream."""
    count = len(next(iter(columns.values())))
    return edgessm.load(bundle).streams(count).run(**columns)


class Results:
    """A table of percentages. Each cell has a value per seed, and shows their mean and range."""

    def __init__(self, title, *row_names):
        self.title, self.row_names = title, row_names
        self.cells = defaultdict(lambda: defaultdict(list))

    def add(self, row, column, fraction):
        self.cells[row][column].append(100 * fraction)

    def show(self):
        say(f"\n{self.title}, in %: the mean over seeds, and their range")
        columns = map(str, next(iter(self.cells.values())))
        rows = [[*row, *map(_summary, cells.values())] for row, cells in self.cells.items()]
        print_table([*self.row_names, *columns], rows)


def _summary(values):
    mean = f"{np.mean(values):.1f}"
    return f"{mean} ({min(values):.0f}–{max(values):.0f})" if len(values) > 1 else mean
