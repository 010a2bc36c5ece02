"""aTENNuate frame by frame in the native engine, against its whole-clip pass in PyTorch.

python benchmarks/attenuate.py ../shared/data [--module model.py:aTENNuate]

Both use one thread and the authors' clip of 10 s. The module is that of examples/attenuate.py,
unless `--module` names the authors' own, which needs einops and opt_einsum.
"""

import argparse
import runpy
import tempfile
import timeit
from pathlib import Path

import torch

from edgessm.importers.user_file import build_module, load_weights, split_reference

EXAMPLE = Path(__file__).parents[1] / "examples/attenuate.py"
SAMPLE_RATE_HZ = 16_000


def step_through(engine, clip):
    session = engine.session()
    for frame in clip.reshape(-1, engine.frame):
        session.step(x=frame)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--module", default=f"{EXAMPLE}:Denoiser")
    options, example = parser.parse_args(), runpy.run_path(str(EXAMPLE))
    torch.set_num_threads(1)
    module = build_module(*split_reference(options.module)).eval()
    load_weights(module, options.data / "checkpoints/attenuate.pt")
    clip = example["read_clip"](options.data, "noisy")
    with tempfile.TemporaryDirectory() as scratch:
        engine = example["export"](module, options.data, Path(scratch, "engine"))
        print(f"relative RMS error: {example['error_against_authors'](engine, options.data):.1e}")
        passes = {
            "PyTorch, whole clip": lambda: module(torch.from_numpy(clip)[None, None]),
            "native, `step` for each frame": lambda: step_through(engine, clip),
            "native, `run`": lambda: example["denoise"](engine, clip),
        }
        seconds = {name: min(timeit.repeat(f, number=1, repeat=3)) for name, f in passes.items()}
    for name, taken in seconds.items():
        print(
            f"{name:32}{taken / len(clip) * 1e6:7.2f} µs per sample"
            f"{seconds['PyTorch, whole clip'] / taken:7.1f}x PyTorch"
            f"{len(clip) / SAMPLE_RATE_HZ / taken:7.1f}x real time"
        )


if __name__ == "__main__":
    main()
