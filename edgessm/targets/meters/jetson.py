"""A Jetson's power rails, read from their INA3221 and INA238 monitors in sysfs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgessm.targets.meters.meter import PolledMeter, read_number
from edgessm.targets.meters.trace import MeterError, Trace

# The rails that make up a module's power. Its others lie within these, and would count twice.
TOTALS = (
    ("VIN",),  # Thor, with its carrier board
    ("VDD_IN",),  # Orin Nano, Orin NX, Xavier NX
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),  # AGX Xavier
)
USUAL_INTERVAL_S = 0.43  # an INA3221 that averages 512 samples of 3 channels, 280 µs each


def total_rails(found: Collection[str]) -> tuple[str, ...]:
    for rails in TOTALS:
        if set(rails) <= set(found):
            return rails
    raise MeterError(
        f"The rails {', '.join(sorted(found)) or '(none)'} make up no known module's total. "
        "Use an external meter, with --meter-log."
    )


class _Rail(NamedTuple):
    chip: Path
    factors: tuple[str, ...]  # the files whose product is in microwatts

    def watts(self) -> float:
        return float(np.prod([read_number(self.chip / file) for file in self.factors])) / 1e6


class JetsonRails(PolledMeter):
    name = "jetson"

    def __init__(self, root: Path = Path("/")) -> None:
        found = dict(_find_rails(root / "sys/bus/i2c/drivers"))
        if not found:
            raise MeterError(
                "There is no INA3221 or INA238 in sysfs. In a container on a Jetson, mount /sys."
            )
        self.rails = total_rails(found)
        self._summed = [found[name] for name in self.rails]
        self.update_interval_s = max(_update_interval_s(rail.chip) for rail in self._summed)
        self.read()

    def read(self) -> list[float]:
        return [rail.watts() for rail in self._summed]

    def trace(self, times_s: Sequence[float], readings: Sequence[Sequence[float]]) -> Trace:
        return Trace.of_power(times_s, np.sum(readings, axis=1))


def _find_rails(drivers: Path) -> Iterator[tuple[str, _Rail]]:
    """By label, since the numbers of buses and chips vary. Channels 4 to 7 are not rails."""
    for file in sorted(drivers.glob("ina3221/*/hwmon/hwmon*/in[123]_label")):
        channel = file.name[2]
        if (label := _label(file)) != "NC":
            yield label, _Rail(file.parent, (f"in{channel}_input", f"curr{channel}_input"))
    for file in sorted(drivers.glob("ina238/*/hwmon/hwmon*/power1_input")):
        named = file.with_name("label")
        yield _label(named) if named.exists() else "VIN", _Rail(file.parent, (file.name,))


def _label(file: Path) -> str:
    try:
        return file.read_text().strip()
    except PermissionError:
        raise MeterError(f"Only root may read it. Run `sudo chmod a+r {file.parent}/*`.") from None


def _update_interval_s(chip: Path) -> float:
    """The kernel's figure includes the samples that the chip averages."""
    with suppress(MeterError):
        return read_number(chip / "update_interval") / 1e3
    return USUAL_INTERVAL_S
