"""The energy counters of Intel's and AMD's processors."""

from collections.abc import Sequence
from pathlib import Path

from edgessm.targets.meters.meter import PolledMeter, read_number
from edgessm.targets.meters.trace import MeterError, Trace


class Rapl(PolledMeter):
    name = "rapl"
    covers = ("cpu",)
    update_interval_s = 0.001

    def __init__(self, root: Path = Path("/")) -> None:
        files = sorted(root.glob("sys/class/powercap/intel-rapl:*/name"))
        names = {file.parent: file.read_text().strip() for file in files}
        # The zones core and uncore lie within a package, and psys holds them all.
        self._zones = [zone for zone, x in names.items() if x.startswith(("package", "dram"))]
        self.rails = tuple(names[zone] for zone in self._zones)
        if not any(rail.startswith("package") for rail in self.rails):
            raise MeterError(
                "/sys/class/powercap has no package zone. On x86 outside a virtual machine, run "
                "`sudo modprobe intel_rapl_msr`."
            )
        self._wraps_at_j = self._joules("max_energy_range_uj")
        self.read()

    def read(self) -> list[float]:
        return self._joules("energy_uj")

    def trace(self, times_s: Sequence[float], readings: Sequence[Sequence[float]]) -> Trace:
        return Trace.of_counters(times_s, readings, self._wraps_at_j)

    def _joules(self, file: str) -> list[float]:
        return [read_number(zone / file) / 1e6 for zone in self._zones]
