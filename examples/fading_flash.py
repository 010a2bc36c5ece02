"""Fading Flash, from the TIDES paper: does a model hold at clocks that it was not trained on?

python examples/fading_flash.py

Flashes hit a row of detectors, which lie in zones of slow, medium and fast decay. A model reads
them one by one, a clock's tick apart, and gives the glow: dy/dt = −rate·y + flash.

Bare models are the paper's: one scan between two linear maps. The others are whole blocks, with
norms and gates, as `edgessm train` builds them.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from experiment import Results, as_events, export, options, run_each

import edgessm
from edgessm.data import Splits
from edgessm.models.s5 import DiagonalSSM
from edgessm.models.tides import TIDESConfig

DETECTORS = 40
RATES = np.array([1.0, 1.5, 2.0])
TRAINED_CLOCKS = (0.5, 1.5)
CLOCKS = (0.1, 0.2, 0.5, 1.0, 1.5, 2.0)
HORIZONS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
TRAIN_ROWS, DEV_ROWS, TEST_ROWS = 4000, 100, 500

SETTINGS = {"d_model": 16, "n_layers": 1, "d_state": 4, "final_norm": False}
SETTINGS |= {"epochs": 6, "batch_events": 640, "learning_rate": 0.01, "weight_decay": 0}
MODELS = {
    "S5": ("s5", {"gap_input": False}),
    "Mamba": ("mamba1", {}),
    "TIDES": ("tides", {"gap_input": False}),
    "TIDES, gap as input": ("tides", {}),
}
BARE_SIZES = {"d_model": 16, "d_state": 3, "bc_rank": -1, "proj_norm": False}
BARE_MODELS = {
    "bare S5": {"lambda_re_mode": "lti", "bc_mode": "lti"},
    "bare Mamba": {"lambda_re_mode": "lti", "step_mode": "input_dependent"},
    "bare TIDES": {},
}
BARE_STEPS, BARE_BATCH_ROWS = 1500, 16


class Bare(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.encode = torch.nn.Linear(1 + len(RATES), config.d_model)
        self.ssm = DiagonalSSM(config)
        self.read = torch.nn.Linear(config.d_model, 1)

    def forward(self, x, gap):
        return self.read(self.ssm(self.encode(x), gap))


def draw_row(rng):
    """Two to four flashes, and two or three zones, each unlike the one before it."""
    flashes = np.isin(range(DETECTORS), rng.choice(DETECTORS, rng.integers(2, 5), replace=False))
    borders = rng.choice(np.arange(4, DETECTORS - 4), rng.integers(1, 3), replace=False)
    changes = np.isin(range(DETECTORS), borders) * rng.integers(1, len(RATES), DETECTORS)
    return flashes, (rng.integers(len(RATES)) + changes.cumsum()) % len(RATES)


def draw(count, clocks, rng):
    """The columns `x`, a flash and its zone, and `gap`, with a clock from that range per row."""
    flashes, zones = np.stack([draw_row(rng) for _ in range(count)], axis=1)
    x = np.dstack([flashes, np.eye(len(RATES))[zones]]).astype(np.float32)
    return {"x": x, "gap": rng.uniform(*clocks, (count, 1)).repeat(DETECTORS, axis=1)}


def glow(x, gap):
    """The exact solution, [rows, detectors, 1], for flashes that last for their gap."""
    rate, level, levels = x[..., 1:] @ RATES, 0, []
    for kept, settles_at in zip(np.exp(-rate * gap).T, (x[..., 0] / rate).T, strict=True):
        level = kept * level + (1 - kept) * settles_at
        levels.append(level)
    return np.stack(levels, axis=1)[..., None].astype(np.float32)


def draw_splits(rng):
    parts = (draw(count, TRAINED_CLOCKS, rng) for count in (TRAIN_ROWS, DEV_ROWS, DEV_ROWS))
    return Splits(*(as_events(**part, y=glow(**part)) for part in parts))


def train_bare(settings, events, seed):
    torch.manual_seed(seed)
    model = Bare(TIDESConfig(**BARE_SIZES, **settings))
    x, gap, y = (
        torch.tensor(events.columns[name]).float().unflatten(0, (-1, DETECTORS))
        for name in ("x", "gap", "y")
    )
    optimizer = torch.optim.Adam(model.parameters(), SETTINGS["learning_rate"], fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, BARE_STEPS)
    for rows in torch.randint(len(x), (BARE_STEPS, BARE_BATCH_ROWS)):
        optimizer.zero_grad()
        (model(x[rows], gap[rows]) - y[rows]).square().mean().backward()
        optimizer.step()
        schedule.step()
    return model


def trained_models(splits, seed, folder):
    for name, own in BARE_MODELS.items():
        yield name, train_bare(own, splits.train, seed)
    for name, (family, own) in MODELS.items():
        path = folder / "model.pt"
        yield name, edgessm.train(family, splits, path, settings=SETTINGS | own, seed=seed).path


def clock_error(bundle, clock):
    """RMS error over the glow's deviation at that clock, so that the best constant scores 1."""
    rows = draw(TEST_ROWS, (clock, clock), np.random.default_rng(0))
    truth = glow(**rows)
    return rms(run_each(bundle, **rows)["y"] - truth) / truth.std()


def forecast_error(bundle, horizon):
    """Of one dark step of any length after a flash, over the RMS glow at that flash."""
    rows = draw(TEST_ROWS, TRAINED_CLOCKS, np.random.default_rng(0))
    rows["x"][:, -2:, 0], rows["gap"][:, -1] = (1, 0), horizon
    truth = glow(**rows)
    return rms((run_each(bundle, **rows)["y"] - truth)[:, -1]) / rms(truth[:, -2])


def rms(values):
    return np.sqrt(np.square(values).mean())


def main(seeds, folder):
    trained = "trained on {} to {}".format(*TRAINED_CLOCKS)
    by_clock = Results(f"Error by clock ({trained})", "model", "engine")
    by_horizon = Results(f"Forecast error by horizon ({trained})", "model", "engine")
    for seed in range(seeds):
        splits = draw_splits(np.random.default_rng(1 + seed))
        for name, model in trained_models(splits, seed, folder):
            for precision, bundle in export(model, splits.train, folder).items():
                for clock in CLOCKS:
                    by_clock.add((name, precision), clock, clock_error(bundle, clock))
                for horizon in HORIZONS:
                    by_horizon.add((name, precision), horizon, forecast_error(bundle, horizon))
    by_clock.show()
    by_horizon.show()


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(options(__doc__).parse_args().seeds, Path(scratch))
