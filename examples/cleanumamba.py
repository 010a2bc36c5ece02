"""The three Mamba layers inside CleanUMamba's speech denoiser, as an 8-bit engine.

`prefix` takes them out of the U-Net. The rest, with the final norm, stays with the caller.

python examples/cleanumamba.py ../shared/data/checkpoints
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import edgessm
from edgessm.data import Events

checkpoint = Path(sys.argv[1], "cleanumamba_mamba.pt")
# Noise stands in for the encoder's output. It is as small as what the layers add to it.
frames = np.random.default_rng(0).normal(0, 0.01, (1000, 64)).astype(np.float32)
events = Events({"x": frames}, np.array([0, len(frames)]), "noise")

outputs = {}
for precision in ("float32", "int8"):
    with tempfile.TemporaryDirectory() as scratch:
        bundle = edgessm.convert(
            checkpoint,
            Path(scratch, "stack"),
            prefix="tsfm_Mamba_layers",
            precision=precision,
            data=events,
        )
        engine = edgessm.load(bundle)
        outputs[precision] = engine.session().run(x=frames)["y"]
        print(f"{precision}: {engine.state_bytes:,} bytes of state")

exact, narrow = outputs.values()
print(f"int8 error: {(narrow - exact).std() / (exact - exact.mean(axis=0)).std():.2%}")
