"""The memory of `edgessm run BUNDLE -` as keys and events are piped in. Linux only.

    python benchmarks/live_memory.py BUNDLE [--keys N] [--events N] [--feed | OPTION of run ...]

The bundle must read a type and a time. One key is warmed up first, so that what the other keys
add can be told from the interpreter and its libraries. `--feed` measures `streams.feed` alone.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl

import edgessm
from edgessm.cli.options import count
from edgessm.data.fitting import id_names
from edgessm.targets.board import memory_bytes

BLOCK = 100_000


def lines(start, keys, signature):
    """Each key keeps the model's usual pace, or every event would count as a jump in time."""
    at, names = pl.Series(np.arange(start, start + BLOCK)), pl.Series(id_names(signature.ids))
    times, types = at // keys * signature.timing.typical_gap, names[at * at % len(names)]
    frame = pl.DataFrame({"sequence": at % keys, "time": times, "type": types})
    return frame.write_csv(include_header=False).encode()


def report(label, pid):
    own_mib, peak_mib = (memory_bytes(name, pid) / 2**20 for name in ("RssAnon", "VmHWM"))
    cpu_s = sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15]))
    cpu_s /= os.sysconf("SC_CLK_TCK")
    print(f"{label:>28}  heap {own_mib:7.1f} MiB  peak {peak_mib:7.1f} MiB  CPU {cpu_s:6.1f} s")


def measure(take, keys, events, pid):
    for done in range(BLOCK, events + 1, BLOCK):
        take(done - BLOCK, keys)
        if done == BLOCK or done % max(BLOCK, events // 10) == 0:
            report(f"{done:,} events", pid)


def fed(engine, keys, events):
    def take(start, keys):
        for at in np.arange(start, start + BLOCK).reshape(10, -1):
            types = at % 101 % engine.signature.ids.count
            assert not streams.feed(at % keys, type=types, time=at).refused

    streams = engine.streams(1)
    take(0, 1)
    report("one key", "self")
    streams = engine.streams(keys)
    measure(take, keys, events, "self")


def piped(engine, keys, events, options):
    signature = engine.signature
    command = [sys.executable, "-m", "edgessm", "run", engine.folder, "-", "--time-scale=1"]
    command += options
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as run:
        run.stdin.write(b"sequence,time,type\n" + lines(-2 * BLOCK, 1, signature))
        run.stdin.write(lines(-BLOCK, 1, signature))
        time.sleep(1)
        report("one key", run.pid)
        measure(lambda *block: run.stdin.write(lines(*block, signature)), keys, events, run.pid)
    return run.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--keys", type=count, default=10_000)
    parser.add_argument("--events", type=count, default=10**8)
    parser.add_argument("--feed", action="store_true")
    known, others = parser.parse_known_args()
    engine, keys, events = edgessm.load(known.bundle), known.keys, known.events
    print(f"{keys:,} × {engine.state_bytes:,} bytes = {keys * engine.state_bytes / 2**20:.1f} MiB")
    sys.exit(fed(engine, keys, events) if known.feed else piped(engine, keys, events, others))
