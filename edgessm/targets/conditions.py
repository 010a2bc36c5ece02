"""The settings and the heat that a machine's speed depends on."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

COLDEST_C = -100  # a Jetson's zone that is switched off reads -256


def power_mode(root: Path = Path("/")) -> str | None:
    """A Jetson's mode and whether its clocks are pinned; elsewhere, the CPU's governor."""
    policy = root / "sys/devices/system/cpu/cpu0/cpufreq"
    lowest, highest = (read_fact(policy / f"scaling_{end}_freq") for end in ("min", "max"))
    mode = re.search(r"Power Mode: *(\S.*)", _output_of("nvpmodel", "-q"))
    governor = read_fact(policy / "scaling_governor")
    facts = [
        mode and mode[1].strip(),
        governor and f"governor {governor}",
        # What jetson_clocks does, which itself answers only root.
        lowest.isdigit() and lowest == highest and f"clock pinned at {int(lowest) // 1000} MHz",
    ]
    return ", ".join(fact for fact in facts if fact) or None


def temperature_c(root: Path = Path("/")) -> float | None:
    """Of the hottest thermal zone."""
    readings = map(read_fact, root.glob("sys/class/thermal/thermal_zone*/temp"))
    degrees = [int(text) / 1e3 for text in readings if text.lstrip("-").isdigit()]
    return max((value for value in degrees if value > COLDEST_C), default=None)


def largest_cache_bytes(root: Path = Path("/")) -> int | None:
    sizes = map(read_fact, root.glob("sys/devices/system/cpu/cpu0/cache/index*/size"))
    return max((int(size[:-1]) * 1024 for size in sizes if size.endswith("K")), default=None)


def read_fact(path: Path) -> str:
    """The text of one of the system's files, or nothing if it cannot be read."""
    # In bytes: a zone that is asleep answers EAGAIN, which the text layer takes badly.
    with suppress(OSError):
        return (path.read_bytes() or b"").decode(errors="replace").strip()
    return ""


def _output_of(*command: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout
    return ""
