"""The machine that this process runs on."""

import platform
import re
from pathlib import Path

from edgessm.targets.board import identify_board
from edgessm.targets.conditions import read_fact


def processor_name() -> str:
    """On a board, its model: Arm's /proc/cpuinfo has no useful name."""
    model = re.search(r"model name\s*: (.+)", read_fact(Path("/proc/cpuinfo")))
    name = identify_board().model or (model and model[1])
    return f"{name} ({platform.machine()})" if name else platform.machine()
