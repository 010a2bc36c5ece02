"""The libraries that `scripts/gpu-tools` installs. They conflict, so each gets a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_python(*arguments, tool=None, **variables):
    if tool:
        folder = Path(sys.prefix, "gpu-tools", tool)
        if not folder.is_dir():
            pytest.skip(f"{tool} is not installed; scripts/gpu-tools does that on x86-64")
        variables["PYTHONPATH"] = str(folder)
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout
