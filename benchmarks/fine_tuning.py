"""What an epoch of fine-tuning with the rounding in the loop gains, scored on exported engines.

python benchmarks/fine_tuning.py model.pt DATA --weight-bits 4
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np

import edgessm
from edgessm.data import read_splits


def score(model, data, bits, folder):
    bundle = edgessm.convert(
        model, folder / "model.edgessm", data=data, budget=None, check_events=10_000, **bits
    )
    error = bundle.manifest.check.results[0].worst_error
    return f"{edgessm.evaluate(bundle, data).log_likelihood:.4f}, {error:.1%} off its float model"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--state-bits", type=int)
    parser.add_argument("--weight-bits", type=int)
    parser.add_argument("--events", type=float, default=math.inf, help="train on the first so many")
    arguments = parser.parse_args()
    model, data, splits = arguments.model, arguments.data, read_splits(arguments.data)
    bits = {"state_bits": arguments.state_bits, "weight_bits": arguments.weight_bits}
    first = splits.train.select(np.arange(len(splits.train)) < arguments.events)
    with tempfile.TemporaryDirectory() as temporary:
        folder, splits = Path(temporary), splits._replace(train=first)
        tuned = edgessm.train(None, splits, folder / "tuned.pt", init=model, epochs=1, **bits)
        print(f"Rounded dev loss: {tuned.initial_dev_loss:.4f}, then {tuned.dev_losses[0]:.4f}")
        print(f"Test log-likelihood in float32: {edgessm.evaluate(model, data).log_likelihood:.4f}")
        print(f"  exported as trained: {score(model, data, bits, folder)}")
        print(f"  fine-tuned: {score(tuned.path, data, bits, folder)}")


if __name__ == "__main__":
    main()
