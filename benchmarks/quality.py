"""Test log-likelihood of a trained model, in float and as an int8 engine, and of a Hawkes process.

python benchmarks/quality.py ../shared/data/events/financial [--family mhp] [--model model.pt]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize

import edgessm
from edgessm.data import read_splits
from edgessm.nn.scan import MIN_EXPONENT, recurrence

STARTING_DELAYS = (0.3, 3, 30)  # in median gaps; the likelihood is not concave in the decay


def hawkes_log_likelihood(parameters, events):
    """The mean over all events but the first of each sequence.

    λ_k(t) = μ_k + Σ_i α_jk·β_jk·exp(-β_jk·(t - t_i)), where j is the type of the earlier event i.
    `parameters` holds the logarithms of μ, then the rows of α, then the rows of β.
    """
    kinds = parameters.shape[1]
    base, mass, rate = parameters.exp().split([1, kinds, kinds])
    types = torch.tensor(events.columns["type"], dtype=torch.int64)
    scored = torch.ones(len(events), dtype=torch.bool)
    scored[events.bounds[:-1]] = False
    gaps = torch.zeros(len(events), dtype=torch.float64).masked_scatter(
        scored, torch.tensor(events.gaps())
    )
    decay = (-gaps[:, None, None] * rate).clamp(min=MIN_EXPONENT).exp() * scored[:, None, None]
    arrivals = torch.eye(kinds, dtype=torch.float64)[types, :, None].expand_as(decay)
    before = recurrence(torch.zeros_like(rate), decay, arrivals)[:-1]
    after = before * decay
    intensity = base + (after * (mass * rate)).sum(dim=1)
    expected_events = base.sum() * gaps + (before - after).flatten(1) @ mass.flatten()
    return (intensity.gather(1, types[:, None])[:, 0].log() - expected_events)[scored].mean()


def fit_hawkes(events, kinds):
    """Maximum likelihood, with a decay of its own for each pair of types, from several starts."""

    def objective(flat):
        parameters = torch.tensor(flat.reshape(-1, kinds), requires_grad=True)
        loss = -hawkes_log_likelihood(parameters, events)
        return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy().ravel()

    gaps, fits = events.gaps(), []
    shares = (np.bincount(events.columns["type"], minlength=kinds) + 1) / len(events)
    for delay in np.median(gaps[gaps > 0]) * np.array(STARTING_DELAYS):
        mass, rate = np.tile(shares / 2, (kinds, 1)), np.full((kinds, kinds), 1 / delay)
        start = np.log(np.vstack([shares / 2 / gaps.mean(), mass, rate])).ravel()
        options = {"ftol": 1e-8, "maxcor": 50}
        fits.append(minimize(objective, start, jac=True, method="L-BFGS-B", options=options))
    return torch.tensor(min(fits, key=lambda fit: fit.fun).x.reshape(-1, kinds))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--family", default="mhp")
    parser.add_argument("--model", type=Path, help="a model already trained on the data")
    arguments = parser.parse_args()
    splits, results = read_splits(arguments.data), {}
    kinds = 1 + max(int(part.columns["type"].max()) for part in splits)
    results["hawkes"] = hawkes_log_likelihood(fit_hawkes(splits.train, kinds), splits.test).item()
    with tempfile.TemporaryDirectory() as folder:
        model, bundle = arguments.model or Path(folder, "model.pt"), Path(folder, "int8.edgessm")
        if not arguments.model:
            results["training_s"] = edgessm.train(arguments.family, splits, model).seconds
        edgessm.convert(model, bundle, precision="int8", data=splits.dev)
        for name, source in [("float32", model), ("int8", bundle)]:
            results[name] = edgessm.evaluate(source, splits.test).log_likelihood
    results["int8_loss"] = results["float32"] - results["int8"]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
