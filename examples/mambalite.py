"""MambaLite-Micro's keyword spotter and activity classifier, straight from their files.

python examples/mambalite.py ../shared/data/checkpoints
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import edgessm

folder = Path(sys.argv[1])
clips = {
    "kws10": load_file(folder / "mambalite_kws10_sample_input.safetensors")["input"][0],
    "har": np.random.default_rng(0).uniform(-1, 1, (10, 57)),  # no recording comes with this one
}

for name, clip in clips.items():
    with tempfile.TemporaryDirectory() as scratch:
        bundle = edgessm.convert(folder / f"mambalite_{name}.safetensors", Path(scratch, name))
        engine = edgessm.load(bundle)
        session = engine.session()  # a new session for each clip, since it keeps the mean so far
        for frame in clip:
            logits = session.step(x=frame)["logits"]
        print(f"{name}: class {logits.argmax()}, with {engine.state_bytes:,} bytes of state")
