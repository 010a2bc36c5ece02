"""The instructions that one event takes on the Arm paths, counted under qemu-aarch64.

python benchmarks/neon.py BUNDLE

This is no timing: it shows where the work is, and whether a change made less of it.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from edgessm.targets.compiler import C_FLAGS

PROCESSORS = {"neon_dot": "cortex-a76", "neon": "cortex-a57"}
EXAMPLE_EVENTS = 8
OF_A_STEP = re.compile(r"k\d+|linear|\w+_(step|finite)")


def build(bundle, program):
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-musl"]
    sources = [bundle / "c/example.c", *bundle.glob("c/src/*.c")]
    subprocess.run([*compiler, *C_FLAGS, *sources, "-o", program], check=True)


def count(bundle, program, processor):
    """With one instruction to a block, the trace has a line for each, ending in its function."""
    trace = ["-singlestep", "-d", "exec,nochain"]
    command = ["qemu-aarch64", "-cpu", processor, *trace, program, bundle / "c/weights.bin"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as emulator:
        counts = Counter(line.rpartition(b" ")[2] for line in emulator.stderr)
    names = {name.decode().strip(): total for name, total in counts.items()}
    return Counter({n: x // EXAMPLE_EVENTS for n, x in names.items() if OF_A_STEP.match(n)})


def main():
    bundle = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        build(bundle, program := Path(folder, "example"))
        for path, processor in PROCESSORS.items():
            counts = count(bundle, program, processor)
            print(f"{path}: {counts.total():,} instructions per event")
            for name, instructions in counts.most_common(4):
                print(f"  {instructions:8,}  {name}")


if __name__ == "__main__":
    main()
