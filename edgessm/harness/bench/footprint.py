"""The memory that an engine takes. As a program, this is the fresh process that it is seen in."""

import json
import re
import sys
from importlib import import_module
from pathlib import Path

from edgessm import runtime
from edgessm.bundle import open_bundle
from edgessm.data import simulate
from edgessm.signature import Record
from edgessm.targets.messages import answer, ask

EVENTS = 16
_STATUS = Path("/proc/self/status")


class Footprint(Record):
    """Resident memory of the host. A GPU's own is not counted."""

    peak_bytes: int  # of a Python process that loads the bundle and steps one stream
    engine_bytes: int  # of those, what came after importing the back end's libraries


def footprint(bundle: Path, backend: str) -> Footprint | None:
    """None on a system other than Linux. The caller's own peak would hold all that it ever did."""
    if not _STATUS.exists():
        return None
    job = json.dumps({"bundle": str(bundle), "backend": backend}).encode()
    command = [sys.executable, "-m", __name__]
    return Footprint(**ask(command, lambda pipe: pipe.write(job), lambda stage: None))


def _measure(bundle: str, backend: str) -> dict[str, int]:
    module = runtime.BACKENDS[backend.partition(":")[0]].partition(".")[0]
    import_module(f"{runtime.__name__}.{module}")
    signature = open_bundle(Path(bundle)).signature
    columns = simulate(signature, EVENTS).inputs(signature)
    before_bytes = _status_bytes("VmRSS")
    session = runtime.load(bundle, backend).session()
    for at in range(EVENTS):
        session.step(**{name: x[at] for name, x in columns.items()})
    peak_bytes = _status_bytes("VmHWM")
    return {"peak_bytes": peak_bytes, "engine_bytes": peak_bytes - before_bytes}


def _status_bytes(field: str) -> int:
    """Not `getrusage`, whose peak is inherited from the parent."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0]) * 1024


if __name__ == "__main__":
    answer(lambda: _measure(**json.load(sys.stdin)))
