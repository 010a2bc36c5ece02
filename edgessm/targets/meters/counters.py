"""The energy counters of NVIDIA cards (NVML), and of Intel and AMD processors (RAPL)."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from edgessm.targets.meters.meter import MeterError, PolledMeter, Trace, read_number

# The energy counter of an NVIDIA card. The driver's own library is all that it needs.


_NOT_SUPPORTED = 3


class Nvml(PolledMeter):
    name = "nvml"
    covers = ("gpu",)
    update_interval_s = 0.1

    def __init__(self, open_library: Callable[[str], Any] = ctypes.CDLL) -> None:
        try:
            self._nvml, cuda = open_library("libnvidia-ml.so.1"), open_library("libcuda.so.1")
        except OSError:
            raise MeterError("There is no NVIDIA driver here. With a card, install it.") from None
        address, self._card = _pci_address(cuda), ctypes.c_void_p()
        self._call("nvmlInit_v2")
        self._call("nvmlDeviceGetHandleByPciBusId_v2", address, ctypes.byref(self._card))
        self.rails = (f"the card at {address.decode()}",)
        self.read()  # on a Jetson, NVML starts and then refuses this

    def read(self) -> list[float]:
        millijoules = ctypes.c_ulonglong()
        self._call("nvmlDeviceGetTotalEnergyConsumption", self._card, ctypes.byref(millijoules))
        return [millijoules.value / 1e3]

    def trace(self, times_s: Sequence[float], readings: Sequence[Sequence[float]]) -> Trace:
        return Trace.of_counters(times_s, readings)

    def _call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._nvml, function)(*arguments)
        if status == _NOT_SUPPORTED:
            raise MeterError("This GPU counts no energy. Cards do from Volta on; Jetsons do not.")
        if status:
            raise MeterError(f"{function} gave error {status}. Check `nvidia-smi`.")


def _pci_address(cuda: Any) -> bytes:
    """Of the GPU that the back ends use. NVML has its own numbers, and sees hidden cards too."""
    device, address = ctypes.c_int(), ctypes.create_string_buffer(32)
    if (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDeviceGetPCIBusId(address, len(address), device)
    ):
        raise MeterError("No NVIDIA GPU answers. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
    return address.value


# The energy counters of Intel's and AMD's processors.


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
