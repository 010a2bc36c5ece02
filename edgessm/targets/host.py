"""The machine that this process runs on."""

import platform
import re
from pathlib import Path


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1]} ({platform.machine()})" if model else platform.machine()
