"""The machine that this process runs on."""

import platform
import re
from pathlib import Path

from edgessm.targets.board import identify_board


def processor_name() -> str:
    """On a board, its model: Arm's /proc/cpuinfo has no useful name."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = identify_board().model or (model and model[1])
    return f"{name} ({platform.machine()})" if name else platform.machine()
