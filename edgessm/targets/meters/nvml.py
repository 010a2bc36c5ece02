"""The energy counter of an NVIDIA card. The driver's own library is all that it needs."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from edgessm.targets.meters.meter import PolledMeter
from edgessm.targets.meters.trace import MeterError, Trace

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
