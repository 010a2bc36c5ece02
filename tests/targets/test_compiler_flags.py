"""No flag that relaxes floating point gives an engine with other bits."""

import shutil
import subprocess
import sys

import pytest


@pytest.mark.skipif(not shutil.which("gcc"), reason="GCC is not installed")
@pytest.mark.parametrize(
    "flag",
    [
        "-ffast-math",
        "-funsafe-math-optimizations",
        "-freciprocal-math",
        "-ffinite-math-only",
        "-fno-signed-zeros",
        "-fsingle-precision-constant",
    ],
)
def test_gcc_refuses(flag, int8_bundle):
    for source in (int8_bundle / "c/src").glob("*.c"):
        done = subprocess.run(["gcc", "-E", flag, source], capture_output=True, text=True)
        assert done.returncode and "change the results" in done.stderr, source


@pytest.mark.parametrize("flag", ["-funsafe-math-optimizations", "-freciprocal-math", "-O2"])
def test_clang_refuses(flag, int8_bundle, tmp_path):
    clang = [sys.executable, "-m", "ziglang", "cc", "-Wall", "-Werror", flag]
    source, output = int8_bundle / "c/src/engine.c", tmp_path / "engine.o"
    done = subprocess.run([*clang, "-c", source, "-o", output], capture_output=True, text=True)
    assert bool(done.returncode) == ("change the results" in done.stderr) == (flag != "-O2")
