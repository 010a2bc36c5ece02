"""Reads each file of a folder under a memory cap, and prints what came of it as JSON."""

import json
import re
import resource
import sys
from pathlib import Path

from edgessm.data import read_events
from edgessm.errors import EdgessmError
from edgessm.importers import load_model
from tests.golden_cases import GOLDEN

READERS = {
    "event_files": read_events,
    "checkpoints": load_model,
    "configs": lambda path: load_model(GOLDEN / "mamba1_ssm", {"config": path}),
}
SAFETY_CAP_BYTES = 3 * 2**30  # of address space, which threads reserve and do not touch


def status_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def message_of(path):
    try:
        READERS[path.parent.name](path)
    except EdgessmError as error:
        return str(error)
    return "it was read"


if __name__ == "__main__":
    start_bytes = status_bytes("VmHWM")
    resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("VmData") + SAFETY_CAP_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))  # ends a reader that would never finish
    outcomes = {
        path.name: {"message": message_of(path), "grown_bytes": status_bytes("VmHWM") - start_bytes}
        for path in sorted(Path(sys.argv[1]).glob("*/*"))
    }
    print(json.dumps(outcomes))
